"""gpt-oss stores its experts in MXFP4. They are copied as they are, and unpacked only to be run."""

from functools import partial
from typing import Any

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from diffattn.weights.tensors import ComputedTensor, LazyTensor, Tensors

_BLOCKS = "_blocks"
_SCALES = "_scales"


def has_mxfp4(raw_config: dict[str, Any]) -> bool:
    found = raw_config.get("quantization_config")
    return isinstance(found, dict) and found.get("quant_method") == "mxfp4"


def unpacked(tensors: Tensors) -> Tensors:
    """The tensors with a bf16 matrix in place of each pair of blocks and scales."""
    tensors = dict(tensors)
    for name in [name.removesuffix(_BLOCKS) for name in tensors if name.endswith(_BLOCKS)]:
        if name + _SCALES in tensors and len(tensors[name + _BLOCKS].shape) == 4:
            blocks = tensors.pop(name + _BLOCKS)
            scales = tensors.pop(name + _SCALES)
            experts, outputs, groups, width = blocks.shape  # a byte holds two numbers
            shape = (experts, 2 * groups * width, outputs)
            tensors[name] = ComputedTensor(torch.bfloat16, shape, partial(_unpack, blocks, scales))
    return tensors


def _unpack(blocks: LazyTensor, scales: LazyTensor) -> torch.Tensor:
    return convert_moe_packed_tensors(blocks.load(), scales.load())
