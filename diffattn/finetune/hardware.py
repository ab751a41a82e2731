"""Fills in the settings that a recipe leaves to the hardware and the model, and refuses those that do not fit."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from transformers.utils import is_flash_attn_2_available, is_flash_attn_3_available

from diffattn.checkpoint.loading import default_attention, has_bf16, require_bitsandbytes
from diffattn.checkpoint.model import Checkpoint
from diffattn.errors import DiffAttnError, SettingsError
from diffattn.finetune.matching import Match
from diffattn.finetune.recipe import Recipe
from diffattn.finetune.temperature import scaled_module

logger = logging.getLogger(__name__)

T = TypeVar("T")

GENERATED_STEPS = 100
MAX_SEQUENCES = 100_000_000  # the order of a whole run is laid out in memory
# Adam moves every element by about its rate. The λ of `paper` and `v2` sums many elements, so their rates are lower.
_LAMBDA_LR = {"paper": 1e-3, "v2": 3e-4}
_CUSTOMARY_LR = 2e-4
_STUDY_LR, _STUDY_WIDTH = 1e-3, 576  # see docs/study.md


@dataclass(frozen=True)
class Hardware:
    on_cpu: bool
    bf16: bool
    ranks: int
    sharding: str | None  # "FSDP" or "DeepSpeed", as the launcher asks

    @classmethod
    def detect(cls) -> "Hardware":
        def asked(name: str) -> bool:
            return os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() in ("1", "true")

        on_cpu = asked("cpu") or not torch.accelerator.is_available()
        bf16 = not on_cpu and has_bf16()
        sharding = next((name for name in ("FSDP", "DeepSpeed") if asked(name)), None)
        return cls(on_cpu, bf16, int(os.environ.get("WORLD_SIZE", "1")), sharding)


def ramps_norm(checkpoint: Checkpoint) -> bool:
    """True for a `paper` model whose norm is not fully on yet."""
    return any(t.load().item() < 1 for name, t in checkpoint.tensors.items() if name.endswith(".norm_blend"))


def _lora_lr(width: int) -> float:
    """The study's best rate, falling with the model's width until it meets the customary one."""
    return max(round(_STUDY_LR * min(_STUDY_WIDTH / width, 1), 5), _CUSTOMARY_LR)


def complete(recipe: Recipe, checkpoint: Checkpoint, hardware: Hardware, generated: bool) -> Recipe:
    config = checkpoint.config
    per_pass = recipe.micro_batch_size * hardware.ranks
    flash = _flash_attention() if hardware.bf16 and recipe.precision != "fp32" else None
    defaults: dict[str, Any] = {
        "seq_len": min(512 if hardware.on_cpu else 2048, config.max_position_embeddings),
        "batch_size": per_pass * math.ceil((2 if hardware.on_cpu else 8) / per_pass),
        "gradient_checkpointing": not hardware.on_cpu,
        "precision": "bf16" if hardware.bf16 else "fp32",
        "attn_implementation": flash or default_attention(config),
        "lr": _lora_lr(config.hidden_size) if recipe.trains == "lora" else _CUSTOMARY_LR,
        "lambda_lr": _LAMBDA_LR.get(getattr(config, "diff_variant", ""), 1e-2),
        "kl_weight": 1.0 if ramps_norm(checkpoint) else 0.0,
        "max_steps": GENERATED_STEPS if generated else None,
    }
    if recipe.trains == "temperature":  # it has one rate, which either name sets
        defaults["lr"] = defaults["lambda_lr"] = recipe.lambda_lr or recipe.lr or defaults["lambda_lr"]
    filled: Any = replace(recipe, **{k: v for k, v in defaults.items() if getattr(recipe, k) is None})

    check_length(filled.max_steps or 1, filled.batch_size)
    if filled.seq_len > config.max_position_embeddings:
        raise SettingsError(
            f"--seq-len is {filled.seq_len}, and the model's context is {config.max_position_embeddings}."
        )
    if filled.batch_size % per_pass:
        raise SettingsError(
            f"--batch-size ({filled.batch_size}) counts the sequences of a step on all devices, so it must be a "
            "multiple "
            f"of --micro-batch-size ({filled.micro_batch_size}) times the number of processes ({hardware.ranks})."
        )
    if filled.precision == "bf16" and not (hardware.bf16 or hardware.on_cpu):
        raise SettingsError("This device has no bf16. Leave `precision` out, or go on where the run began.")
    if hardware.sharding and hardware.on_cpu:
        raise SettingsError(
            f"{hardware.sharding} needs GPUs; on a CPU, Trainer would run DDP instead. Launch without it."
        )
    if hardware.sharding == "DeepSpeed" and ramps_norm(checkpoint):
        raise SettingsError("The paper variant's norm cannot be calibrated under DeepSpeed. Use the fsdp2 preset.")
    if hardware.sharding and filled.kl_weight and filled.trains != "lora":
        raise SettingsError(
            f"Without LoRA, the KL term needs a whole second model on each GPU, which defeats {hardware.sharding}. "
            "Use the lora recipe, or --kl-weight 0."
        )
    return filled


def check_length(steps: float, batch_size: int) -> None:
    if steps * batch_size > MAX_SEQUENCES:
        raise SettingsError(
            f"A run may have at most {MAX_SEQUENCES:,} sequences. Lower --max-steps, `epochs` or --batch-size."
        )


def check_recipe_fits(recipe: Recipe, checkpoint: Checkpoint, match: Match | None = None) -> None:
    if match is not None:
        match.check(recipe, checkpoint)
    elif recipe.trains == "second-map" and not checkpoint.is_differential:
        raise SettingsError(f"{checkpoint.name} has no second map. Run `convert-to-diff` on it first.")
    if recipe.trains == "temperature":
        if checkpoint.is_differential:
            raise SettingsError("The temperature recipe is a control for plain models. Give it the source model.")
        scaled_module(checkpoint.family)
    if recipe.load_in_4bit and recipe.trains != "lora":
        raise SettingsError("`load_in_4bit` freezes the weights, so it needs `trains: lora`.")
    if recipe.load_in_4bit:
        require_bitsandbytes()
        if any(".experts." in name for name in checkpoint.tensors):
            logger.warning("Transformers does not quantize experts, so 4 bits save little memory in this model.")


def _flash_attention() -> str | None:
    if is_flash_attn_3_available() and torch.cuda.get_device_capability()[0] == 9:
        return "flash_attention_3"
    return "flash_attention_2" if is_flash_attn_2_available() else None


def on_first_rank(work: Callable[[], T]) -> T:
    """Run `work` once. Every rank gets its result or its error, so none is left waiting."""
    outcome: list[Any] = [None, None]
    if PartialState().is_main_process:
        try:
            outcome[0] = work()
        except DiffAttnError as error:
            outcome[1] = error
    result, failure = broadcast_object_list(outcome) if PartialState().num_processes > 1 else outcome
    if failure is not None:
        raise failure
    return result
