"""Finds a layer's attention projections among a checkpoint's tensors."""

from typing import Any

from diffattn.checkpoint.tensors import Tensors
from diffattn.modeling_diff.diff_mix import MIX_NAME, Mix, head_size


def attention_prefix(layer: int) -> str:
    return f"model.layers.{layer}.self_attn."


def _under(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def first_group(tensors: Tensors, config: Any, layer: int) -> Tensors:
    """`q_proj.weight`, `k_proj.bias` and so on, cut out of a fused `qkv_proj` if need be."""
    found = _under(tensors, attention_prefix(layer))
    if (fused := found.get("qkv_proj.weight")) is None:
        return {name: tensor for name, tensor in found.items() if name.startswith(("q_proj.", "k_proj.", "v_proj."))}
    q, kv = config.num_attention_heads * head_size(config), config.num_key_value_heads * head_size(config)
    return {
        "q_proj.weight": fused.rows(0, q),
        "k_proj.weight": fused.rows(q, q + kv),
        "v_proj.weight": fused.rows(q + kv, q + 2 * kv),
    }


def second_group(tensors: Tensors, layer: int) -> Tensors:
    """Named as in `first_group`. Empty for a plain layer."""
    return _under(tensors, attention_prefix(layer) + "twin.")


def load_mix(tensors: Tensors, config: Any, layer: int) -> Mix:
    mix = config.variant.mix(config, layer)
    stored = _under(tensors, f"{attention_prefix(layer)}{MIX_NAME}.")
    mix.load_state_dict({name: stored[name].load() for name in mix.state_dict()})
    return mix.requires_grad_(False)
