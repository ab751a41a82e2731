"""Converts a model, and trains and compares it with its control."""

import logging
from dataclasses import asdict, dataclass
from typing import Any

from diffattn.conversion.conversion import write_conversion
from diffattn.core.interface import takes_recipe
from diffattn.devices.ranks import Ranks
from diffattn.errors import OutputError
from diffattn.evaluation.pipeline import EvaluationResult
from diffattn.evaluation.results import Results
from diffattn.evaluation.tables import HasResults
from diffattn.experiments.arms import Arm
from diffattn.experiments.command_file import takes_file
from diffattn.experiments.experiment import Experiment
from diffattn.experiments.retrofit.context import with_context
from diffattn.experiments.retrofit.planning import Retrofitting, plan_retrofit
from diffattn.finetuning.result import FinetuneResult, read_result
from diffattn.hub_configs.model_folder import write_model
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.runs.disk import system_scratch
from diffattn.runs.output import Output
from diffattn.runs.store import Run, Step
from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model, short_names
from diffattn_settings.commands import Retrofit

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RetrofitResult(HasResults):
    model: FinetuneResult  # the first variant, with its best rate and the first seed
    results: Results  # after a dry run, only `arms` with their costs
    control: FinetuneResult | None = None
    evaluation: EvaluationResult | None = None
    commit_url: str | None = None


@takes_file(Retrofit)
@takes_recipe(Retrofit)
def retrofit(options: Retrofit) -> RetrofitResult:
    """Write `converted/`, `model/`, `report/` and perhaps `control/` in `output`, or a folder for each of several runs.

    The same call again goes on where the last one stopped. `config` names a YAML file with any of the arguments.
    """
    given = open_model(options.source, options.revision, download=not options.dry_run)
    output = Output.at(options.output, options.overwrite, given.folders, "retrofit")
    if (output.path / CONFIG_FILE).exists():
        raise OutputError(f"{output.path} holds a model. Give retrofit a folder of its own.")
    source = given if options.context_length is None else with_context(given, options.context_length)
    command = Retrofitting.of(source, options)
    if options.dry_run:
        return _dry_run(command, output)

    ranks = Ranks.join()
    with Run.locked(output, ranks, command.call) as run:
        plan = run.plan(lambda run: plan_retrofit(command, run.scratch, run), [source])
        destination = ranks.first(lambda: prepare_push(options, source))
        with run.doing(list(plan.steps.values()), [source]) as run:
            plan = plan.of_reread_data() if run.data_was_reread else plan
            starts = {"source": source} | {name: _written(command, name, s, run) for name, s in plan.starts.items()}
            parts = (run, options, plan.arms, plan.trials, plan.inputs, plan.evaluation, starts["source"])
            facts = {"model": short_names([given])[0], "context_length": options.context_length}
            experiment = _Retrofit(*parts, starts=starts, facts=facts)
            evaluation = experiment.conduct(given.origin.commit)
            model, control = experiment.result_of(plan.arms[0]), experiment.result_of(plan.arms[-1])
    url = ranks.first(lambda: finish_push(model.output, destination))
    return RetrofitResult(model, evaluation.results, control if options.control else None, evaluation, url)


@dataclass(kw_only=True)
class _Retrofit(Experiment):
    starts: dict[str, Checkpoint]
    facts: dict[str, Any]

    def start(self, arm: Arm, step: Step, seed: int) -> Checkpoint:
        return self.starts.get(arm.name, self.starts["source"])

    def conclude(self, results: Results) -> None:
        results["experiment"] |= self.facts

    def result_of(self, arm: Arm) -> FinetuneResult:
        trial = self.chosen[arm.name][0]
        return read_result(self.job(arm, trial, arm.model), self.run, self.steps[trial])


def _written(command: Retrofitting, name: str, step: Step, run: Run) -> Checkpoint:
    """A conversion, or the source with its longer context."""
    source = command.source
    conversion = command.conversions.get(name)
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


def _dry_run(command: Retrofitting, output: Output) -> RetrofitResult:
    with system_scratch() as scratch:
        plan = plan_retrofit(command, scratch)
        inputs, recipe = plan.inputs, plan.arms[0].recipe
        tokens = recipe.max_steps * recipe.batch_size * inputs.tokens_per_sequence
        arms = [arm.described(tokens, inputs.tokens_per_example) for arm in plan.arms]
    model = FinetuneResult(output.path, asdict(recipe), inputs.reports, arms[0]["memory"])
    return RetrofitResult(model, {"arms": arms})
