"""`retrofit`: converts a model, and trains and compares it with its control."""

import logging
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from diffattn.commands.command_file import as_file, output_of
from diffattn.commands.costs import costs_of
from diffattn.commands.estimate import estimate_of
from diffattn.commands.trials import Trials
from diffattn.conversion.conversion import write_conversion
from diffattn.core.interface import takes_recipe
from diffattn.data.sources import Sources
from diffattn.devices.cards import Estimate, read_card
from diffattn.devices.ranks import Ranks
from diffattn.evaluation.publishing import EvaluationResult
from diffattn.evaluation.results_file import described_arms
from diffattn.evaluation.tables import HasScores
from diffattn.finetuning.result import FinetuneResult, read_result
from diffattn.hub_configs.model_folder import write_model
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.planning.arms import SOURCE
from diffattn.planning.continuing import begun, planned
from diffattn.planning.rehearsing import open_start, rehearsed
from diffattn.planning.resolved import Resolved
from diffattn.planning.retrofit import resolve_retrofit
from diffattn.runs.plan import Arm, Plan
from diffattn.runs.store import Run
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model
from diffattn_settings.commands import Retrofit

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RetrofitResult(HasScores):
    model: FinetuneResult  # the first arm, with its best rate and the first seed
    results: dict[str, Any]  # the content of results.json; after a dry run, only `arms` with their costs
    plan: Plan
    control: FinetuneResult | None = None  # that of `model`
    evaluation: EvaluationResult | None = None
    commit_url: str | None = None
    estimate: Estimate | None = None  # only after a dry run with a card


@takes_recipe(Retrofit)
def retrofit(options: Retrofit) -> RetrofitResult:
    """Write `converted/`, `model/`, `report/` and perhaps `control/` in `output`, or a folder for each of several runs.

    The same call again goes on where the last one stopped.
    """
    card, given = read_card(options.card, options.dry_run), open_start(options.source, options)
    output = output_of(options, given.folders)
    resolve = partial(resolve_retrofit, options, given, Sources(options))
    if options.dry_run:
        with rehearsed(output, resolve, card) as resolved:
            job = resolved.job(resolved.plan.trained_arms[0])
            model = FinetuneResult(output.path, asdict(job.recipe), job.reports, job.memory.peak)
            arms = described_arms(resolved.plan, costs_of(resolved), {})
            return RetrofitResult(model, {"arms": arms}, resolved.plan, estimate=estimate_of(resolved, card))

    ranks = Ranks.join()
    with planned(output, ranks, resolve) as (resolved, run):
        destination = ranks.first(lambda: prepare_push(options, given))
        with begun(resolved, run) as resolved:
            plan = resolved.plan
            starts = {arm.name: _start(arm, resolved, run) for arm in plan.arms}
            trials = Trials(resolved, run, lambda arm, _: starts[arm.name], starts[SOURCE])
            evaluation = trials.conduct(as_file(options, given.origin.commit))
            first = plan.trained_arms[0]
            model = _result(first, trials)
            control = _result(plan.arm(plan.deciding[0].against), trials) if plan.has_control else None
    url = ranks.first(lambda: finish_push(model.output, destination))
    return RetrofitResult(model, evaluation.results, plan, control, evaluation, url, scores=evaluation.scores)


def _start(arm: Arm, resolved: Resolved, run: Run) -> Checkpoint:
    """A conversion, or the source, which is written too if it has a longer context."""
    model = resolved.models[arm.name][0]
    if arm.start is None:
        return model
    step, conversion = resolved.plan.start_step(arm), resolved.conversions.get(arm.start)
    record = conversion.record if conversion else {"source": model.source, "steps": model.history}

    def write() -> None:
        with run.writing(step, record) as folder:
            if conversion is None:
                return write_model(folder, model, model.raw_config, model.tensors, record)
            difference = write_conversion(conversion, folder)
        checked = f" Its logits are within {difference:.2g} of the source's." if difference else ""
        checked = checked or " Its logits equal the source's." * conversion.verify
        logger.info("Converted %s to %s.%s", conversion.source.name, model.variant, checked)

    if not run.is_done(step):
        run.ranks.first(write)
    return open_model(run.folder(step))


def _result(arm: Arm, trials: Trials) -> FinetuneResult:
    best = trials.chosen[arm.name][0]
    return read_result(trials.resolved.job(arm, best), trials.run, trials.plan.training_step(arm, best))
