"""Differential attention written from the formulas, a head at a time, in float64.

It takes weights and RoPE angles from the model, and shares no code with it.
"""

import copy
import math
from functools import partial

import torch


def _linear(module, x, rows=slice(None)):
    return x @ module.weight[rows].T + (0 if module.bias is None else module.bias[rows])


def _rms(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def _window(config, family, layer):
    if family in ("llama", "olmo2", "granite"):
        return None
    by_layer = family in ("qwen2", "qwen3", "gemma2", "gemma3_text", "smollm3")
    return None if by_layer and config.layer_types[layer] != "sliding_attention" else config.sliding_window


def _forward(attention, layer, hidden_states, position_embeddings, maps=None, **unused):
    config, x = attention.config, hidden_states
    family, variant = config.model_type.removeprefix("diffattn_"), config.diff_variant
    heads, groups, d, eps = config.num_attention_heads, config.num_key_value_heads, config.head_dim, config.rms_norm_eps
    cos, sin = position_embeddings

    if family == "phi3":
        q1, k1, v = _linear(attention.qkv_proj, x).split([heads * d, groups * d, groups * d], -1)
    else:
        q1, k1, v = (_linear(module, x) for module in (attention.q_proj, attention.k_proj, attention.v_proj))
    q2 = _linear(attention.twin.q_proj, x)
    k2 = _linear(attention.twin.k_proj, x) if variant in ("split", "paper") else k1

    def head_of(all_heads, index, norm):
        if family == "olmo2":
            all_heads = _rms(all_heads, eps) * getattr(attention, norm).weight
        head = all_heads[..., index * d : (index + 1) * d]
        if family in ("qwen3", "qwen3_moe", "gemma3_text"):
            head = _rms(head, eps) * (getattr(attention, norm).weight + (family == "gemma3_text"))
        if family == "smollm3" and not config.no_rope_layers[layer]:
            return head
        half = cos.shape[-1] // 2
        a, b, c, s = head[..., :half], head[..., half : 2 * half], cos[..., :half], sin[..., :half]
        return torch.cat([a * c - b * s, b * c + a * s, head[..., 2 * half :]], -1)

    behind = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    visible = (behind >= 0) & (behind < (_window(config, family, layer) or math.inf))
    scale = config.attention_multiplier if family == "granite" else getattr(config, "query_pre_attn_scalar", d) ** -0.5

    def softmax_map(q, k, head, group):
        scores = head_of(q, head, "q_norm") @ head_of(k, group, "k_norm").mT * scale
        if family == "gemma2":
            scores = config.attn_logit_softcapping * torch.tanh(scores / config.attn_logit_softcapping)
        return scores.masked_fill(~visible, -math.inf).softmax(-1)

    mix, outputs = attention.diff_mix, []
    for head in range(heads):
        group = head // (heads // groups)
        a1, a2 = softmax_map(q1, k1, head, group), softmax_map(q2, k2, head, group)
        values = v[..., group * d : (group + 1) * d]
        if variant == "v2":
            signed = 2 * (a1 - torch.sigmoid(x @ mix.lambda_weight[head])[..., None] * a2)
        elif variant == "paper":
            start, shift = 0.8 - 0.6 * math.exp(-0.3 * layer), mix.lambda_shift
            lam = torch.exp(shift.q1 @ shift.k1) - torch.exp(shift.q2 @ shift.k2) + start
            signed = (a1 - lam * a2) / (1 - lam)
        else:
            lam = mix.g[head] / (1 + mix.g[head])
            signed = mix.gain[head] * (a1 - lam * a2) / (1 - lam)
        output = signed @ values
        if variant == "paper":
            normed = _rms((a1 - lam * a2) @ values, eps) * mix.norm_weight[head * d : (head + 1) * d] * (1 - start)
            output = torch.lerp(output, normed, mix.norm_blend)
        outputs.append(output)
        if maps is not None:
            maps.setdefault(layer, []).append(signed)
    return _linear(attention.o_proj, torch.cat(outputs, -1)), None


def naive(model, maps=None):
    """A float64 copy that computes its differential layers naively, for unpadded input without a cache."""
    reference = copy.deepcopy(model).double()
    reference.config._experts_implementation = "eager"
    for index, layer in enumerate(reference.model.layers):
        if hasattr(layer.self_attn, "twin"):
            layer.self_attn.forward = partial(_forward, layer.self_attn, index, maps=maps)
    return reference
