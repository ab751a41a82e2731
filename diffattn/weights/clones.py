"""Projections whose twin began as their copy, and is still close to them.

To first order, such a pair acts as one plain projection, W1 + g·(W1 − W2). That magnifies whatever moves the two apart:
an optimizer's steps, and rounding.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from diffattn.core.families import Layout
from diffattn.modeling_diff.diff_heads import features
from diffattn.modeling_diff.diff_mix import TWIN_NAME, GainMix, Mix
from diffattn.weights.projections import first_group, load_mix
from diffattn.weights.tensors import ComputedTensor, LazyTensor, Tensors

_SAMPLE_ROWS = 64
_MOST_DISTANCE = 0.7  # as a share of the first's norm; matrices that were drawn independently are 1.4 apart
_MOST_LAMBDA = 0.9  # that of `paper` can pass 1, where g has a pole
_MOST_SHIFTED_G = 5  # beyond it, the shift would be too large to count only to first order


@dataclass(frozen=True)
class Clone:
    first: str  # the names of the two modules
    twin: str
    outputs: Tensor  # those of the first that the twin copies, which are not all if it is fused
    g: Tensor  # for each of them
    is_transposed: bool  # as GPT-2 stores its weights


def clones(tensors: Tensors, layout: Layout) -> Iterator[Clone]:
    """There are none in a model that was pretrained with both groups, nor in `grouped`, whose twins are means."""
    for layer in layout.differential:
        variant = layout.model.config.variant
        if variant.by_group or not _began_as_copy(tensors, layout, layer):
            continue
        attention = layout.attention(layer)
        heads = layout.heads(layer)
        g = _g_of(load_mix(tensors, layout, layer), heads.hidden_size).expand(heads.count)
        for part, (twin, (owner, count)) in enumerate(variant.twins(heads).items()):
            module = getattr(layout.module(layer), owner)
            outputs = torch.arange(features(module)[1])
            if heads.family.fused and owner == heads.queries:
                outputs = heads.cut(outputs)[part].flatten()
            # The heads that share a key have different g, and it gets their mean.
            by_output = g.reshape(count // heads.size, -1).mean(1).repeat_interleave(heads.size)
            names = (f"{attention}.{owner}", f"{attention}.{TWIN_NAME}.{twin}")
            yield Clone(*names, outputs, by_output, is_transposed=hasattr(module, "nf"))


def _g_of(mix: Mix, width: int) -> Tensor:
    if isinstance(mix, GainMix):
        return mix.g
    lam = mix.lam(torch.zeros(width)).clamp(max=_MOST_LAMBDA)
    return lam / (1 - lam)


def _began_as_copy(tensors: Tensors, layout: Layout, layer: int) -> bool:
    name = next(iter(layout.module(layer).twin.state_dict()))
    pair = (first_group(tensors, layout, layer)[name], tensors[f"{layout.attention(layer)}.{TWIN_NAME}.{name}"])
    first, twin = (matrix.rows(0, min(matrix.shape[0], _SAMPLE_ROWS)).load().float() for matrix in pair)
    return bool((twin - first).norm() < _MOST_DISTANCE * first.norm())


def ready_for_rounding(changed: Tensors, found: Iterable[Clone], dtype: torch.dtype) -> Tensors:
    """`changed`, with each pair shifted so that rounding it to `dtype` costs no more than rounding one matrix.

    Rounded separately, their errors would count 1 + g and g times. So their difference is rounded first, and both are
    shifted to keep W1 + g·(W1 − W2) as it was. They then round in the same direction.
    """
    pairs: dict[str, list[tuple[Clone, str]]] = {}
    for clone in found:
        for kind in ("weight", "bias"):
            if f"{clone.first}.{kind}" in changed and f"{clone.twin}.{kind}" in changed:
                pairs.setdefault(f"{clone.first}.{kind}", []).append((clone, f"{clone.twin}.{kind}"))

    def shifted(first: LazyTensor, twins: list[tuple[Clone, str]], wanted: str) -> Tensor:
        whole = first.load().to(torch.float32, copy=True)
        for clone, name in twins:
            turn = torch.t if clone.is_transposed else torch.detach
            w1 = turn(whole)[clone.outputs]
            w2 = turn(changed[name].load().float())
            g = clone.g if w1.ndim == 1 else clone.g[:, None]
            difference = torch.where(g.abs() <= _MOST_SHIFTED_G, w1.to(dtype).float() - w2.to(dtype).float(), w1 - w2)
            w1 += g * (w1 - w2 - difference)
            if name == wanted:
                return turn(w1 - difference)
            turn(whole)[clone.outputs] = w1
        return whole

    return changed | {
        name: ComputedTensor(torch.float32, changed[name].shape, partial(shifted, changed[first], twins, name))
        for first, twins in pairs.items()
        for name in (first, *(twin for _, twin in twins))
    }
