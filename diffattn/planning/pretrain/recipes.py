"""The recipe of a pretraining, whose defaults are not those of fine-tuning."""

import math
import re
from dataclasses import replace
from typing import Any

from diffattn.data.prepared import Prepared
from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError
from diffattn.planning.arms import AskedArm
from diffattn.planning.defaults import complete
from diffattn.planning.refusals import check_length
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe

DEFAULTS: dict[str, Any] = {
    "trains": "full",
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
    "kl_weight": 0.0,
    "held_out_examples": 512,
}
_RATE_BY_WIDTH = 0.5


def for_pretraining(arm: AskedArm, tokens: int | None) -> AskedArm:
    given = arm.request.given
    recipe = replace(arm.request.recipe, **{name: value for name, value in DEFAULTS.items() if name not in given})
    if not recipe.method.every_weight:
        raise SettingsError(f"Pretraining trains every weight, so it cannot take `trains: {recipe.trains}`.")
    if recipe.kl_weight:
        raise SettingsError("`kl_weight` would hold the model to its random start. Leave it out.")
    for name in ("epochs", "max_steps"):
        if tokens is not None and name in given:
            raise SettingsError(f"--tokens and `{name}` both set the length of a run. Give one of them.")
    return replace(arm, request=replace(arm.request, recipe=recipe))


def completed(recipe: Recipe, model: Checkpoint, context: int) -> Recipe:
    """Before the data is read. `lambda_lr` stays open, since it follows each trial's rate."""
    hardware = Hardware.detect()
    per_pass = (recipe.micro_batch_size or 1) * hardware.ranks
    defaults = {
        "batch_size": per_pass * math.ceil((8 if hardware.on_cpu else 128) / per_pass),
        "pack_len": recipe.seq_len or min(512 if hardware.on_cpu else 2048, context),
        "lr": float(f"{_RATE_BY_WIDTH / model.text_config.hidden_size:.2g}"),
        "equal_steps": False,  # A random start has no copies whose steps would add up.
    }
    whole = complete(recipe.filled_in(defaults), model, hardware, generated=False)
    return replace(whole, lambda_lr=recipe.lambda_lr, token_rows=[])


def with_steps(recipe: Recipe, asked: AskedArm, tokens: int | None, data: Prepared | None) -> Recipe:
    """A dry run reads no `data`, and takes every sequence to be full."""
    if tokens:
        sequences = tokens / (data.tokens_per_sequence if data else recipe.seq_len)
    else:
        sequences = recipe.epochs * data.sequences if data else 0
    steps = recipe.max_steps or max(int(sequences / recipe.batch_size), 1)
    check_length(steps, recipe.batch_size)
    by_steps: dict[str, Any] = {"log_every": max(steps // 100, 1), "eval_every": math.ceil(steps / 20)}
    return replace(recipe, max_steps=steps, **{k: v for k, v in by_steps.items() if k not in asked.request.given})


def read_tokens(given: int | str | None) -> int | None:
    if given is None:
        return None
    found = re.fullmatch(
        r"(\d{1,3}(?:,\d{3})+|[\d_]{1,24}(?:\.\d+)?(?:e\+?\d{1,2})?) ?([kmbt]?)", str(given).strip().lower()
    )
    number = float(re.sub("[,_]", "", "0" + found[1])) * 1000 ** " kmbt".index(found[2] or " ") if found else 0
    if number < 1:
        raise SettingsError(f"--tokens takes a number such as 2000000, 2M or 10B; not {given!r}.")
    return round(number)
