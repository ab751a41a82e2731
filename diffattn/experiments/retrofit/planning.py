"""Checks the input of all of a retrofit's steps and reads its data, before the first step begins."""

import logging
from dataclasses import dataclass, replace

from diffattn.conversion.collapsing.calibration import MOST_EXAMPLES
from diffattn.conversion.conversion import ConversionPlan, plan_conversion
from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError
from diffattn.evaluation.planning import EvaluationPlan, plan_evaluation
from diffattn.evaluation.tasks.perplexity import HeldOut
from diffattn.finetuning.defaults import needs_4_bits
from diffattn.finetuning.inputs import log_inputs
from diffattn.finetuning.job import Job
from diffattn.finetuning.matching import Match
from diffattn.finetuning.planning import data_names, plan_training
from diffattn.finetuning.recipe import Recipe, Request, read_request
from diffattn.finetuning.sizing import count_trained
from diffattn.runs.fingerprints import Inputs, call_of, tokenizer_digest
from diffattn.runs.store import Run, Step
from diffattn.weights.model import Checkpoint
from diffattn.weights.tensors import total_bytes
from diffattn_settings.commands import Evaluating, Measuring, Retrofit
from diffattn_settings.declaring import values_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RetrofitPlan:
    conversion: ConversionPlan
    job: Job
    control: Job | None
    evaluation: EvaluationPlan
    steps: dict[str, Step]  # by name, in order

    def evaluation_of_reread_data(self) -> EvaluationPlan:
        note = (
            "This run began with another reading of its data, so its models may have been taught differently. They may "
            "have seen any part of that data, so none of it is scored."
        )
        plan = self.evaluation if self.job.inputs.has_eval_data else self.evaluation.without_held_out()
        return replace(plan, notes=[*plan.notes, note])


def read_call(source: Checkpoint, options: Retrofit) -> tuple[ConversionPlan, Inputs]:
    conversion = _second_round(source, options) if source.is_differential else plan_conversion(source, options)
    conversion.converted.tokenizer = source.tokenizer  # its own files are not written yet
    request = read_request(options.recipe or "lora", options.settings)
    settings = conversion.settings | request.recipe.outcome_settings()
    if options.recipe is None and "load_in_4bit" not in request.given:
        settings["load_in_4bit"] = None
    return conversion, call_of(settings, source.name, *data_names(options))


def plan_retrofit(conversion: ConversionPlan, options: Retrofit, run: Run) -> RetrofitPlan:
    source = conversion.source
    training = plan_training(conversion.converted, options, _request(options, conversion, run), run.defaults())
    match = _match(training.recipe, conversion) if options.control else None
    measuring = Evaluating(**values_of(options, Measuring), seed=training.recipe.seed, prompt=training.recipe.prompt)
    # The evaluation is planned once now, so that a mistake in it shows before the data is read.
    early = measuring if options.qa else replace(measuring, distractors=[0])  # the questions may come from the data
    asks_questions = any(task.name == "qa" for task in plan_evaluation([source], early).tasks)

    inputs = run.ranks.first(lambda: training.read_data(run.scratch, prompt_is_used_later=asks_questions))
    held_out = HeldOut(inputs.held_out_examples(), inputs.overlap)
    evaluation = plan_evaluation([source], measuring, inputs.trained_on, held_out, inputs.held_out_questions)
    evaluation = replace(evaluation, training_texts=inputs.some_training_texts(source.tokenizer, MOST_EXAMPLES))
    log_inputs(inputs, training.recipe, evaluation.fewest_units)
    evaluation.announce()

    job = training.job(inputs)
    if conversion.converts:
        job = replace(job, base_folder=str(run.output.path / "converted"))
    job.announce_memory()
    control = None
    if options.control:
        plain = replace(job.recipe, lora_rank=Recipe.lora_rank)
        control = Job(source, plain, job.hardware, inputs, match, follows_training=True)
    steps = run.ranks.first(lambda: _steps(conversion, job, control, run))
    return RetrofitPlan(conversion, job, control, evaluation, {step.name: step for step in steps})


def _steps(conversion: ConversionPlan, job: Job, control: Job | None, run: Run) -> list[Step]:
    source = conversion.source
    steps = []
    if conversion.converts:
        inputs = {"settings": conversion.settings, "model": source.fingerprint, "tokenizer": tokenizer_digest(source)}
        steps.append(Step("converted", inputs, is_precious=False, size=total_bytes(conversion.converted.tensors)))
    steps.append(job.step("model", run, source, **conversion.settings))
    if control:
        steps.append(control.step("control", run, source))
    return [*steps, Step("report", is_precious=False)]


def _second_round(model: Checkpoint, options: Retrofit) -> ConversionPlan:
    """A model that is differential already is trained as it is."""
    is_other_variant = options.variant not in (Retrofit.variant, model.variant)
    if is_other_variant or options.layers is not None or options.lambda_init is not None:
        raise SettingsError(
            f"{model.name} is already converted, to {model.variant}. Leave out --variant, --layers and --lambda-init."
        )
    if options.control:
        raise SettingsError(
            f"{model.name} is already converted, so its control must be a plain model with the same history. Leave out "
            "--control, and train the first round's control with `diffattn finetune --match`."
        )
    return ConversionPlan(model, model, verify=False)


def _request(options: Retrofit, conversion: ConversionPlan, run: Run) -> Request:
    """With no recipe given, that is `lora`, or `qlora` on a small GPU. A run that has begun keeps its choice."""
    request = read_request(options.recipe or "lora", options.settings)
    if run.call["settings"]["load_in_4bit"] is not None:
        return request
    if run.defaults().get("load_in_4bit", needs_4_bits(request.recipe, conversion.converted, Hardware.detect())):
        logger.info("LoRA is unlikely to fit this GPU, so the recipe is qlora.")
        return read_request("qlora", options.settings)
    return request


def _match(recipe: Recipe, conversion: ConversionPlan) -> Match | None:
    """What the control must match. Only `lora` and `second-map` need it, since the others fit a plain model too."""
    if recipe.trains not in ("lora", "second-map"):
        return None
    match = Match.of(conversion.converted, count_trained(conversion.converted, recipe), recipe.lora_rank)
    match.check(recipe, conversion.source)
    return match
