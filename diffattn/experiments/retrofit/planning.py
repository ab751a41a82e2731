"""Checks the input of all of a retrofit's steps and reads its data, before the first step begins."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diffattn.conversion.collapsing.calibration import MOST_EXAMPLES
from diffattn.conversion.conversion import ConversionPlan, plan_conversion
from diffattn.devices.hardware import Hardware
from diffattn.devices.ranks import Ranks
from diffattn.errors import SettingsError
from diffattn.evaluation.planning import EvaluationPlan, plan_evaluation
from diffattn.evaluation.tasks.perplexity import HeldOut
from diffattn.experiments.arms import CONTROL, Arm, Trial, read_rates, read_seeds, read_variants
from diffattn.experiments.experiment import REPORT
from diffattn.experiments.halves import write_halves
from diffattn.finetuning.defaults import needs_4_bits
from diffattn.finetuning.inputs import Inputs, log_inputs
from diffattn.finetuning.job import Job
from diffattn.finetuning.matching import Match
from diffattn.finetuning.planning import TrainingPlan, data_names, plan_training
from diffattn.finetuning.recipe import Recipe, Request, read_request
from diffattn.finetuning.sizing import count_trained
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.runs.fingerprints import call_of, tokenizer_digest
from diffattn.runs.state import precious_work, saved_step
from diffattn.runs.store import Run, Step
from diffattn.weights.model import Checkpoint
from diffattn.weights.tensors import total_bytes
from diffattn_settings.commands import Evaluating, Measuring, Retrofit
from diffattn_settings.declaring import values_of

logger = logging.getLogger(__name__)

_BY_VARIANT = ("lambda_lr", "kl_weight")  # the defaults that one variant must not take from another
_DRY_RUN_TOKENS = 1_000_000


@dataclass(frozen=True)
class Retrofitting:
    """The command, as far as it is known without its data."""

    options: Retrofit
    source: Checkpoint  # with the context that was asked for
    conversions: dict[str, ConversionPlan]  # by the name of their arm

    @classmethod
    def of(cls, source: Checkpoint, options: Retrofit) -> "Retrofitting":
        if source.is_differential:
            return cls(options, source, {"retrofit": _second_round(source, options)})
        variants = read_variants(options.variant, list(VARIANTS))
        plans = [plan_conversion(source, replace(options, variant=variant)) for variant in variants]
        for plan in plans:
            plan.converted.tokenizer = source.tokenizer  # its own files are not written yet
        return cls(options, source, dict(zip(variants if len(variants) > 1 else ["retrofit"], plans, strict=True)))

    @property
    def widest(self) -> ConversionPlan:
        return max(self.conversions.values(), key=lambda plan: total_bytes(plan.converted.tensors))

    def request(self, recipe: str = "lora") -> Request:
        rates = {"lr": min(read_rates(self.options.lr), default=None)}
        return read_request(self.options.recipe or recipe, self.options.settings | rates)

    @property
    def call(self) -> dict[str, Any]:
        request = self.request()
        settings = self.widest.settings | request.recipe.outcome_settings()
        if self.options.recipe is None and "load_in_4bit" not in request.given:
            settings["load_in_4bit"] = None
        return call_of(settings, self.source.name, *data_names(self.options))

    def trainings(self, run: Run | None) -> dict[str, TrainingPlan]:
        """With no recipe given, that is `lora`, or `qlora` on a small GPU. A run that has begun keeps its defaults."""
        saved = {key: value for key, value in (run.defaults() if run else {}).items() if key not in _BY_VARIANT}
        request = self.request()
        is_open = self.call["settings"]["load_in_4bit"] is None
        is_tight = needs_4_bits(request.recipe, self.widest.converted, Hardware.detect())
        if is_open and saved.get("load_in_4bit", is_tight):
            logger.info("LoRA is unlikely to fit this GPU, so the recipe is qlora.")
            request = self.request("qlora")
        plans = {}
        for name, conversion in self.conversions.items():
            own = run.defaults(variant=conversion.converted.variant) if run else {}
            plans[name] = plan_training(conversion.converted, self.options, request, saved | own)
        return plans


@dataclass(frozen=True)
class RetrofitPlan:
    arms: list[Arm]
    inputs: Inputs
    evaluation: EvaluationPlan
    starts: dict[str, Step]  # by arm, and for `source`: the models that have to be written first
    trials: dict[Trial, Step]

    @property
    def steps(self) -> dict[str, Step]:
        return {step.name: step for step in (*self.starts.values(), *self.trials.values(), REPORT)}

    def of_reread_data(self) -> "RetrofitPlan":
        note = (
            "This run began with another reading of its data, so its models may have been taught differently. They may "
            "have seen any part of that data, so none of it is scored."
        )
        plan = self.evaluation if self.inputs.has_eval_data else self.evaluation.without_held_out()
        return replace(self, inputs=self.inputs.unscored(), evaluation=replace(plan, notes=[*plan.notes, note]))


def plan_retrofit(command: Retrofitting, scratch: Path, run: Run | None = None) -> RetrofitPlan:
    """A dry run has no `run`, and gets no steps."""
    options, source, ranks = command.options, command.source, run.ranks if run else Ranks()
    trainings = command.trainings(run)
    training = next(plan for plan in trainings.values() if plan.start is command.widest.converted)
    recipe = training.recipe
    rates = read_rates(options.lr) or [recipe.lr]
    seeds = read_seeds(options, recipe.seed, len(trainings) + options.control)
    matches = {name: _match(recipe, plan) for name, plan in command.conversions.items() if options.control}
    measuring = Evaluating(**values_of(options, Measuring), seed=recipe.seed, prompt=recipe.prompt)
    # The evaluation is planned once now, so that a mistake in it shows before the data is read.
    early = measuring if options.as_is else replace(measuring, distractors=[0])
    asks_questions = any(task.name == "qa" for task in plan_evaluation([source], early).tasks)

    # Where the data decides neither the steps nor the batch, its start tells a dry run enough.
    is_brief = not run and recipe.max_steps and "batch_size" not in training.fitted
    inputs = ranks.first(lambda: training.read_data(scratch, asks_questions, _DRY_RUN_TOKENS if is_brief else math.inf))
    jobs = {name: plan.job(inputs) for name, plan in trainings.items()}
    test, questions = inputs.held_out_examples(), inputs.held_out_questions
    if len(rates) > 1:
        halves = ranks.first(lambda: write_halves(test, next(iter(jobs.values())).recipe, scratch))
        test = halves[1].examples()
        tested = {tuple(example.ids) for example in halves[1].examples()}
        questions = {ids: row for ids, row in questions.items() if ids in tested}
    held_out = HeldOut(test, inputs.overlap)
    evaluation = plan_evaluation([source], measuring, inputs.trained_on, held_out, list(questions.values()))
    evaluation = replace(evaluation, training_texts=inputs.some_training_texts(source.tokenizer, MOST_EXAMPLES))
    log_inputs(inputs, recipe, evaluation.fewest_units)
    evaluation.announce()
    if len(rates) > 1:
        inputs = replace(inputs, held_out=[halves[0]])

    arms = []
    for name, job in jobs.items():
        stems = [name, "model"] if len(jobs) > 1 else ["model", str(job.start.variant)]
        control = CONTROL if options.control else None
        arms.append(Arm(name, stems, job.start, job.recipe, rates, seeds, control, facts={"arm": job.start.variant}))
    if options.control:
        arms.append(_control(source, matches, arms, run))
    plan = RetrofitPlan(arms, inputs, evaluation, {}, {})
    return replace(plan, **ranks.first(lambda: _steps(command, plan, run))) if run else plan


def _control(source: Checkpoint, matches: dict[str, Match | None], arms: list[Arm], run: Run | None) -> Arm:
    """It matches the variant that trains the most parameters, or the one that it matched when it began."""
    begun = [saved_step(run.root / name)["inputs"].get("--match") for name in precious_work(run.root)] if run else []
    counts = {name: match.parameters if match else 0 for name, match in matches.items()}
    arm = max(arms, key=lambda arm: (counts[arm.name] in begun, counts[arm.name]))
    match = matches[arm.name]
    recipe = replace(arm.recipe, lora_rank=Recipe.lora_rank)
    return Arm(CONTROL, [CONTROL], source, recipe, arm.rates, arm.seeds, match=match, facts={"arm": CONTROL})


def _steps(command: Retrofitting, plan: RetrofitPlan, run: Run) -> dict[str, Any]:
    source = command.source
    of_source = {"model": source.fingerprint, "tokenizer": tokenizer_digest(source)}
    starts = {}
    trials: dict[Trial, Step] = {}
    if command.options.context_length:
        starts["source"] = Step("source", of_source, is_precious=False, size=total_bytes(source.tensors))
    for arm in plan.arms:
        conversion = command.conversions.get(arm.name)
        settings = conversion.settings if conversion else {}
        if conversion and conversion.converts:
            names = ["converted", f"converted-{arm.model.variant}"]
            name, size = names[len(command.conversions) > 1], total_bytes(arm.model.tensors)
            step = Step(name, of_source | {"settings": settings}, is_precious=False, size=size)
            starts[arm.name] = run.as_begun(step, names)
        job = Job(arm.model, arm.recipe, Hardware.detect(), plan.inputs, arm.match)
        trials |= arm.steps(job.step("", run, source, **settings), run)
    return {"starts": starts, "trials": trials}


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


def _match(recipe: Recipe, conversion: ConversionPlan) -> Match | None:
    """What the control must match. Only `lora` and `second-map` need it, since the others fit a plain model too."""
    if recipe.trains not in ("lora", "second-map"):
        return None
    match = Match.of(conversion.converted, count_trained(conversion.converted, recipe), recipe.lora_rank)
    match.check(recipe, conversion.source)
    return match
