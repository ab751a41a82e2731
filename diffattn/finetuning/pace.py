"""The settings that only suit a machine. They change no result, so each start of a run chooses them anew."""

import math
from collections.abc import Collection
from dataclasses import replace
from itertools import product

import torch
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from diffattn.core.compat import hub_flash_attention
from diffattn.devices.hardware import Hardware
from diffattn.finetuning.memory import estimate_memory
from diffattn.runs.plan import Match
from diffattn.weights.inference import sdpa_for
from diffattn.weights.loading import default_attention
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe

FOR_SPEED = frozenset({"micro_batch_size", "gradient_checkpointing"})  # they trade memory for time, and no more
USABLE_ON_CPU = 0.5  # of the memory, which other programs share
_USABLE_FOR_SPEED = 0.7  # on a GPU, where less would only be slower
_TOKENS_AT_ONCE = 32_768  # more would be no quicker


def leanest(recipe: Recipe, model: Checkpoint, hardware: Hardware) -> Recipe:
    """With a value for each of these settings that is open."""
    defaults = {
        "micro_batch_size": 1,
        "gradient_checkpointing": not hardware.on_cpu,
        "sync_each_batch": hardware.sharding == "FSDP" and not recipe.method.is_lora,
        "attn_implementation": _backend(model, hardware, recipe.precision),
    }
    return recipe.filled_in(defaults)


def left_open(recipe: Recipe, hardware: Hardware, is_small: bool) -> frozenset[str]:
    """One sequence keeps a CPU busy, unless the model is small enough to be pretrained there."""
    free = frozenset(name for name in FOR_SPEED if getattr(recipe, name) is None)
    return free - {"micro_batch_size"} if hardware.on_cpu and not is_small else free


def quickest(
    recipe: Recipe,
    model: Checkpoint,
    hardware: Hardware,
    free: Collection[str],
    match: Match | None = None,
    most_at_once: int = _TOKENS_AT_ONCE,
    too_much: float = math.inf,
) -> Recipe:
    """Without recomputing if possible, and with the most sequences at once. If nothing fits, the leanest.

    Only the settings in `free` are chosen. `too_much` is the estimate for a choice that has run out of memory.
    """
    share = math.ceil(recipe.batch_size / hardware.ranks)
    most = max(min(most_at_once, share, _TOKENS_AT_ONCE // recipe.seq_len), 1)
    counts = [recipe.micro_batch_size]
    if "micro_batch_size" in free:
        counts = [count for count in range(most, 0, -1) if share % count == 0]
    choices = [False, True] if "gradient_checkpointing" in free else [recipe.gradient_checkpointing]
    room = min((USABLE_ON_CPU if hardware.on_cpu else _USABLE_FOR_SPEED) * hardware.memory, too_much - 1)
    for recomputes, count in product(choices, counts):
        recipe = replace(recipe, gradient_checkpointing=recomputes, micro_batch_size=count)
        if estimate_memory(model, recipe, hardware, match).peak <= room:
            break
    return recipe


def _backend(model: Checkpoint, hardware: Hardware, precision: str) -> str:
    if hardware.has_flash and precision != "fp32" and model.layout.fits_flash:
        if is_flash_attn_3_available() and torch.cuda.get_device_capability()[0] == 9:
            return "flash_attention_3"
        if is_flash_attn_2_available():
            return "flash_attention_2"
        if kernel := hub_flash_attention():
            return kernel
    return default_attention(model.config) or sdpa_for(model)
