"""Loads a model to be scored, with the weights that `from_pretrained` gives a user."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from diffattn.checkpoint.loaded import Loaded
from diffattn.checkpoint.loading import (
    default_attention,
    four_bit_options,
    has_bf16,
    keep_4bit_layout,
    unpacking_options,
)
from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.skeleton import no_progress_bars
from diffattn.checkpoint.tensors import dtype_name
from diffattn.compat import without_zero3
from diffattn.errors import CheckpointError
from diffattn.modeling_diff.diff_mix import MIX_NAME


def scoring_dtype(models: Sequence[Checkpoint]) -> torch.dtype:
    """The models' own dtype, if they share one and the device computes in it at full speed. Otherwise fp32."""
    if held := next((model for model in models if isinstance(model, Loaded)), None):
        return held.dtype  # it is used as it is, and the others must compute like it
    if torch.accelerator.is_available():
        native = {torch.float16: True, torch.bfloat16: has_bf16()}
    else:
        native = {torch.bfloat16: bool(torch.cpu.get_capabilities().get("avx512_bf16"))}
    first, *others = {model.dtype for model in models}
    return first if native.get(first) and not others else torch.float32


def needs_rounding(model: Checkpoint, dtype: torch.dtype) -> bool:
    """Whether `dtype` would keep digits that the model's own dtype drops, as happens after training in fp32."""
    own = model.dtype.itemsize
    if dtype.itemsize <= own:
        return False
    return any(tensor.dtype.itemsize > own for name, tensor in model.stored_tensors().items() if MIX_NAME not in name)


def precision_of(model: Checkpoint, dtype: torch.dtype, four_bit: bool = False) -> str:
    """Say in words in which precision `load_for_scoring` runs the model."""
    if isinstance(model, Loaded):
        return f"{dtype_name(model.dtype)}{' with quantized weights' * getattr(model.model, 'is_quantized', False)}"
    weights = "4-bit" if four_bit else dtype_name(min(dtype, model.dtype, key=lambda kind: kind.itemsize))
    return weights if weights == dtype_name(dtype) else f"{weights} weights with {dtype_name(dtype)} arithmetic"


def load_for_scoring(
    checkpoint: Checkpoint, dtype: torch.dtype, four_bit: bool = False, scratch: Path | None = None, **placement: Any
) -> Any:
    """Load a model, offloading to memory or `scratch` what does not fit. `placement` goes to `from_pretrained`."""
    if torch.accelerator.is_available():
        placement = {"device_map": "auto", "offload_folder": scratch and scratch / "offload"} | placement
    with without_zero3(), no_progress_bars():
        model, report = checkpoint.from_pretrained(
            dtype=dtype,
            attn_implementation=default_attention(checkpoint.config),
            output_loading_info=True,
            **placement,
            **(four_bit_options(dtype) if four_bit else unpacking_options(checkpoint.config)),
        )
    if report["missing_keys"]:
        raise CheckpointError(f"{checkpoint.name} lacks {min(report['missing_keys'])}, which would be random.")
    keep_4bit_layout(model)
    if not four_bit and needs_rounding(checkpoint, dtype):
        for name, parameter in model.named_parameters():
            if MIX_NAME not in name and parameter.dtype == dtype:
                parameter.data = parameter.data.to(checkpoint.dtype).to(dtype)
    return model


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """The loss of each token in fp32. It is computed for a few tokens at a time, to save memory."""
    slices = zip(logits.split(256), targets.split(256), strict=True)
    return torch.cat([cross_entropy(part.float(), wanted, reduction="none") for part, wanted in slices])
