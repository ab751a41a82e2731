"""Differential attention written from the formulas, a head at a time, in float64.

Each map comes from the family's plain attention, run once with the source's weights and once with the twins in their
place. So it shares no code with diffattn's attention.
"""

import copy
import math
import sys
from functools import partial

import torch
from transformers import AttentionInterface, Cache


def _with_twins(attention, served):
    """The plain module's tensors that the twins replace. A twin stands in the place of each head that it serves."""
    twins = dict(attention.twin.named_parameters())
    if served > 1:
        size = attention.head_dim
        twins = {n: torch.cat([head for head in t.split(size) for _ in range(served)]) for n, t in twins.items()}
    fused = next((name for name in ("qkv_proj", "c_attn", "query_key_value") if hasattr(attention, name)), None)
    gated = not fused and "q_proj.weight" in twins and len(attention.q_proj.weight) > len(twins["q_proj.weight"])
    if not (fused or gated):
        return twins
    changed = {name: twin for name, twin in twins.items() if gated and name.startswith("k_proj")}
    for kind, whole in getattr(attention, fused or "q_proj").named_parameters():
        turn = torch.t if fused == "c_attn" else torch.clone
        rows = turn(whole).clone()
        new = [turn(twins[name]) for name in (f"q_proj.{kind}", f"k_proj.{kind}")[: 2 - gated] if name in twins]
        if fused in ("qkv_proj", "c_attn"):
            rows[: sum(map(len, new))] = torch.cat(new)
        else:
            heads = attention.config.num_attention_heads
            for part, twin in enumerate(new):
                rows.view(heads, 2 if gated else 3, -1)[:, part] = twin.reshape(heads, -1)
        changed[f"{fused or 'q_proj'}.{kind}"] = turn(rows)
    return changed


def _rms(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def _head(mix, variant, layer, eps, x, head, a1, a2, values):
    """One head's signed map and its output."""
    if variant == "v2":
        signed = 2 * (a1 - torch.sigmoid(x @ mix.lambda_weight[head])[..., None] * a2)
    elif variant == "paper":
        start, shift, d = 0.8 - 0.6 * math.exp(-0.3 * layer), mix.lambda_shift, values.shape[-1]
        lam = torch.exp(shift.q1 @ shift.k1) - torch.exp(shift.q2 @ shift.k2) + start
        signed = (a1 - lam * a2) / (1 - lam)
        normed = _rms((a1 - lam * a2) @ values, eps) * mix.norm_weight[head * d : (head + 1) * d] * (1 - start)
        return signed, torch.lerp(signed @ values, normed, mix.norm_blend)
    else:
        lam = mix.g[head] / (1 + mix.g[head])
        signed = mix.gain[head] * (a1 - lam * a2) / (1 - lam)
    return signed, signed @ values


def _forward(attention, variant, maps, *args, **kwargs):
    plain = object.__new__(attention.stock)
    vars(plain).update({name: value for name, value in vars(attention).items() if name != "forward"})
    plain.config = copy.copy(attention.config)
    plain.config._attn_implementation = "reference"
    kwargs = {name: None if isinstance(value, Cache) else value for name, value in kwargs.items()}
    x, seen = args[0] if args else kwargs["hidden_states"], []

    def run(backend, changed):
        AttentionInterface.register("reference", backend)
        return torch.func.functional_call(plain, changed, args, kwargs)

    def watch(module, q, k, v, *others, **options):
        output, weights = sys.modules[attention.stock.__module__].eager_attention_forward(
            module, q, k, v, *others, **options
        )
        seen.append((weights, v))
        return output, weights

    def watch_noise(module, q, *others, **options):
        """A noise head has the mean of its heads' norms and sinks."""
        return watch(module, torch.stack(means(q.unbind(1)), 1), *others, **options)

    def means(heads):
        return [sum(heads[h - h % served :][:served]) / served for h in range(len(heads))]

    served = getattr(attention, "num_key_value_groups", 1) if variant == "grouped" else 1
    sinks = {"sinks": torch.stack(means(attention.sinks))} if getattr(attention, "sinks", None) is not None else {}
    run(watch, {})
    run(watch_noise, _with_twins(attention, served) | sinks)
    (a1, v), (a2, _) = seen
    one = partial(
        _head, attention.diff_mix, variant, attention.layer_idx, getattr(plain.config, "rms_norm_eps", 1e-5), x
    )
    heads = [one(h, a1[:, h], a2[:, h], v[:, h // (a1.shape[1] // v.shape[1])]) for h in range(a1.shape[1])]
    if maps is not None:
        maps[attention.layer_idx] = [signed for signed, _ in heads]
    return run(lambda *_, **__: (torch.stack([output for _, output in heads], dim=2), None), {})


def naive(model, maps=None):
    """A float64 copy that computes its differential layers naively, for input without a cache."""
    reference = copy.deepcopy(model).double()
    reference.config._experts_implementation = reference.config._attn_implementation = "eager"
    for module in reference.modules():
        if hasattr(module, "twin"):
            module.forward = partial(_forward, module, model.config.diff_variant, maps)
    return reference
