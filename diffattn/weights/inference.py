"""Loads a model to be scored, with the weights that `from_pretrained` gives a user."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from diffattn.core.compat import dtypes_on_loading, supports_sdpa, unsharded
from diffattn.devices.hardware import DTYPES, Hardware
from diffattn.devices.packed_attention import PACKED
from diffattn.errors import SettingsError
from diffattn.modeling_diff.diff_mix import MIX_NAME
from diffattn.weights.loaded import Loaded
from diffattn.weights.loading import default_attention, watched
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe
from diffattn.weights.skeleton import build_skeleton
from diffattn.weights.tensors import dtype_name

logger = logging.getLogger(__name__)


def scoring_dtype(models: Sequence[Checkpoint]) -> torch.dtype:
    """The models' own dtype, if they share one and the device computes in it at full speed. Otherwise fp32.

    On a GPU without bf16, fp16 takes its place if the family allows, since fp32 would double the memory.
    """
    for model in models:
        if isinstance(model, Loaded):
            return model.dtype  # it is used as it is, and the others must compute like it
    own = models[0].dtype
    if own.itemsize > 2 or any(model.dtype != own for model in models):
        return torch.float32
    hardware = Hardware.detect()
    if hardware.on_cpu:
        return own if own == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16") else torch.float32
    if own == torch.float16:
        return own
    return max((DTYPES[hardware.precision(model.config)] for model in models), key=lambda kind: kind.itemsize)


def needs_rounding(model: Checkpoint, dtype: torch.dtype) -> bool:
    """Whether `dtype` would keep digits that the model's own dtype drops, as happens after training in fp32."""
    own = model.dtype.itemsize
    if dtype.itemsize <= own:
        return False
    return any(tensor.dtype.itemsize > own for name, tensor in model.stored_tensors().items() if MIX_NAME not in name)


def precision_of(model: Checkpoint, dtype: torch.dtype, four_bit: bool = False) -> str:
    """Say in words in which precision `load_for_scoring` runs the model."""
    if isinstance(model, Loaded):
        own = dtype_name(model.dtype)
        return f"{own} with quantized weights" if getattr(model.model, "is_quantized", False) else own
    weights = "4-bit" if four_bit else dtype_name(min(dtype, model.dtype, key=lambda kind: kind.itemsize))
    return weights if weights == dtype_name(dtype) else f"{weights} weights with {dtype_name(dtype)} arithmetic"


def scoring_backend(model: Checkpoint) -> str | None:
    """`sdpa` would copy the cache for grouped heads, and without its flash kernel would need quadratic memory."""
    return default_attention(model.config) or (sdpa_for(model) if model.has_known_layout else None)


def sdpa_for(model: Checkpoint) -> str:
    """The leanest backend of PyTorch's own that the model can take."""
    if not supports_sdpa(model.layout.model):
        return "eager"
    return "sdpa" if model.layout.family.reads_mask else PACKED


def fits_one_device(model: Checkpoint, dtype: torch.dtype, four_bit: bool = False) -> bool:
    if isinstance(model, Loaded):
        return True
    return weight_bytes(model, dtype, four_bit) < 0.75 * Hardware.detect().memory


def weight_bytes(model: Checkpoint, dtype: torch.dtype, four_bit: bool = False) -> float:
    weights = sum(tensor.nbytes // tensor.dtype.itemsize for tensor in model.stored_tensors().values())
    return weights * (0.6 if four_bit else dtype.itemsize)


def scores_in_4_bits(model: Checkpoint, recipe: Recipe) -> bool:
    """What was trained in 4 bits because it did not fit would be offloaded in 16."""
    return recipe.load_in_4bit and not fits_one_device(model, scoring_dtype([model]))


def on_own_device(sharing_memory: int) -> dict[str, Any]:
    """Placement for one of `sharing_memory` ranks that score at once. One that scores alone may use all the GPUs."""
    if sharing_memory == 1 or not torch.cuda.is_available():
        return {}
    spare = psutil.virtual_memory().available // sharing_memory
    free = {torch.cuda.current_device(): torch.cuda.mem_get_info()[0], "cpu": spare}
    return {"max_memory": {device: int(0.8 * size) for device, size in free.items()}}


def load_for_scoring(
    checkpoint: Checkpoint, dtype: torch.dtype, four_bit: bool = False, scratch: Path | None = None, **placement: Any
) -> Any:
    """Load a model, offloading to memory or `scratch` what does not fit. `placement` goes to `from_pretrained`."""
    on_cpu = Hardware.detect().on_cpu
    if torch.accelerator.is_available() and not on_cpu:
        offload = scratch / f"offload-{os.environ.get('RANK', 0)}" if scratch else None
        placement = {"device_map": "auto", "offload_folder": offload} | placement
    backend = scoring_backend(checkpoint)
    try:
        with unsharded():
            model = checkpoint.from_pretrained(dtype=dtype, attn_implementation=backend, four_bit=four_bit, **placement)
    except ValueError as error:
        if not (four_bit and "dispatched on the CPU or the disk" in str(error)):
            raise
        raise SettingsError(
            f"{checkpoint.name} does not fit the GPUs even in 4 bits, and such weights cannot be offloaded. "
            "Leave out --load-in-4bit, which is slow but works, or use more GPUs."
        ) from error
    places = list(getattr(model, "hf_device_map", {}).values())
    offloaded = [place for place in places if place == "disk" or (place == "cpu" and not on_cpu)]
    if offloaded:
        logger.warning(
            f"{checkpoint.name} does not fit in memory in {dtype_name(dtype)}. "
            f"{len(offloaded)} of its {len(places)} parts are offloaded, which makes scoring much slower."
        )
    if not four_bit and needs_rounding(checkpoint, dtype):
        _round_to_own_dtype(model, checkpoint, dtype)
    return watched(model)


def _round_to_own_dtype(model: Any, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.dtype == dtype}
    own_dtypes = dtypes_on_loading(build_skeleton(checkpoint.config, checkpoint.dtype), list(parameters))
    for parameter, own in zip(parameters.values(), own_dtypes, strict=True):
        parameter.data = parameter.data.to(own).to(dtype)
