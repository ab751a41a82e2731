"""Refuses the settings that were given and would have no effect."""

import logging
from collections.abc import Collection, Sequence

from diffattn.data.prepared import Prepared
from diffattn.data.preparing import MOST_SCORED
from diffattn.data.sources import Sources
from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError
from diffattn.planning.requests import Request
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe

logger = logging.getLogger(__name__)

Idle = dict[str, str]  # the settings that can have no effect, each with the reason


def idle_for_model(request: Request, model: Checkpoint, sources: Sources, matched: bool = False) -> Idle:
    recipe, given = request.recipe, request.given
    idle: dict[str, str] = {}
    if not recipe.method.is_lora:
        names = ("lora_rank", "lora_scale", "lora_dropout", "lora_targets")
        idle |= dict.fromkeys(names, f"`trains: {recipe.trains}` uses no LoRA")
    elif matched:
        idle["lora_rank"] = "--match chooses the ranks"
    if recipe.method.is_lora and recipe.lora_targets == "all" and model.has_experts:
        idle["lora_targets"] = "in a model with experts, LoRA reaches only attention"
    if recipe.method.every_weight:
        idle["token_rows"] = "`trains: full` trains all the rows"
    if recipe.method.is_temperature:
        idle["weight_decay"] = "temperatures are not decayed"
        if recipe.lambda_lr not in (None, recipe.lr):
            idle["lr"] = "`lambda_lr` sets the rate of the temperatures too"
    elif not model.is_differential:
        idle["lambda_lr"] = f"{model.name} has no λ"
    if not (model.is_differential or matched):
        idle["equal_steps"] = f"{model.name} has no twins, and no --match is given"
    if not model.ramps_norm:
        idle["norm_ramp"] = "only a newly converted `paper` model has a norm to ramp in"
    if not model.layout.family.packs:
        idle["pack"] = f"{model.family} would let packed examples see each other"
    if Hardware.detect().ranks == 1:
        idle["sync_each_batch"] = "one process has no gradients to exchange"
    if not sources.training:
        idle["epochs"] = "generated data has no passes; give --max-steps"
    elif recipe.max_steps and given.get("epochs") != "file":
        idle["epochs"] = "`max_steps` sets the length of the run"
    if sources.held_out and recipe.held_out_examples <= MOST_SCORED:
        idle["held_out_examples"] = "--eval-data is the held-out data"
    elif not recipe.held_out_examples:
        idle["eval_every"] = "no data is held out"
    return idle


def idle_for_data(data: Prepared, prompt_is_used_later: bool) -> Idle:
    if any(report.questions for report in data.reports):
        return {}
    names = ["distractors"] if prompt_is_used_later else ["distractors", "prompt"]
    return dict.fromkeys(names, "the data has no rows with a question and passages")


def refuse_idle(arms: Sequence[tuple[Request, Idle]], excused: Collection[str] = ()) -> None:
    """A setting of the command needs an effect in one arm. A recipe file may serve other runs too, so it passes."""
    for request, idle in arms:
        for name in sorted(idle.keys() & request.given.keys()):
            value, place = getattr(request.recipe, name), request.given[name]
            is_used = any(other.given.get(name) == place and name not in own for other, own in arms)
            if not value or (is_used and place != "arm"):  # zero asks for nothing, and gets it
                continue
            message = f"`{name}` has no effect here, because {idle[name]}."
            if place != "file" and name not in excused:
                raise SettingsError(f"{message} Leave it out.")
            if value != getattr(Recipe, name):
                logger.warning("%s", message)
