"""`pretrain`: trains and compares models from random weights."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from diffattn.commands.command_file import as_file, output_of
from diffattn.commands.costs import costs_of
from diffattn.commands.estimate import estimate_of
from diffattn.commands.random_start import write_start
from diffattn.commands.trials import Trials
from diffattn.core.interface import takes_recipe
from diffattn.devices.cards import Estimate, read_card
from diffattn.devices.ranks import Ranks
from diffattn.errors import SettingsError
from diffattn.evaluation.results_file import described_arms
from diffattn.evaluation.tables import HasScores
from diffattn.finetuning.sizing import disk_needed
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.planning.continuing import begun, planned
from diffattn.planning.pretrain.resolving import Pretraining
from diffattn.planning.rehearsing import rehearsed
from diffattn.planning.resolved import Resolved
from diffattn.runs.disk import require_space
from diffattn.runs.plan import Arm, Plan, Trial
from diffattn.runs.state import precious_work
from diffattn.runs.store import Run
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model
from diffattn_settings.commands import Pretrain


@dataclass(frozen=True)
class PretrainResult(HasScores):
    output: Path
    results: dict[str, Any]  # the content of results.json; without training, only `arms` with their sizes and costs
    plan: Plan
    # The rest is empty after `dry_run` or `prepare_only`.
    report: Path | None = None
    verdicts: list[str] = field(default_factory=list)
    next_step: str = ""
    model: Path | None = None  # the first arm at the last size, with its best rate and the first seed
    commit_url: str | None = None
    estimate: Estimate | None = None  # only after a dry run with a card


@takes_recipe(Pretrain)
def pretrain(options: Pretrain) -> PretrainResult:
    """Train models from random weights, and write them and `report/` in `output`.

    The same call again goes on where the last one stopped.
    """
    card, output = read_card(options.card, options.dry_run), output_of(options)
    resolve = Pretraining(options).resolve
    if options.dry_run:
        with rehearsed(output, resolve, card) as resolved:
            return replace(_untrained(output.path, resolved), estimate=estimate_of(resolved, card))
    if options.prepare_only and any(name.partition("-")[0] != "data" for name in precious_work(output.path)):
        raise SettingsError(f"Training has begun in {output.path}. Leave out --prepare-only, or choose another folder.")

    ranks = Ranks.join()
    with planned(output, ranks, resolve) as (resolved, run):
        plan = resolved.plan
        shipped = next(arm for arm in plan.arms if arm.size == plan.arms[-1].size)
        destination = ranks.first(lambda: prepare_push(options, resolved.models[shipped.name][0]))
        with begun(resolved, run, trains=not options.prepare_only) as resolved:
            if options.prepare_only:
                return _untrained(output.path, resolved)
            trials = Trials(resolved, run, lambda arm, trial: _start(arm, trial, resolved, run))
            found = trials.conduct(as_file(options))
    model = output.path / trials.chosen[shipped.name][0].folder
    verdicts = [*found.verdicts, *(scaling["verdict"] for scaling in found.results["scaling"])]
    url = ranks.first(lambda: finish_push(model, destination))
    return PretrainResult(
        output.path, found.results, plan, found.report, verdicts, found.next_step, model, url, scores=found.scores
    )


def _untrained(output: Path, resolved: Resolved) -> PretrainResult:
    return PretrainResult(output, {"arms": described_arms(resolved.plan, costs_of(resolved), {})}, resolved.plan)


def _start(arm: Arm, trial: Trial, resolved: Resolved, run: Run) -> Checkpoint:
    """It is kept during the training, since another machine may draw other numbers from the same seed."""
    step = resolved.plan.start_step(arm, trial)
    if not run.is_done(step):
        job = resolved.job(arm, trial)
        run.ranks.first(lambda: require_space(run.root, disk_needed(job.start, job.recipe, job.hardware)))
        run.ranks.first(lambda: write_start(job.start, trial.seed, job.data.folder, run, step))
    return open_model(run.folder(step))
