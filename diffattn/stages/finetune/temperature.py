"""The smallest control: a plain model with one learned softmax scale per head.

Scaling a head's queries scales its attention logits, so the result can be merged into existing weights.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from diffattn.checkpoint.tensors import ComputedTensor, LazyTensor, Tensors
from diffattn.families import Layout

TEMPERATURE_NAME = "head_temperature"


def _factors(log_scale: Tensor, head_dim: int, width: int) -> Tensor:
    """The scale of each output channel. In a fused projection, the keys and values get 1."""
    by_channel = log_scale.repeat_interleave(head_dim)
    return nn.functional.pad(by_channel, (0, width - len(by_channel))).exp()


class HeadTemperature(nn.Module):
    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        self.log_scale = nn.Parameter(torch.zeros(heads))

    def forward(self, queries: Tensor) -> Tensor:
        return (queries * _factors(self.log_scale, self.head_dim, queries.shape[-1])).to(queries.dtype)

    def hook(self, module: nn.Module, args: Any, queries: Tensor) -> Tensor:
        return self(queries)


def add_temperatures(model: Any) -> None:
    layout = Layout(model.config)
    for layer in range(model.config.num_hidden_layers):
        attention = model.get_submodule(layout.attention(layer))
        temperature = HeadTemperature(model.config.num_attention_heads, layout.head_size(layer))
        attention.add_module(TEMPERATURE_NAME, temperature)
        attention.get_submodule(layout.queries).register_forward_hook(temperature.hook)


def merge_temperatures(base: Tensors, trained: Tensors, layout: Layout) -> Tensors:
    def scaled(tensor: LazyTensor, layer: int) -> Tensor:
        log_scale = trained[f"{layout.attention(layer)}.{TEMPERATURE_NAME}.log_scale"].load().float()
        rows = tensor.load().float().view(tensor.shape[0], -1)
        return rows * _factors(log_scale, layout.head_size(layer), len(rows))[:, None]

    return {
        name: ComputedTensor(torch.float32, tensor.shape, partial(scaled, tensor, layer))
        for layer in range(layout.config.num_hidden_layers)
        for name, tensor in base.items()
        if name.startswith(f"{layout.attention(layer)}.{layout.queries}.")
    }
