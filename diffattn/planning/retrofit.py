"""The plan of `retrofit`: the source, its conversions and their controls."""

import logging
from dataclasses import replace

from diffattn.conversion.conversion import ConversionPlan, plan_conversion
from diffattn.data.sources import Sources
from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError
from diffattn.finetuning.sizing import count_trained
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.planning.arms import (
    CONTROL,
    RETROFIT,
    SOURCE,
    AskedArm,
    check_count,
    controls_for,
    distinct,
    earlier_arm,
    read_arms,
    read_variants,
    standing,
    trials_of,
)
from diffattn.planning.context import with_context
from diffattn.planning.defaults import needs_4_bits
from diffattn.planning.matching import check_match, match_of
from diffattn.planning.requests import Place
from diffattn.planning.resolved import Resolved, Situation
from diffattn.planning.scoring import choose_tasks
from diffattn.planning.tuning import Wanted, checked_recipes, plan_tuning
from diffattn.planning.verdict import measuring_of, with_verdict
from diffattn.runs.plan import Arm, Comparison, Match, Plan
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import short_names
from diffattn.weights.recipe import Recipe
from diffattn_settings.commands import Retrofit

logger = logging.getLogger(__name__)


def resolve_retrofit(options: Retrofit, given: Checkpoint, sources: Sources, situation: Situation) -> Resolved:
    source = given if options.context_length is None else with_context(given, options.context_length)
    asked = _read_arms(options)
    conversions = [_conversion(source, arm, options) for arm in asked]
    wanted = _wanted(asked, conversions, source, situation)
    recipes = checked_recipes(wanted, sources)

    # These are decided again once the data is read, but a mistake in them should show before that.
    for recipe, conversion in zip(recipes, conversions, strict=True) if options.control else ():
        _match(recipe, conversion.converted, source, situation.stored)
    measuring = measuring_of(options, recipes[0])
    brief = replace(measuring, samples=1)
    early = choose_tasks([source], brief if options.as_is else replace(brief, distractors=[0]))
    tuning = plan_tuning(wanted, recipes, sources, situation, any(task.name == "qa" for task in early.tasks))

    origin = replace(situation.origin(source), name=short_names([given])[0])
    plain = Arm(SOURCE, "source", [origin], start=None if source is given else SOURCE)
    retrofits: list[Arm] = []
    for one, conversion, training in zip(asked, conversions, tuning.trainings, strict=True):
        kind = str(conversion.converted.variant)
        earlier = earlier_arm(situation.stored, one.name, kind)
        seeds = range(training.recipe.seed, training.recipe.seed + options.seeds)
        trials = trials_of(
            "model" if one.name == RETROFIT else one.name, one.rates or [training.recipe.lr], seeds, earlier
        )
        arm = Arm(one.name, "retrofit", [origin], kind, conversion.settings, training=replace(training, trials=trials))
        start = _start(arm, retrofits, earlier, len(asked)) if conversion.converts else plain.start
        retrofits.append(replace(arm, start=start))
    models = {arm.name: [conversion.converted] for arm, conversion in zip(retrofits, conversions, strict=True)}

    def control_of(arm: Arm) -> Arm:
        recipe = arm.trained.recipe
        match = _match(recipe, models[arm.name][0], source, situation.stored)
        training = replace(arm.trained, recipe=replace(recipe, lora_rank=Recipe.lora_rank), match=match)
        return replace(plain, name=CONTROL, role="control", kind=CONTROL, training=training)

    controls = controls_for(retrofits, control_of, situation.stored) if options.control else {}
    trained = [*retrofits, *distinct(controls.values())]
    comparisons = [Comparison(name, control.name, decides=True) for name, control in controls.items()]
    comparisons += [Comparison(arm.name, SOURCE, decides=not controls) for arm in trained]
    plan = Plan("retrofit", [plain, *trained], tuning.data, comparisons)
    plan = replace(plan, data_names=sources.short_names, context_length=options.context_length)
    models = {arm.name: [source] for arm in plan.arms} | models
    to_write = {str(arm.start): own for arm, own in zip(retrofits, conversions, strict=True) if own.converts}
    resolved = Resolved(plan, models, tuning.prepared, tuning.held_out([source], situation), None, sources, to_write)
    return with_verdict(resolved, [source], measuring, situation)


def _read_arms(options: Retrofit) -> list[AskedArm]:
    variants = read_variants(options.variant, list(VARIANTS))
    arms = read_arms(options, variants, list(VARIANTS), options.recipe or "lora")
    check_count(options, arms + arms[:1] * options.control)
    return [replace(arms[0], name=RETROFIT)] if options.arms is None and len(arms) == 1 else arms


def _conversion(source: Checkpoint, arm: AskedArm, options: Retrofit) -> ConversionPlan:
    """A model that is differential already gets a second round of training as it is."""
    options = replace(replace(options, variant=None), **arm.conversion)
    if not source.is_differential:
        return plan_conversion(source, options)
    if options.variant not in (None, source.variant) or options.layers is not None or options.lambda_init is not None:
        raise SettingsError(
            f"{source.name} is already converted, to {source.variant}. Leave out --variant, --layers and --lambda-init."
        )
    if options.control:
        raise SettingsError(
            f"{source.name} is already converted, so its control must be a plain model with the same history. Leave "
            "out --control, and train the first round's control with `diffattn finetune --match`."
        )
    return ConversionPlan(source, source, verify=False)


def _wanted(
    asked: list[AskedArm], conversions: list[ConversionPlan], source: Checkpoint, situation: Situation
) -> list[Wanted]:
    """Where no recipe is named, 4 bits are taken if LoRA would not fit the GPU without them."""
    wanted = []
    for arm, conversion in zip(asked, conversions, strict=True):
        if arm.has_recipe:
            given: dict[str, Place] = {"load_in_4bit": "file", **arm.request.given}
            arm = replace(arm, request=replace(arm.request, given=given))
        earlier = earlier_arm(situation.stored, arm.name, str(conversion.converted.variant))
        begun = standing(earlier, arm, situation.origin(source), conversion.settings) if earlier else None
        wanted.append(Wanted(arm, conversion.converted, begun))
    is_open = [
        not (arm.begun or "load_in_4bit" in arm.asked.request.given) and arm.recipe.method.is_lora for arm in wanted
    ]
    left_open = [arm for arm, own in zip(wanted, is_open, strict=True) if own]
    if not any(needs_4_bits(arm.recipe, arm.model, Hardware.detect()) for arm in left_open):
        return wanted
    logger.info("LoRA is unlikely to fit this GPU, so the recipe is qlora.")
    return [_in_4_bits(arm) if own else arm for arm, own in zip(wanted, is_open, strict=True)]


def _in_4_bits(arm: Wanted) -> Wanted:
    request = replace(arm.asked.request, recipe=replace(arm.asked.request.recipe, load_in_4bit=True))
    return replace(arm, asked=replace(arm.asked, request=request))


def _start(arm: Arm, before: list[Arm], earlier: Arm | None, arms: int) -> str:
    """The folder of its conversion, which arms that differ only in their training share."""
    for other in before:
        if other.changes == arm.changes:
            return str(other.start)
    if earlier and earlier.start and earlier.changes == arm.changes:
        return earlier.start
    return "converted" if arms == 1 else f"converted-{arm.name}"


def _match(recipe: Recipe, converted: Checkpoint, source: Checkpoint, stored: Plan) -> Match | None:
    """A control trains the rows of an untrained end of turn too. So those count only for one that began with them."""
    if not recipe.method.needs_match:
        return None
    parameters = count_trained(converted, recipe)
    if not any(arm.trained.match and arm.trained.match.parameters == parameters for arm in stored.trained_arms):
        parameters = count_trained(converted, replace(recipe, token_rows=[]))
    match = match_of(converted, parameters, recipe.lora_rank)
    check_match(match, recipe, source)
    return match
