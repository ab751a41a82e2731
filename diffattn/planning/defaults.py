"""Fills in the settings that a recipe leaves to the hardware, the model and the data."""

import math
from bisect import bisect
from dataclasses import replace
from statistics import median
from typing import Any

from transformers.utils import is_bitsandbytes_available

from diffattn.data.prepared import Prepared
from diffattn.devices.hardware import Hardware
from diffattn.finetuning.memory import can_quantize, estimate_memory
from diffattn.finetuning.pace import USABLE_ON_CPU, leanest
from diffattn.modeling_diff.diff_mix import is_added
from diffattn.planning.batching import LARGEST_BATCH, LONGEST_PACK, batch_size_for
from diffattn.planning.refusals import check_length
from diffattn.planning.untrained_end import with_token_rows
from diffattn.runs.plan import Match
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe

GENERATED_STEPS = 100
_GENERATED_BATCH = 2
_GENERATED_LEN = 512
_CUSTOMARY_LR = 2e-4
_TEMPERATURE_LR = 1e-2
_USABLE = 0.9  # of a device's memory, which leaves room for an error in the estimate
_LENGTH_STEP = 512
_RATE_BY_WEIGHT = 5e-3
_LORA_RATES = (1e-4, 1e-3)
_SAMPLED_LAYERS = 3
_SAMPLED_ROWS = 16


def lora_lr(model: Checkpoint) -> float:
    """Adam's steps have the size of the rate, and the weights of some models are ten times those of others.

    So the rate is in proportion to a typical weight. `benchmarks/defaults.py` measures what other rates would give.
    """
    layout = model.layout
    layers = layout.attending[:: math.ceil(len(layout.attending) / _SAMPLED_LAYERS)]
    sizes = [
        tensor.rows(0, min(tensor.shape[0], _SAMPLED_ROWS)).load().float().square().mean().sqrt().item()
        for name, tensor in model.tensors.items()
        if len(tensor.shape) == 2 and layout.layer_of(name) in layers and not (is_added(name) or layout.experts in name)
    ]
    lowest, highest = _LORA_RATES
    return max(lowest, min(float(f"{_RATE_BY_WEIGHT * median(sizes):.0e}"), highest))


def complete(recipe: Recipe, checkpoint: Checkpoint, hardware: Hardware, generated: bool) -> Recipe:
    """Before the data is read. A setting that is fitted to the data gets the most that it can be."""
    config = checkpoint.config
    pack_len = (
        recipe.pack_len or recipe.seq_len or min(_GENERATED_LEN if generated else LONGEST_PACK, checkpoint.context)
    )
    recipe = replace(recipe, pack=recipe.pack and checkpoint.layout.can_pack(pack_len))
    defaults: dict[str, Any] = {
        "seq_len": pack_len,
        "pack_len": pack_len,
        "batch_size": _GENERATED_BATCH if generated else LARGEST_BATCH,
        "precision": hardware.precision(config),
        "lr": recipe.lr or (lora_lr(checkpoint) if recipe.method.is_lora else _CUSTOMARY_LR),
        "lambda_lr": config.variant.lambda_lr if checkpoint.is_differential else _TEMPERATURE_LR,
        "equal_steps": True,
        "kl_weight": 1.0 if checkpoint.ramps_norm else 0.0,
        "max_steps": GENERATED_STEPS if generated else None,
    }
    if recipe.method.is_temperature:  # it has one rate, which either name sets
        defaults["lr"] = defaults["lambda_lr"] = recipe.lambda_lr or recipe.lr or defaults["lambda_lr"]
    return recipe.filled_in(defaults)


def fitted_to(data: Prepared, asked: Recipe, recipe: Recipe, model: Checkpoint) -> Recipe:
    """`recipe` is what `complete` made of `asked`. Generated data is made to measure, and so fits it already."""
    recipe = replace(with_token_rows(recipe, model, data.index.end_token), pack_len=data.index.settings.pack_len)
    if not (asked.batch_size or data.is_generated):
        recipe = replace(recipe, batch_size=batch_size_for(data.sequences))
    if not (asked.seq_len or data.is_generated):
        recipe = replace(recipe, seq_len=max(recipe.pack_len, *(report.needed_len for report in data.reports)))
    steps = recipe.max_steps or recipe.epochs * data.sequences / recipe.batch_size
    check_length(steps, recipe.batch_size)
    return replace(recipe, max_steps=math.ceil(steps))


def fits_in_memory(recipe: Recipe, model: Checkpoint, hardware: Hardware, match: Match | None = None) -> bool:
    room = (USABLE_ON_CPU if hardware.on_cpu else _USABLE) * hardware.memory
    return estimate_memory(model, leanest(recipe, model, hardware), hardware, match).peak <= room


def longest_that_fits(recipe: Recipe, model: Checkpoint, hardware: Hardware, match: Match | None) -> int:
    """The most tokens in a sequence that the model's context and the memory allow, and at least `recipe.seq_len`."""
    recipe = recipe.filled_in({"token_rows": [0]})  # the data may call for one

    def is_too_long(length: int) -> bool:
        return not fits_in_memory(replace(recipe, seq_len=length), model, hardware, match)

    if not is_too_long(model.context):
        return model.context
    lengths = range(recipe.seq_len, model.context, _LENGTH_STEP)
    fitting = bisect(lengths, False, key=is_too_long)
    return lengths[fitting - 1] if fitting else recipe.seq_len


def needs_4_bits(recipe: Recipe, model: Checkpoint, hardware: Hardware) -> bool:
    """Whether LoRA would not fit a GPU as it is, and 4 bits are to be had."""
    if hardware.type != "cuda" or not recipe.method.is_lora or not can_quantize(model, hardware):
        return False
    fits = fits_in_memory(complete(recipe, model, hardware, generated=False), model, hardware)
    return not fits and is_bitsandbytes_available()
