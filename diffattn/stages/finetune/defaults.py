"""Fills in the settings that a recipe leaves to the hardware, the model and the data."""

import math
from dataclasses import replace
from typing import Any

import torch
from transformers.utils import is_bitsandbytes_available

from diffattn.checkpoint.loading import default_attention
from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.mxfp4 import has_mxfp4
from diffattn.compat import supports_flash
from diffattn.stages.finetune.hardware import Hardware, flash_attention
from diffattn.stages.finetune.recipe import Recipe

GENERATED_STEPS = 100
_CUSTOMARY_LR, _TEMPERATURE_LR = 2e-4, 1e-2
_STUDY_LR, _STUDY_WIDTH = 1e-3, 576  # see docs/study.md


def _lora_lr(width: int) -> float:
    """The study's best rate, falling with the model's width until it meets the customary one."""
    return max(round(_STUDY_LR * min(_STUDY_WIDTH / width, 1), 5), _CUSTOMARY_LR)


def complete(recipe: Recipe, checkpoint: Checkpoint, hardware: Hardware, generated: bool) -> Recipe:
    config = checkpoint.config
    per_pass = recipe.micro_batch_size * hardware.ranks
    flash = flash_attention() if hardware.bf16 and recipe.precision != "fp32" else None
    flash = flash if supports_flash(checkpoint.layout.model) else None
    recipe = replace(recipe, pack=recipe.pack and checkpoint.layout.family.packs)
    defaults: dict[str, Any] = {
        "seq_len": min(512 if hardware.on_cpu else 2048, checkpoint.context),
        "batch_size": per_pass * math.ceil((2 if hardware.on_cpu else 8) / per_pass),
        "gradient_checkpointing": not hardware.on_cpu,
        "precision": "bf16" if hardware.bf16 else "fp32",
        "attn_implementation": flash or default_attention(config),
        "lr": _lora_lr(checkpoint.text_config.hidden_size) if recipe.trains == "lora" else _CUSTOMARY_LR,
        "lambda_lr": config.variant.lambda_lr if checkpoint.is_differential else _TEMPERATURE_LR,
        "kl_weight": 1.0 if checkpoint.ramps_norm else 0.0,
        "max_steps": GENERATED_STEPS if generated else None,
    }
    if recipe.trains == "temperature":  # it has one rate, which either name sets
        defaults["lr"] = defaults["lambda_lr"] = recipe.lambda_lr or recipe.lr or defaults["lambda_lr"]
    return replace(recipe, **{name: value for name, value in defaults.items() if getattr(recipe, name) is None})


def needs_4_bits(model: Checkpoint) -> bool:
    """Whether the weights, in 16 bits, would fill most of the GPU."""
    if not (torch.cuda.is_available() and is_bitsandbytes_available()) or has_mxfp4(model.raw_config):
        return False
    weights = sum(tensor.nbytes // tensor.dtype.itemsize * 2 for tensor in model.tensors.values())
    return weights > 0.6 * torch.cuda.get_device_properties(0).total_memory
