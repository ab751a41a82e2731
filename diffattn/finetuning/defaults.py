"""Fills in the settings that a recipe leaves to the hardware, the model and the data."""

import math
from bisect import bisect
from dataclasses import replace
from typing import Any

import torch
from transformers.utils import is_bitsandbytes_available, is_flash_attn_2_available, is_flash_attn_3_available

from diffattn.core.compat import supports_flash, supports_sdpa
from diffattn.devices.hardware import Hardware
from diffattn.devices.packed_attention import PACKED
from diffattn.finetuning.matching import Match
from diffattn.finetuning.memory import can_quantize, estimate_memory
from diffattn.finetuning.recipe import Recipe
from diffattn.weights.loading import default_attention
from diffattn.weights.model import Checkpoint

GENERATED_STEPS = 100
_CUSTOMARY_LR = 2e-4
_TEMPERATURE_LR = 1e-2
_USABLE = 0.9  # of a device's memory, which leaves room for an error in the estimate
_USABLE_ON_CPU = 0.5  # since other programs share that memory
_LENGTH_STEP = 512
_STUDY_LR = 1e-3  # the best rate for LoRA in the retrofit study
_STUDY_WIDTH = 576  # of that study's model


def _lora_lr(width: int) -> float:
    """The study's best rate, falling with the model's width until it meets the customary one."""
    return max(round(_STUDY_LR * min(_STUDY_WIDTH / width, 1), 5), _CUSTOMARY_LR)


def complete(recipe: Recipe, checkpoint: Checkpoint, hardware: Hardware, generated: bool) -> Recipe:
    config = checkpoint.config
    per_pass = recipe.micro_batch_size * hardware.ranks
    precision = recipe.precision or hardware.precision(config)
    pack_len = recipe.pack_len or recipe.seq_len or min(512 if hardware.on_cpu else 2048, checkpoint.context)
    recipe = replace(recipe, pack=recipe.pack and checkpoint.layout.can_pack(pack_len))
    defaults: dict[str, Any] = {
        "seq_len": pack_len,
        "pack_len": pack_len,
        "batch_size": per_pass * math.ceil((2 if hardware.on_cpu else 8) / per_pass),
        "gradient_checkpointing": not hardware.on_cpu,
        "precision": precision,
        "sync_each_batch": hardware.sharding == "FSDP" and recipe.trains != "lora",
        "attn_implementation": _backend(checkpoint, hardware, precision),
        "lr": _lora_lr(checkpoint.text_config.hidden_size) if recipe.trains == "lora" else _CUSTOMARY_LR,
        "lambda_lr": config.variant.lambda_lr if checkpoint.is_differential else _TEMPERATURE_LR,
        "kl_weight": 1.0 if checkpoint.ramps_norm else 0.0,
        "max_steps": GENERATED_STEPS if generated else None,
    }
    if recipe.trains == "temperature":  # it has one rate, which either name sets
        defaults["lr"] = defaults["lambda_lr"] = recipe.lambda_lr or recipe.lr or defaults["lambda_lr"]
    return recipe.filled_in(defaults)


def longest_that_fits(recipe: Recipe, model: Checkpoint, hardware: Hardware, match: Match | None) -> int:
    """The most tokens in a sequence that the model's context and the memory allow, and at least `recipe.seq_len`."""
    room = (_USABLE_ON_CPU if hardware.on_cpu else _USABLE) * hardware.memory
    recipe = recipe.filled_in({"token_rows": [0]})  # the data may call for one

    def is_too_long(length: int) -> bool:
        return estimate_memory(model, replace(recipe, seq_len=length), hardware, match).peak > room

    if not is_too_long(model.context):
        return model.context
    lengths = range(recipe.seq_len, model.context, _LENGTH_STEP)
    fitting = bisect(lengths, False, key=is_too_long)
    return lengths[fitting - 1] if fitting else recipe.seq_len


def _backend(model: Checkpoint, hardware: Hardware, precision: str) -> str:
    if hardware.has_flash and precision != "fp32" and supports_flash(model.layout.model):
        if is_flash_attn_3_available() and torch.cuda.get_device_capability()[0] == 9:
            return "flash_attention_3"
        if is_flash_attn_2_available():
            return "flash_attention_2"
    return default_attention(model.config) or (PACKED if supports_sdpa(model.layout.model) else "eager")


def needs_4_bits(recipe: Recipe, model: Checkpoint, hardware: Hardware) -> bool:
    """Whether LoRA would not fit a GPU as it is, and 4 bits are to be had."""
    if hardware.type != "cuda" or recipe.trains != "lora" or not can_quantize(model, hardware):
        return False
    peak = estimate_memory(model, complete(recipe, model, hardware, generated=False), hardware).peak
    return peak > _USABLE * hardware.memory and is_bitsandbytes_available()
