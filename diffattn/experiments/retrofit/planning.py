"""Checks the input of all of a retrofit's steps and reads its data, before the first step begins."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from diffattn.conversion.conversion import ConversionPlan, plan_conversion
from diffattn.devices.hardware import Hardware
from diffattn.devices.ranks import Ranks
from diffattn.errors import SettingsError
from diffattn.evaluation.planning import plan_evaluation
from diffattn.experiments.experiment import (
    CONTROL,
    Arm,
    Experiment,
    measuring_of,
    plan_verdict,
    read_rates,
    read_seeds,
    read_variants,
    write_halves,
)
from diffattn.finetuning.defaults import needs_4_bits
from diffattn.finetuning.inputs import log_inputs
from diffattn.finetuning.matching import Match
from diffattn.finetuning.planning import TrainingPlan, plan_training
from diffattn.finetuning.recipe import Request, read_request
from diffattn.finetuning.sizing import count_trained
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.runs.state import precious_work, saved_step
from diffattn.runs.store import Run
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe
from diffattn.weights.tensors import total_bytes
from diffattn_settings.commands import Retrofit

logger = logging.getLogger(__name__)

_BY_VARIANT = ("lambda_lr", "kl_weight")  # the defaults that one variant must not take from another
_DRY_RUN_TOKENS = 1_000_000

Conversions = dict[str, ConversionPlan]  # by the name of their arm


def plan_conversions(source: Checkpoint, options: Retrofit) -> Conversions:
    if source.is_differential:
        return {"retrofit": _second_round(source, options)}
    variants: list[Any] = [None] if options.variant is None else read_variants(options.variant, list(VARIANTS))
    plans = [plan_conversion(source, replace(options, variant=variant)) for variant in variants]
    return dict(zip(variants if len(variants) > 1 else ["retrofit"], plans, strict=True))


def request_of(options: Retrofit, recipe: str = "lora") -> Request:
    return read_request(options.recipe or recipe, options.settings | {"lr": min(read_rates(options.lr), default=None)})


def given_settings(options: Retrofit) -> dict[str, Any]:
    """With no recipe given, that is `lora`, or `qlora` on a small GPU. So 4 bits are left open."""
    request = request_of(options)
    is_open = options.recipe is None and "load_in_4bit" not in request.given
    return request.recipe.outcome_settings() | ({"load_in_4bit": None} if is_open else {})


def plan_retrofit(conversions: Conversions, options: Retrofit, scratch: Path, run: Run | None = None) -> Experiment:
    """A dry run has no `run`."""
    widest = max(conversions, key=lambda name: total_bytes(conversions[name].converted.tensors))
    source, ranks = conversions[widest].source, run.ranks if run else Ranks()
    trainings = _trainings(conversions, widest, options, run)
    training, recipe = trainings[widest], trainings[widest].recipe
    rates = read_rates(options.lr) or [recipe.lr]
    seeds = read_seeds(options, recipe.seed, len(trainings) + options.control)
    matches = {name: _match(recipe, plan) for name, plan in conversions.items() if options.control}
    measuring = measuring_of(options, recipe)
    # The evaluation is planned once now, so that a mistake in it shows before the data is read.
    early = measuring if options.as_is else replace(measuring, distractors=[0])
    asks_questions = any(task.name == "qa" for task in plan_evaluation([source], early).tasks)

    # Where the data decides neither the steps nor the batch, its start tells a dry run enough.
    is_brief = not run and recipe.max_steps and "batch_size" not in training.fitted
    inputs = ranks.first(lambda: training.read_data(scratch, asks_questions, _DRY_RUN_TOKENS if is_brief else math.inf))
    log_inputs(inputs, recipe)
    arms = []
    for name, plan in trainings.items():
        kind = str(plan.start.variant)
        stems = [kind, "model"] if len(trainings) > 1 else ["model", kind]
        control = CONTROL if options.control else None
        job = plan.job(inputs)
        arms.append(Arm(name, stems, plan.start, job.recipe, rates, seeds, control, job.free, facts={"arm": kind}))
    if options.control:
        arms.append(_control(source, matches, arms, run))

    test = inputs.held_out
    if len(rates) > 1:
        halves = ranks.first(lambda: write_halves(inputs.held_out_examples(), arms[0].recipe, scratch))
        inputs, test = replace(inputs, held_out=[halves[0]]), [halves[1]]
    return Experiment(options, arms, inputs, plan_verdict([source], measuring, inputs, test))


def _trainings(conversions: Conversions, widest: str, options: Retrofit, run: Run | None) -> dict[str, TrainingPlan]:
    """A run that has begun keeps its defaults."""
    saved = {key: value for key, value in (run.defaults() if run else {}).items() if key not in _BY_VARIANT}
    request = request_of(options)
    is_tight = needs_4_bits(request.recipe, conversions[widest].converted, Hardware.detect())
    if given_settings(options)["load_in_4bit"] is None and saved.get("load_in_4bit", is_tight):
        logger.info("LoRA is unlikely to fit this GPU, so the recipe is qlora.")
        request = request_of(options, "qlora")
    plans = {}
    for name, conversion in conversions.items():
        own = run.defaults(variant=conversion.converted.variant) if run else {}
        plans[name] = plan_training(conversion.converted, options, request, saved | own)
    return plans


def _control(source: Checkpoint, matches: dict[str, Match | None], arms: list[Arm], run: Run | None) -> Arm:
    """It matches the variant that trains the most parameters, or the one that it matched when it began."""
    begun = [saved_step(run.root / name)["inputs"].get("--match") for name in precious_work(run.root)] if run else []
    counts = {name: match.parameters if match else 0 for name, match in matches.items()}
    arm = max(arms, key=lambda arm: (counts[arm.name] in begun, counts[arm.name]))
    match = matches[arm.name]
    recipe = replace(arm.recipe, lora_rank=Recipe.lora_rank)
    return Arm(
        CONTROL, [CONTROL], source, recipe, arm.rates, arm.seeds, free=arm.free, match=match, facts={"arm": CONTROL}
    )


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
    if not recipe.method.needs_match:
        return None
    match = Match.of(conversion.converted, count_trained(conversion.converted, recipe), recipe.lora_rank)
    match.check(recipe, conversion.source)
    return match
