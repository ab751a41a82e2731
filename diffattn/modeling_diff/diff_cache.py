"""Fits other tools' caches to two sets of keys, and adds one token to a dynamic cache without copying it.

Transformers' `DynamicLayer` joins its tensors anew at every token, which costs more than reading them. Here they are
the start of larger ones, which have room for the next tokens.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

_SPARE_TOKENS = 256


def widen_keys(cache: Any, layer_idx: int, width: int) -> None:
    """A cache that was sized from the config, or filled with a learned prefix, has one key for each token.

    Both groups get that key.
    """
    layers = getattr(cache, "layers", ())
    keys = getattr(layers[layer_idx], "keys", None) if layer_idx < len(layers) else None
    if keys is not None and keys.ndim == 4 and 2 * keys.shape[-1] == width:
        layers[layer_idx].keys = torch.cat((keys, keys), dim=-1)


def appended(cache: Any, layer_idx: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | None:
    """The layer's keys and values with one more token, or `None` if the cache must see to that itself."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or k.shape[2] != 1 or type(k) is not Tensor:
        return None
    if type(cache).__name__ != "DynamicCache" or cache.offloading or layer_idx >= len(cache.layers):
        return None
    layer: Any = cache.layers[layer_idx]
    if type(layer) is not DynamicLayer or layer.keys is None or layer.keys.ndim != 4 or layer.keys.dtype != k.dtype:
        return None
    layer.keys = _grown(layer.keys, k)
    layer.values = _grown(layer.values, v)
    return layer.keys, layer.values


def _grown(held: Tensor, token: Tensor) -> Tensor:
    """The right to fill the room goes with the tensor that was handed out last, and is used only once.

    So a copy of the cache never writes over its original, and the room is freed with the tensors that lie in it.
    """
    batch, heads, length, size = held.shape
    room = vars(held).pop("diffattn_room", None)
    if room is None or room.shape[2] == length or room.is_inference() != token.is_inference():
        room = held.new_empty(batch, heads, length + _SPARE_TOKENS, size)
        room[:, :, :length] = held
    room[:, :, length : length + 1] = token
    grown = room[:, :, : length + 1]
    vars(grown)["diffattn_room"] = room
    return grown
