"""Refuses a recipe that cannot work with the model or on the hardware."""

import logging

from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError
from diffattn.finetuning.trackers import checked_trackers
from diffattn.planning.matching import check_match
from diffattn.runs.plan import Match
from diffattn.weights.loading import require_bitsandbytes
from diffattn.weights.model import Checkpoint
from diffattn.weights.mxfp4 import has_mxfp4
from diffattn.weights.recipe import Recipe
from diffattn.weights.temperature import can_hold_temperatures

logger = logging.getLogger(__name__)

MAX_SEQUENCES = 100_000_000  # the order of a whole run is laid out in memory


def check_recipe_fits(recipe: Recipe, checkpoint: Checkpoint, match: Match | None = None) -> None:
    if match is not None:
        check_match(match, recipe, checkpoint)
    elif recipe.method.only_twins and not checkpoint.is_differential:
        raise SettingsError(f"{checkpoint.name} has no second map. Run `convert-to-diff` on it first.")
    if recipe.method.is_temperature:
        if checkpoint.is_differential:
            raise SettingsError("The temperature recipe is a control for plain models. Give it the source model.")
        if not can_hold_temperatures(checkpoint.layout):
            raise SettingsError(
                f"The temperature recipe does not work for {checkpoint.family}: its query norm has no weight in which "
                "a scale could be saved. Use --match for a LoRA control."
            )
    if has_mxfp4(checkpoint.raw_config) and (recipe.load_in_4bit or recipe.method.every_weight):
        raise SettingsError(
            f"The experts of {checkpoint.name} are in MXFP4, and can be neither trained nor quantized again. "
            "Use the lora, second-map or attention recipe."
        )
    if recipe.load_in_4bit and not recipe.method.is_lora:
        raise SettingsError("`load_in_4bit` freezes the weights, so it needs `trains: lora`.")
    if recipe.load_in_4bit:
        require_bitsandbytes()
        if checkpoint.has_experts:
            logger.warning("Transformers does not quantize experts, so 4 bits save little memory in this model.")


def check_can_run(recipe: Recipe, checkpoint: Checkpoint, hardware: Hardware) -> None:
    """Refuse a recipe that cannot run on this model and hardware. Its defaults must be filled in."""
    check_length(recipe.max_steps or 1, recipe.batch_size)
    checked_trackers(recipe.report_to)
    if recipe.seq_len > checkpoint.context:
        raise SettingsError(f"--seq-len is {recipe.seq_len}, and the model's context is {checkpoint.context}.")
    if recipe.pack_len > recipe.seq_len:
        raise SettingsError(f"`pack_len` is {recipe.pack_len}, which is more than --seq-len.")
    if recipe.precision == "bf16" and not (hardware.bf16 or hardware.on_cpu):
        raise SettingsError("This device has no bf16. Leave `precision` out, or go on where the run began.")
    if recipe.precision == "fp16" and hardware.on_cpu:
        raise SettingsError("fp16 needs a GPU. Leave `precision` out, or go on where the run began.")
    if recipe.load_in_4bit and hardware.sharding == "DeepSpeed" and hardware.stage == 3:
        raise SettingsError("ZeRO-3 cannot divide 4-bit weights. Use the lora recipe, or the zero2 or ddp preset.")
    if max(recipe.token_rows or [0]) >= (checkpoint.vocabulary or 1):
        raise SettingsError(f"`token_rows` must be ids below {checkpoint.vocabulary}, the size of the embedding.")
    if hardware.sharding and hardware.on_cpu:
        raise SettingsError(
            f"{hardware.sharding} needs GPUs; on a CPU, Trainer would run DDP instead. Launch without it."
        )
    if hardware.sharding == "DeepSpeed" and checkpoint.ramps_norm:
        raise SettingsError("The paper variant's norm cannot be calibrated under DeepSpeed. Use the fsdp2 preset.")
    if hardware.sharding and recipe.kl_weight and not recipe.method.is_lora:
        raise SettingsError(
            f"Without LoRA, the KL term needs a whole second model on each GPU, which defeats {hardware.sharding}. "
            "Use the lora recipe, or --kl-weight 0."
        )


def check_length(steps: float, batch_size: int) -> None:
    if steps * batch_size > MAX_SEQUENCES:
        raise SettingsError(
            f"A run may have at most {MAX_SEQUENCES:,} sequences. Lower --max-steps, `epochs` or --batch-size."
        )
