"""Convert, fine-tune and evaluate in a row, with a control if asked."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diffattn.conversion.collapsing.calibration import MOST_EXAMPLES
from diffattn.conversion.conversion import ConversionPlan, plan_conversion, run_conversion
from diffattn.core.interface import takes_recipe
from diffattn.devices.hardware import Hardware
from diffattn.devices.ranks import Ranks
from diffattn.errors import OutputError, SettingsError
from diffattn.evaluation.pipeline import EvaluationResult, run_evaluation
from diffattn.evaluation.planning import EvaluationPlan, plan_evaluation
from diffattn.evaluation.tasks.perplexity import HeldOut
from diffattn.finetuning.defaults import needs_4_bits
from diffattn.finetuning.inputs import log_inputs
from diffattn.finetuning.job import Job
from diffattn.finetuning.matching import Match
from diffattn.finetuning.pipeline import train_stage
from diffattn.finetuning.planning import data_names, plan_training
from diffattn.finetuning.recipe import SETTINGS, Recipe, Request, read_request
from diffattn.finetuning.result import FinetuneResult, read_result
from diffattn.finetuning.sizing import count_trained, disk_needed
from diffattn.hub_configs.model_folder import note_evaluation
from diffattn.hub_configs.upload import finish_push, prepare_push
from diffattn.runs.fingerprints import fingerprint
from diffattn.runs.output import Output
from diffattn.runs.ownership import checkpoint_folders, delete, holds_result, written_files
from diffattn.runs.store import RunState, as_asked
from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model
from diffattn.weights.tensors import total_bytes
from diffattn_settings.commands import Evaluating, Measuring, Retrofit
from diffattn_settings.declaring import values_of

logger = logging.getLogger(__name__)

_READ_DIFFERENTLY = (
    "This run began with another reading of its data, so its models may have been taught differently. They may have "
    "seen any part of that data, so none of it is scored."
)


@dataclass(frozen=True)
class RetrofitResult:
    model: FinetuneResult
    control: FinetuneResult | None
    evaluation: EvaluationResult
    commit_url: str | None


@dataclass(frozen=True)
class RetrofitPlan:
    conversion: ConversionPlan
    jobs: dict[str, Job]  # by the name of their folder: `model`, and perhaps `control`
    evaluation: EvaluationPlan
    identity: dict[str, Any]
    begun: RunState | None


@takes_recipe(Retrofit)
def retrofit(options: Retrofit) -> RetrofitResult:
    """Write `converted/`, `model/`, `report/` and perhaps `control/` in `output`.

    All input is checked first, and the same call again goes on where the last one stopped.
    """
    source, home = open_model(options.source, options.revision), RunState(Output.at(options.output), "retrofit")
    if (home.output.path / CONFIG_FILE).exists():
        raise OutputError(f"{home.output.path} holds a model. Give retrofit a folder of its own.")
    home.output.check(options.overwrite or home.any_exists(), source.folders)
    ranks = Ranks.join()
    with ranks.first_enters(home.output.locked):
        plan = plan_retrofit(source, options, home, ranks)
        destination = ranks.first(lambda: prepare_push(options, source))
        result = run_retrofit(plan, home, ranks)
    return replace(result, commit_url=ranks.first(lambda: finish_push(result.model.output, destination)))


def plan_retrofit(source: Checkpoint, options: Retrofit, home: RunState, ranks: Ranks) -> RetrofitPlan:
    conversion = _second_round(source, options) if source.is_differential else plan_conversion(source, options)
    conversion.converted.tokenizer = source.tokenizer  # its own files are not written yet
    own = conversion.settings | {"control": options.control}
    request, asked, begun = _request(options, conversion, own, home)
    training = plan_training(conversion.converted, options, request, begun)
    match = _match(training.recipe, conversion) if options.control else None
    measuring = Evaluating(**values_of(options, Measuring), seed=training.recipe.seed, prompt=training.recipe.prompt)
    # The evaluation is planned once now, so that a mistake in it shows before the data is read.
    early = measuring if options.qa else replace(measuring, distractors=[0])  # the questions may come from the data
    asks_questions = any(task.name == "qa" for task in plan_evaluation([source], early).tasks)

    inputs = ranks.first(lambda: training.read_data(home.output.scratch(), prompt_is_used_later=asks_questions))
    held_out = HeldOut(inputs.held_out_examples(), inputs.overlap)
    evaluation = plan_evaluation([source], measuring, inputs.trained_on, held_out, inputs.held_out_questions)
    evaluation = replace(evaluation, training_texts=inputs.some_training_texts(source.tokenizer, MOST_EXAMPLES))
    log_inputs(inputs, training.recipe, evaluation.fewest_units)
    evaluation.announce()
    job = replace(
        training.job(inputs), base_folder=str(home.output.path / "converted") if conversion.converts else None
    )
    job = replace(job, recipe=_as_begun(job.recipe, begun))
    job.announce_memory()
    plain = replace(job.recipe, lora_rank=Recipe.lora_rank)
    control = Job(source, plain, job.hardware, inputs, match, follows_training=True)
    jobs = {"model": job} | ({"control": control} if options.control else {})

    identity = {
        "settings": own | training.recipe.outcome_settings() | {"seq_len": job.recipe.seq_len},
        "asked": asked,
        "source": fingerprint(source, training.format_1),
        "data": [[report.fingerprint for report in inputs.reports], inputs.weights],
    }
    begun = ranks.first(lambda: _check_start(home, begun, identity, jobs))
    if begun and begun.earlier_data:
        evaluation = evaluation if inputs.has_eval_data else evaluation.without_held_out()
        evaluation = replace(evaluation, notes=[*evaluation.notes, _READ_DIFFERENTLY])
    return RetrofitPlan(conversion, jobs, evaluation, identity, begun)


def run_retrofit(plan: RetrofitPlan, home: RunState, ranks: Ranks) -> RetrofitResult:
    job, format_1 = plan.jobs["model"], bool(plan.begun and plan.begun.is_format_1)
    with ranks.first_enters(lambda: home.running(plan.identity, plan.begun)) as run:
        folder = run.output.path
        if plan.conversion.converts:
            ranks.first(lambda: _convert(plan.conversion, Output(folder / "converted")))
            job = replace(job, start=open_model(folder / "converted"))
        train_stage(job, Output(folder / "model"), ranks)
        if "control" in plan.jobs:  # in format 1 a control was LoRA, whatever the recipe
            train_stage(
                plan.jobs["control"], Output(folder / "control"), ranks, format_1 and job.recipe.trains != "lora"
            )
        evaluation = _evaluate(plan, folder, home.output.path, ranks)
        ranks.first(lambda: _note_in_card(evaluation, read_result(job, folder / "model")))
    results = {stage: read_result(stage_job, home.output.path / stage) for stage, stage_job in plan.jobs.items()}
    evaluation = replace(evaluation, report=home.output.path / evaluation.report.relative_to(folder))
    return RetrofitResult(results["model"], results.get("control"), evaluation, None)


def _second_round(model: Checkpoint, options: Retrofit) -> ConversionPlan:
    """A model that is differential already is trained as it is."""
    if options.variant not in (Retrofit.variant, model.variant) or (options.layers, options.lambda_init) != (
        None,
        None,
    ):
        raise SettingsError(
            f"{model.name} is already converted, to {model.variant}. Leave out --variant, --layers and --lambda-init."
        )
    if options.control:
        raise SettingsError(
            f"{model.name} is already converted, so its control must be a plain model with the same history. Leave out "
            "--control, and train the first round's control with `diffattn finetune --match`."
        )
    return ConversionPlan(model, model, verify=False)


def _request(
    options: Retrofit, conversion: ConversionPlan, own: dict[str, Any], home: RunState
) -> tuple[Request, dict[str, Any], RunState | None]:
    """The recipe, the call as it was asked, and the run to go on with. That run keeps its choice of 4 bits."""
    request = read_request(options.recipe or "lora", options.settings)
    by_default = {"load_in_4bit": None} if options.recipe is None and "load_in_4bit" not in request.given else {}
    asked = as_asked(own | request.recipe.outcome_settings() | by_default, conversion.source.name, *data_names(options))
    begun = None if options.overwrite else home.begun(asked)
    saved = begun.defaults() if begun and _has_trained(begun) else {}
    if by_default and saved.get("load_in_4bit", needs_4_bits(request.recipe, conversion.converted, Hardware.detect())):
        logger.info("LoRA is unlikely to fit this GPU, so the recipe is qlora.")
        request = read_request("qlora", options.settings)
    return request, asked, begun


def _as_begun(recipe: Recipe, begun: RunState | None) -> Recipe:
    """What a run of an earlier format worked out from its data stays, though that data may be read differently now."""
    if not (begun and begun.is_of_earlier_format and _has_trained(begun)):
        return recipe
    stage = RunState(Output(begun.output.path / "model"), "finetune")
    saved = stage.saved()["settings"] if stage.exists() else {}
    return replace(recipe, **{key: saved[key] for key in ("max_steps", "token_rows") if key in saved})


def _match(recipe: Recipe, conversion: ConversionPlan) -> Match | None:
    """What the control must match. Only `lora` and `second-map` need it, since the others fit a plain model too."""
    if recipe.trains not in ("lora", "second-map"):
        return None
    match = Match.of(conversion.converted, count_trained(conversion.converted, recipe))
    match.check(recipe, conversion.source)
    return match


def _has_trained(run: RunState) -> bool:
    model = run.output.path / "model"
    return holds_result(model) or bool(checkpoint_folders(model))


def _check_start(
    home: RunState, begun: RunState | None, identity: dict[str, Any], jobs: dict[str, Job]
) -> RunState | None:
    """Find the run to go on with, and check that it can be finished."""
    if begun := begun or home.interrupted(identity):
        saved = begun.saved()
        converted = {key: value for key, value in saved["settings"].items() if key not in SETTINGS}
        same_start = saved["source"] == identity["source"] and not begun.changed_settings(
            saved["settings"] | {key: identity["settings"].get(key) for key in converted}
        )
        # A run that never got to a checkpoint, as when memory ran out, may take another recipe at no loss.
        if same_start and not (begun.is_format_1 or _has_trained(begun)) and begun.changes(identity):
            stage = begun.output.path / "model"
            delete(written_files(stage), stage)
            begun.save(identity)
        begun.require_same(identity)
        logger.info("Going on with the run in %s.", begun.output.path)
    _require_space(home.output, begun, jobs)
    return begun


def _require_space(target: Output, begun: RunState | None, jobs: dict[str, Job]) -> None:
    needs = {stage: disk_needed(job.start, job.recipe, job.hardware, job.match) for stage, job in jobs.items()}
    needs["converted"] = total_bytes(jobs["model"].start.tensors) if jobs["model"].base_folder else 0
    done = [stage for stage in needs if begun and (begun.output.path / stage / CONFIG_FILE).exists()]
    target.require_space(sum(size for stage, size in needs.items() if stage not in done))


def _convert(plan: ConversionPlan, stage: Output) -> None:
    with stage.locked():  # which clears what a kill left, even if the conversion was finished
        if (stage.path / CONFIG_FILE).exists():
            return
    difference = run_conversion(plan, stage, overwrite=True)
    checked = f" Its logits are within {difference:.2g} of the source's." if plan.verify else ""
    logger.info("Converted %s.%s", plan.source.name, checked)


def _evaluate(plan: RetrofitPlan, folder: Path, final: Path, ranks: Ranks) -> EvaluationResult:
    """The stages are in `folder`, and will be in `final` when the command ends."""
    models, pairs = {"source": plan.conversion.source, "retrofit": open_model(folder / "model")}, []
    if "control" in plan.jobs:
        models["control"], pairs = open_model(folder / "control"), [("retrofit", "control")]
    report = RunState(Output(folder / "report"), "evaluate")
    is_new = not report.own_runs()
    folders = {"retrofit": str(final / "model"), "control": str(final / "control")}
    return run_evaluation(plan.evaluation, models, report.output, is_new, ranks, pairs, True, folders, final / "report")


def _note_in_card(evaluation: EvaluationResult, model: FinetuneResult) -> None:
    notes = list(evaluation.results["notes"])
    if model.loss_after is not None and model.loss_precision is None and any(data.overlap for data in model.data):
        notes.append("The held-out loss under History still includes the overlap, and is too low.")
    note_evaluation(model.output, [*evaluation.verdicts, *notes])
