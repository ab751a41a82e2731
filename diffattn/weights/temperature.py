"""The smallest control: a plain model with a learned softmax scale for each head.

Scaling a head's queries scales its attention logits, so the result can be merged into existing weights. Where the heads
of a layer share one query norm, that norm is the only place for it, and they share the scale too.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from diffattn.core.families import Layout
from diffattn.modeling_diff.diff_heads import features
from diffattn.weights.tensors import ComputedTensor, LazyTensor, Tensors

TEMPERATURE_NAME = "head_temperature"


def can_hold_temperatures(layout: Layout) -> bool:
    """A query norm without weights would undo any scale before it."""
    modules = (_scaled_module(layout, layer) for layer in layout.attending)
    return all(isinstance(getattr(module, "weight", None), nn.Parameter) for module in modules)


def _scaled_module(layout: Layout, layer: int) -> Any:
    return layout.model.get_submodule(layout.last_on_queries(layer))


def _is_norm(layout: Layout, layer: int) -> bool:
    return not layout.last_on_queries(layer).endswith("." + layout.heads(layer).queries)


def _owners(layout: Layout, layer: int) -> Tensor:
    """For each output of the last module on the queries, the number of its scale. Keys, values and gates get −1."""
    module = _scaled_module(layout, layer)
    heads = layout.heads(layer)
    if _is_norm(layout, layer):
        return (torch.arange(module.weight.numel()) // heads.size).view(module.weight.shape)
    owners = torch.full((features(module)[1],), -1)
    queries = heads.cut(owners)[0] if heads.family.fused else owners.view(heads.count, -1)
    queries.copy_(torch.arange(heads.count)[:, None])
    return owners


def _factors(log_scale: Tensor, owners: Tensor) -> Tensor:
    return nn.functional.pad(log_scale, (0, 1))[owners].exp()


class HeadTemperature(nn.Module):
    def __init__(self, owners: Tensor) -> None:
        super().__init__()
        self.register_buffer("owners", owners, persistent=False)
        self.log_scale = nn.Parameter(torch.zeros(int(owners.max()) + 1))

    def forward(self, queries: Tensor) -> Tensor:
        return (queries * _factors(self.log_scale, self.get_buffer("owners"))).to(queries.dtype)

    def hook(self, module: nn.Module, args: Any, queries: Tensor) -> Tensor:
        return self(queries)


def add_temperatures(model: Any, layout: Layout) -> None:
    for layer in layout.attending:
        temperature = HeadTemperature(_owners(layout, layer))
        model.get_submodule(layout.attention(layer)).add_module(TEMPERATURE_NAME, temperature)
        model.get_submodule(layout.last_on_queries(layer)).register_forward_hook(temperature.hook)


def merge_temperatures(base: Tensors, trained: Tensors, layout: Layout) -> Tensors:
    def scaled(tensor: LazyTensor, layer: int, is_weight: bool) -> Tensor:
        module = _scaled_module(layout, layer)
        values = tensor.load().float()
        log_scale = trained[f"{layout.attention(layer)}.{TEMPERATURE_NAME}.log_scale"].load().float()
        factors = _factors(log_scale, _owners(layout, layer))
        if is_weight and _is_norm(layout, layer) and _adds_one(module):
            return (1 + values) * factors - 1
        return values * (factors[:, None] if is_weight and isinstance(module, nn.Linear) else factors)

    return {
        name: ComputedTensor(torch.float32, tensor.shape, partial(scaled, tensor, layer, name.endswith(".weight")))
        for layer in layout.attending
        for name, tensor in base.items()
        if name.startswith(layout.last_on_queries(layer) + ".")
    }


def _adds_one(norm: Any) -> bool:
    """Whether the norm multiplies by 1 + weight, as Gemma's does."""
    zeros = {name: torch.zeros(parameter.shape) for name, parameter in norm.named_parameters()}
    sample = torch.arange(1.0, 1 + norm.weight.numel()).view(norm.weight.shape)
    return bool(torch.func.functional_call(norm, zeros, sample).any())
