"""Some models are released only in FP8, or with 4-bit experts. Their matrices are expanded one by one as they are read.

Two layouts are known: Transformers' `fp8`, and compressed-tensors without zero points, reordering or rotations.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffattn.errors import CheckpointError
from diffattn.weights.tensors import ComputedTensor, LazyTensor, Tensors

_SCALES = ("_scale_inv", "_scale")  # after a matrix's name
_UNUSED = (".activation_scale", "_activation_scale", ".input_scale", ".k_scale", ".v_scale", ".weight_shape")
_PACKED = "_packed"
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def quantization_of(raw: dict[str, Any]) -> Any:
    """A wrapper may keep it in its language model's config."""
    text = raw.get("text_config")
    return raw.get("quantization_config") or (text.get("quantization_config") if isinstance(text, dict) else None)


def can_dequantize(raw: dict[str, Any]) -> bool:
    match quantization_of(raw):
        case {"quant_method": "fp8"}:
            return True
        case {"quant_method": "compressed-tensors", "format": kind, "config_groups": dict(groups)} as found:
            wanted = {"pack-quantized": ("int", 4), "float-quantized": ("float", 8)}.get(kind)
            is_plain = not (found.get("transform_config") or found.get("sparsity_config"))
            return is_plain and all(
                (weights.get("type"), weights.get("num_bits")) == wanted
                and weights.get("symmetric", True)
                and weights.get("actorder") not in ("group", "dynamic", True)
                for weights in (group.get("weights") or {} for group in groups.values())
            )
    return False


def without_quantization(raw: dict[str, Any]) -> dict[str, Any]:
    plain = {key: value for key, value in raw.items() if key != "quantization_config"}
    return plain | ({"text_config": without_quantization(raw["text_config"])} if raw.get("text_config") else {})


def dequantized(stored: Tensors, raw: dict[str, Any], dtype: torch.dtype) -> Tensors:
    settings = quantization_of(raw)
    blocks = [group["weights"].get("block_structure") for group in settings.get("config_groups", {}).values()]
    block = settings.get("weight_block_size") or next(filter(None, blocks), None)
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(_UNUSED)}
    for name, codes in stored.items():
        is_packed = name.endswith(_PACKED) and codes.dtype == torch.int32
        plain = name.removesuffix(_PACKED)
        scale = next((plain + end for end in _SCALES if plain + end in stored), None)
        if scale and (is_packed or codes.dtype in _FP8):
            shape = (*codes.shape[:-1], 8 * codes.shape[-1]) if is_packed else codes.shape
            sizes = _block_sizes(name, shape, stored[scale].shape, block)
            del tensors[name], tensors[scale]
            tensors[plain] = ComputedTensor(dtype, shape, partial(_expand, codes, stored[scale], sizes))
    return tensors


def _block_sizes(name: str, shape: tuple[int, ...], grid: tuple[int, ...], block: Any) -> list[int]:
    """How many numbers share a scale along each dimension. The last block may be cut short."""
    counts = [*grid, *[1] * (len(shape) - len(grid))]
    sizes = [size // max(count, 1) for size, count in zip(shape, counts, strict=False)]
    if block and len(grid) > 1:
        sizes[-2:] = block
    if [math.ceil(size / max(each, 1)) for size, each in zip(shape, sizes, strict=False)] != counts:
        raise CheckpointError(f"The scales of {name} are {list(grid)}, which does not fit its shape {list(shape)}.")
    return sizes


def _expand(codes: LazyTensor, scales: LazyTensor, sizes: list[int]) -> Tensor:
    values, factors = codes.load(), scales.load()
    if values.dtype == torch.int32:  # eight numbers in each, the lowest first and each raised by 8
        values = torch.stack([(values >> shift & 15) - 8 for shift in range(0, 32, 4)], dim=-1).flatten(-2)
    if factors.dtype == torch.uint8:  # exponents
        factors = factors.view(torch.float8_e8m0fnu)
    factors = factors.float().reshape(*factors.shape, *[1] * (values.ndim - factors.ndim))
    for dim, size in enumerate(sizes):
        factors = factors.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
    return values.float().mul_(factors)
