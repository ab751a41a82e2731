"""Adds one token to a dynamic cache without copying the cache.

Transformers' `DynamicLayer` joins its tensors anew at every token, which costs more than reading them. Here they are
the start of larger ones, which have room for the next tokens.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

_SPARE_TOKENS = 256


@dataclass
class _Room:
    whole: tuple[Tensor, Tensor]
    given: tuple[Tensor, Tensor]  # their filled parts, as the layer last got them


def appended(cache: Any, layer_idx: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
    """The layer's keys and values with one more token, or `None` if the cache must see to that itself."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or k.shape[2] != 1 or type(k) is not Tensor:
        return None
    if type(cache).__name__ != "DynamicCache" or cache.offloading or layer_idx >= len(cache.layers):
        return None
    layer: Any = cache.layers[layer_idx]
    if type(layer) is not DynamicLayer or layer.keys is None or layer.keys.ndim != 4 or layer.keys.dtype != k.dtype:
        return None
    held = (layer.keys, layer.values)
    room: Any = getattr(layer, "diffattn_room", None)
    length = held[0].shape[2]
    # After cropping, reordering or a shallow copy, someone else may still read what lies beyond the filled part.
    is_ours = room is not None and room.given[0] is held[0] and room.given[1] is held[1]
    if not is_ours or length == room.whole[0].shape[2] or room.whole[0].is_inference() != k.is_inference():
        keys, values = (x.new_empty(*x.shape[:2], length + _SPARE_TOKENS, x.shape[3]) for x in held)
        keys[:, :, :length], values[:, :, :length] = held
        room = layer.diffattn_room = _Room((keys, values), held)
    keys, values = room.whole
    keys[:, :, length : length + 1], values[:, :, length : length + 1] = k, v
    layer.keys, layer.values = room.given = keys[:, :, : length + 1], values[:, :, : length + 1]
    return room.given
