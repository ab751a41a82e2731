"""Loads a model to be scored, with the weights that `from_pretrained` gives a user."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from diffattn.checkpoint.loading import default_attention, four_bit_options, has_bf16, keep_4bit_layout
from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.skeleton import no_progress_bars, without_zero3
from diffattn.errors import CheckpointError
from diffattn.modeling_diff.diff_mix import MIX_NAME


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def scoring_dtype(models: Sequence[Checkpoint]) -> torch.dtype:
    """The models' own dtype, if they share one and the device computes in it at full speed. Otherwise fp32."""
    if torch.accelerator.is_available():
        native = {torch.float16: True, torch.bfloat16: has_bf16()}
    else:
        native = {torch.bfloat16: bool(torch.cpu.get_capabilities().get("avx512_bf16"))}
    first, *others = {model.dtype for model in models}
    return first if native.get(first) and not others else torch.float32


def is_rounded_on_loading(model: Checkpoint) -> bool:
    """True for a 16-bit model that stores tensors in fp32, as it does after it was trained in fp32."""
    tensors = model.stored_tensors()
    return any(t.dtype.itemsize > model.dtype.itemsize for name, t in tensors.items() if MIX_NAME not in name)


def precision_of(model: Checkpoint, dtype: torch.dtype, four_bit: bool = False) -> str:
    """In words, how `load_for_scoring` runs the model."""
    weights = "4-bit" if four_bit else dtype_name(min(dtype, model.dtype, key=lambda kind: kind.itemsize))
    return weights if weights == dtype_name(dtype) else f"{weights} weights with {dtype_name(dtype)} arithmetic"


def load_for_scoring(
    checkpoint: Checkpoint, dtype: torch.dtype, four_bit: bool = False, scratch: Path | None = None, **placement: Any
) -> Any:
    """What does not fit the GPUs is offloaded, at worst to `scratch`. `placement` goes to `from_pretrained`."""
    if torch.accelerator.is_available():
        placement = {"device_map": "auto", "offload_folder": scratch and scratch / "offload"} | placement
    with without_zero3(), no_progress_bars():
        model, report = AutoModelForCausalLM.from_pretrained(
            checkpoint.location.folder,
            dtype=dtype,
            attn_implementation=default_attention(checkpoint.config),
            trust_remote_code=False,
            output_loading_info=True,
            **placement,
            **(four_bit_options(dtype) if four_bit else {}),
        )
    if report["missing_keys"]:
        raise CheckpointError(f"{checkpoint.name} lacks {min(report['missing_keys'])}, which would be random.")
    keep_4bit_layout(model)
    if dtype.itemsize > checkpoint.dtype.itemsize and not four_bit and is_rounded_on_loading(checkpoint):
        for name, parameter in model.named_parameters():
            if MIX_NAME not in name and parameter.dtype == dtype:
                parameter.data = parameter.data.to(checkpoint.dtype).to(dtype)
    return model
