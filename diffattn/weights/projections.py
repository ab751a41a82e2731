"""Finds a layer's attention projections among a checkpoint's tensors."""

import torch

from diffattn.core.families import Layout
from diffattn.modeling_diff.diff_mix import MIX_NAME, TWIN_NAME, Mix
from diffattn.weights.model import Checkpoint
from diffattn.weights.tensors import ComputedTensor, LazyTensor, Tensors


def _within(tensors: Tensors, layout: Layout, layer: int, module: str) -> Tensors:
    prefix = f"{layout.attention(layer)}.{module}."
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def first_group(tensors: Tensors, layout: Layout, layer: int) -> Tensors:
    """A layer's own projections by name, such as `q_proj.weight`. A fused projection is cut into its parts."""
    heads = layout.heads(layer)
    names = (heads.queries, *layout.projections[1:])
    found = {f"{p}.{name}": tensor for p in names for name, tensor in _within(tensors, layout, layer, p).items()}
    if heads.family.fused is None:
        return found
    by_column = hasattr(getattr(layout.module(layer), heads.queries), "nf")  # GPT-2 stores its weights transposed
    for name in _within(tensors, layout, layer, heads.queries):
        fused = found.pop(f"{heads.queries}.{name}")
        dim = len(fused.shape) - 1 if by_column else 0
        parts = heads.cut(torch.arange(fused.shape[dim]))
        if heads.family.fused == "gated":
            parts = parts[:1]  # the gate has no twin
        for projection, part in zip(layout.projections, parts, strict=False):
            found[f"{projection}.{name}"] = _select(fused, dim, part.flatten())
    return found


def _select(tensor: LazyTensor, dim: int, indices: torch.Tensor) -> LazyTensor:
    if dim == 0 and indices[-1] - indices[0] + 1 == len(indices):
        return tensor.rows(int(indices[0]), int(indices[-1]) + 1)
    shape = (*tensor.shape[:dim], len(indices), *tensor.shape[dim + 1 :])
    return ComputedTensor(tensor.dtype, shape, lambda: tensor.load().index_select(dim, indices))


def second_group(model: Checkpoint, layer: int) -> Tensors:
    """A layer's twins, under the same names as in `first_group`. A plain layer has none."""
    return _within(model.tensors, model.layout, layer, TWIN_NAME)


def new_tensors(tensors: Tensors, layout: Layout, *layers: int) -> Tensors:
    """What conversion adds to those layers of a plain model. `layout` is that of the converted model."""
    added: Tensors = {}
    for layer in layers:
        attention = layout.attention(layer)
        first = first_group(tensors, layout, layer)
        for name in layout.module(layer).twin.state_dict():
            added[f"{attention}.{TWIN_NAME}.{name}"] = twin_start(first[name], layout, layer)
        mix = _new_mix(layout, layer)
        mix.reset(retrofit=True)
        added |= {f"{attention}.{MIX_NAME}.{name}": ComputedTensor.holding(t) for name, t in mix.state_dict().items()}
    return added


def twin_start(first: LazyTensor, layout: Layout, layer: int) -> LazyTensor:
    """A twin starts as the mean of the heads that it serves, which in most variants is one."""
    served = layout.module(layer).heads_per_twin
    if served == 1:
        return first
    size = layout.heads(layer).size
    shape = (first.shape[0] // served, *first.shape[1:])
    return ComputedTensor(first.dtype, shape, lambda: first.load().float().unflatten(0, (-1, served, size)).mean(1))


def _new_mix(layout: Layout, layer: int) -> Mix:
    config = layout.model.config
    return config.variant.mix(layout.heads(layer), layer, config.lambda_init_of(layer))


def load_mix(tensors: Tensors, layout: Layout, layer: int) -> Mix:
    mix = _new_mix(layout, layer)
    stored = _within(tensors, layout, layer, MIX_NAME)
    mix.load_state_dict({name: stored[name].load() for name in mix.state_dict()})
    return mix.requires_grad_(False)
