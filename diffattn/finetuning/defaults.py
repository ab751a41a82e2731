"""Fills in the settings that a recipe leaves to the hardware, the model and the data."""

import math
from bisect import bisect
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product
from statistics import median
from typing import Any

import torch
from transformers.utils import is_bitsandbytes_available, is_flash_attn_2_available, is_flash_attn_3_available

from diffattn.devices.hardware import Hardware
from diffattn.finetuning.batching import LARGEST_BATCH, LONGEST_PACK
from diffattn.finetuning.matching import Match
from diffattn.finetuning.memory import can_quantize, estimate_memory
from diffattn.modeling_diff.diff_mix import is_added
from diffattn.weights.inference import sdpa_for
from diffattn.weights.loading import default_attention
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe

GENERATED_STEPS = 100
FOR_SPEED = frozenset({"micro_batch_size", "gradient_checkpointing"})  # they trade memory for time, and no more
_GENERATED_BATCH = 2
_GENERATED_LEN = 512
_CUSTOMARY_LR = 2e-4
_TEMPERATURE_LR = 1e-2
_USABLE = 0.9  # of a device's memory, which leaves room for an error in the estimate
_USABLE_ON_CPU = 0.5  # since other programs share that memory
_USABLE_FOR_SPEED = 0.7  # on a GPU, where less would only be slower
_TOKENS_AT_ONCE = 32_768  # more would be no quicker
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
    config = checkpoint.config
    precision = recipe.precision or hardware.precision(config)
    pack_len = (
        recipe.pack_len or recipe.seq_len or min(_GENERATED_LEN if generated else LONGEST_PACK, checkpoint.context)
    )
    recipe = replace(recipe, pack=recipe.pack and checkpoint.layout.can_pack(pack_len))
    defaults: dict[str, Any] = {
        "seq_len": pack_len,
        "pack_len": pack_len,
        "batch_size": _GENERATED_BATCH if generated else LARGEST_BATCH,
        "micro_batch_size": 1,
        "gradient_checkpointing": not hardware.on_cpu,
        "precision": precision,
        "sync_each_batch": hardware.sharding == "FSDP" and not recipe.method.is_lora,
        "attn_implementation": _backend(checkpoint, hardware, precision),
        "lr": recipe.lr or (lora_lr(checkpoint) if recipe.method.is_lora else _CUSTOMARY_LR),
        "lambda_lr": config.variant.lambda_lr if checkpoint.is_differential else _TEMPERATURE_LR,
        "equal_steps": True,
        "kl_weight": 1.0 if checkpoint.ramps_norm else 0.0,
        "max_steps": GENERATED_STEPS if generated else None,
    }
    if recipe.method.is_temperature:  # it has one rate, which either name sets
        defaults["lr"] = defaults["lambda_lr"] = recipe.lambda_lr or recipe.lr or defaults["lambda_lr"]
    return recipe.filled_in(defaults)


def fits_in_memory(recipe: Recipe, model: Checkpoint, hardware: Hardware, match: Match | None = None) -> bool:
    room = (_USABLE_ON_CPU if hardware.on_cpu else _USABLE) * hardware.memory
    return estimate_memory(model, recipe, hardware, match).peak <= room


def quickest(
    recipe: Recipe,
    models: Sequence[Checkpoint],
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
    room = min((_USABLE_ON_CPU if hardware.on_cpu else _USABLE_FOR_SPEED) * hardware.memory, too_much - 1)
    for recomputes, count in product(choices, counts):
        recipe = replace(recipe, gradient_checkpointing=recomputes, micro_batch_size=count)
        if all(estimate_memory(model, recipe, hardware, match).peak <= room for model in models):
            break
    return recipe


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


def _backend(model: Checkpoint, hardware: Hardware, precision: str) -> str:
    if hardware.has_flash and precision != "fp32" and model.layout.fits_flash:
        if is_flash_attn_3_available() and torch.cuda.get_device_capability()[0] == 9:
            return "flash_attention_3"
        if is_flash_attn_2_available():
            return "flash_attention_2"
    return default_attention(model.config) or sdpa_for(model)


def needs_4_bits(recipe: Recipe, model: Checkpoint, hardware: Hardware) -> bool:
    """Whether LoRA would not fit a GPU as it is, and 4 bits are to be had."""
    if hardware.type != "cuda" or not recipe.method.is_lora or not can_quantize(model, hardware):
        return False
    fits = fits_in_memory(complete(recipe, model, hardware, generated=False), model, hardware)
    return not fits and is_bitsandbytes_available()
