"""Convert, fine-tune and evaluate in a row, with a control if asked."""

import logging
from dataclasses import dataclass, replace

from diffattn.conversion.conversion import write_conversion
from diffattn.core.interface import takes_recipe
from diffattn.devices.ranks import Ranks
from diffattn.errors import OutputError
from diffattn.evaluation.pipeline import EvaluationResult, evaluate_step
from diffattn.experiments.retrofit.planning import RetrofitPlan, plan_retrofit, read_call
from diffattn.finetuning.job import Job
from diffattn.finetuning.pipeline import train_step
from diffattn.finetuning.result import FinetuneResult, read_result
from diffattn.hub_configs.model_folder import note_evaluation
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.runs.output import Output
from diffattn.runs.store import Run, Step
from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model
from diffattn_settings.commands import Retrofit

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RetrofitResult:
    model: FinetuneResult
    control: FinetuneResult | None
    evaluation: EvaluationResult
    commit_url: str | None


@takes_recipe(Retrofit)
def retrofit(options: Retrofit) -> RetrofitResult:
    """Write `converted/`, `model/`, `report/` and perhaps `control/` in `output`.

    All input is checked first, and the same call again goes on where the last one stopped.
    """
    source = open_model(options.source, options.revision)
    output = Output.at(options.output, options.overwrite, source.folders, "retrofit")
    if (output.path / CONFIG_FILE).exists():
        raise OutputError(f"{output.path} holds a model. Give retrofit a folder of its own.")
    conversion, call = read_call(source, options)
    ranks = Ranks.join()
    with Run.locked(output, ranks, call) as run:
        plan = run.plan(lambda run: plan_retrofit(conversion, options, run), [source])
        destination = ranks.first(lambda: prepare_push(options, source))
        with run.doing(list(plan.steps.values()), [source]) as run:
            converted = _convert(run, plan)
            model = _train(run, plan.steps["model"], replace(plan.job, start=converted))
            control = _train(run, plan.steps["control"], plan.control) if plan.control else None
            evaluation = _evaluate(run, plan)
    commit_url = ranks.first(lambda: finish_push(model.output, destination))
    return RetrofitResult(model, control, evaluation, commit_url)


def _convert(run: Run, plan: RetrofitPlan) -> Checkpoint:
    conversion = plan.conversion
    if not conversion.converts:
        return conversion.source
    step = plan.steps["converted"]

    def write() -> None:
        with run.writing(step, conversion.record) as folder:
            difference = write_conversion(conversion, folder)
        checked = f" Its logits are within {difference:.2g} of the source's." if conversion.verify else ""
        logger.info("Converted %s.%s", conversion.source.name, checked)

    if not run.is_done(step):
        run.ranks.first(write)
    return open_model(run.folder(step))


def _train(run: Run, step: Step, job: Job) -> FinetuneResult:
    train_step(run, step, job.without_held_out() if run.data_was_reread else job, label=step.name)
    return read_result(job, run, step)


def _evaluate(run: Run, plan: RetrofitPlan) -> EvaluationResult:
    """The verdicts also go into the model's card."""
    trained = {"retrofit": plan.steps["model"]}
    pairs = []
    if plan.control:
        trained["control"] = plan.steps["control"]
        pairs.append(("retrofit", "control"))
    models = {"source": plan.conversion.source} | {name: open_model(run.folder(step)) for name, step in trained.items()}
    folders = {name: run.final_folder(step) for name, step in trained.items()}
    tasks = plan.evaluation_of_reread_data() if run.data_was_reread else plan.evaluation
    result = evaluate_step(run, plan.steps["report"], tasks, models, folders, pairs)
    findings = [*result.verdicts, *result.results["notes"]]
    run.ranks.first(lambda: note_evaluation(run.folder(plan.steps["model"]), findings, run.scratch))
    return result
