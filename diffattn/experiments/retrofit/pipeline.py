"""Converts a model, and trains and compares it with its control."""

import logging
from dataclasses import asdict, dataclass

from diffattn.conversion.conversion import ConversionPlan, write_conversion
from diffattn.core.interface import takes_recipe
from diffattn.devices.ranks import Ranks
from diffattn.evaluation.pipeline import EvaluationResult
from diffattn.evaluation.results import Results
from diffattn.evaluation.tables import HasResults
from diffattn.experiments.experiment import Experiment, Trial, output_of
from diffattn.experiments.retrofit.context import with_context
from diffattn.experiments.retrofit.planning import Conversions, given_settings, plan_conversions, plan_retrofit
from diffattn.experiments.trials import REPORT, Trials
from diffattn.finetuning.planning import data_names
from diffattn.finetuning.result import FinetuneResult, read_result
from diffattn.hub_configs.model_folder import write_model
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.runs.disk import system_scratch
from diffattn.runs.fingerprints import call_of, tokenizer_digest
from diffattn.runs.store import Run, Step
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model, short_names
from diffattn.weights.tensors import total_bytes
from diffattn_settings.commands import Retrofit

logger = logging.getLogger(__name__)

Layout = tuple[dict[str, Step], dict[Trial, Step]]  # the models to write first, by arm or as `source`, and the trials


@dataclass(frozen=True)
class RetrofitResult(HasResults):
    model: FinetuneResult  # the first variant, with its best rate and the first seed
    results: Results  # after a dry run, only `arms` with their costs
    control: FinetuneResult | None = None
    evaluation: EvaluationResult | None = None
    commit_url: str | None = None


@takes_recipe(Retrofit)
def retrofit(options: Retrofit) -> RetrofitResult:
    """Write `converted/`, `model/`, `report/` and perhaps `control/` in `output`, or a folder for each of several runs.

    The same call again goes on where the last one stopped.
    """
    given = open_model(options.source, options.revision, options.base, download=not options.dry_run)
    output = output_of(options, given.folders)
    source = given if options.context_length is None else with_context(given, options.context_length)
    conversions = plan_conversions(source, options)
    if options.dry_run:
        with system_scratch() as scratch:
            planned = plan_retrofit(conversions, options, scratch)
            arms = list(map(planned.described, planned.arms))
        model = FinetuneResult(output.path, asdict(planned.arms[0].recipe), planned.inputs.reports, arms[0]["memory"])
        return RetrofitResult(model, {"arms": arms})

    def plan(run: Run) -> tuple[tuple[Experiment, Layout], list[Step]]:
        experiment = plan_retrofit(conversions, options, run.scratch, run)
        starts, trials = ranks.first(lambda: _lay_out(source, source is not given, conversions, experiment, run))
        return (experiment, (starts, trials)), [*starts.values(), *trials.values(), REPORT]

    settings = next(iter(conversions.values())).settings | given_settings(options)
    ranks = Ranks.join()
    with Run.locked(output, ranks, call_of(settings, source.name, *data_names(options))) as run:
        (experiment, (to_write, steps)), all_steps = run.plan(plan, [source])
        destination = ranks.first(lambda: prepare_push(options, source))
        with run.doing(all_steps, [source]) as run:
            starts = {name: _written(source, conversions.get(name), step, run) for name, step in to_write.items()}
            plain = starts.get("source", source)
            experiment = experiment.of_reread_data() if run.data_was_reread else experiment
            trials = Trials(experiment, run, steps, lambda arm, _: starts.get(arm.name, plain), plain)
            facts = {"model": short_names([given])[0], "context_length": options.context_length}
            evaluation = trials.conduct(facts, given.origin.commit)
            tuned = [read_result(experiment.job(arm), run, trials.best(arm)) for arm in experiment.arms]
    url = ranks.first(lambda: finish_push(tuned[0].output, destination))
    return RetrofitResult(tuned[0], evaluation.results, tuned[-1] if options.control else None, evaluation, url)


def _lay_out(source: Checkpoint, is_extended: bool, conversions: Conversions, plan: Experiment, run: Run) -> Layout:
    inputs = {"model": source.fingerprint, "tokenizer": tokenizer_digest(source)}
    starts = {"source": Step("source", inputs, {}, False, total_bytes(source.tensors))} if is_extended else {}
    trials: dict[Trial, Step] = {}
    for arm in plan.arms:
        conversion = conversions.get(arm.name)
        settings = conversion.settings if conversion else {}
        if conversion and conversion.converts:
            names = ["converted", f"converted-{arm.model.variant}"]
            name, size = names[len(conversions) > 1], total_bytes(arm.model.tensors)
            step = Step(name, inputs | {"settings": settings}, is_precious=False, size=size)
            starts[arm.name] = run.as_begun(step, names)
        trials |= arm.steps(plan.job(arm).step("", run, source, **settings), run)
    return starts, trials


def _written(source: Checkpoint, conversion: ConversionPlan | None, step: Step, run: Run) -> Checkpoint:
    """A conversion, or else the source with its longer context."""
    record = conversion.record if conversion else {"source": source.source, "steps": source.record.get("steps", [])}

    def write() -> None:
        with run.writing(step, record) as folder:
            if conversion is None:
                return write_model(folder, source, source.raw_config, source.tensors, record)
            difference = write_conversion(conversion, folder)
        checked = f" Its logits are within {difference:.2g} of the source's." if conversion.verify else ""
        logger.info("Converted %s to %s.%s", source.name, conversion.converted.variant, checked)

    if not run.is_done(step):
        run.ranks.first(write)
    return open_model(run.folder(step))
