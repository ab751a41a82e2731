"""The smallest control: a plain model with one learned softmax scale per head.

Scaling a head's queries scales its attention logits, so the result folds into existing weights.
"""

from typing import Any

import torch
from torch import Tensor, nn

from diffattn.checkpoint.tensors import ComputedTensor, LazyTensor, Tensors
from diffattn.errors import SettingsError
from diffattn.families import FAMILIES
from diffattn.modeling_diff.diff_mix import head_size

TEMPERATURE_NAME = "head_temperature"


def scaled_module(family: str) -> str:
    """The module whose output holds the queries, after any norm."""
    attention = FAMILIES[family].attention
    if attention.qk_norm == "head":
        raise SettingsError(
            f"The temperature recipe does not work for {family}: its heads share one query norm, which leaves no "
            "weight "
            "in which a scale per head could be saved. Use --match for a LoRA control."
        )
    return "q_norm" if attention.qk_norm else "qkv_proj" if attention.fused_qkv else "q_proj"


def _factors(log_scale: Tensor, head_dim: int, width: int) -> Tensor:
    """One per output channel. In a fused projection, the keys and values that follow get 1."""
    by_channel = log_scale.repeat_interleave(head_dim)
    return nn.functional.pad(by_channel, (0, width - len(by_channel))).exp()


class HeadTemperature(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.head_dim = head_size(config)
        self.log_scale = nn.Parameter(torch.zeros(config.num_attention_heads))

    def forward(self, queries: Tensor) -> Tensor:
        return (queries * _factors(self.log_scale, self.head_dim, queries.shape[-1])).to(queries.dtype)

    def hook(self, module: nn.Module, args: Any, queries: Tensor) -> Tensor:
        return self(queries)


def add_temperatures(model: Any) -> None:
    for layer in model.model.layers:
        temperature = HeadTemperature(model.config)
        layer.self_attn.add_module(TEMPERATURE_NAME, temperature)
        layer.self_attn.get_submodule(scaled_module(model.config.model_type)).register_forward_hook(temperature.hook)


def fold_temperatures(base: Tensors, trained: Tensors, config: Any) -> Tensors:
    def scaled(tensor: LazyTensor, log_scale: LazyTensor) -> LazyTensor:
        def compute() -> Tensor:
            rows = tensor.load().float().view(tensor.shape[0], -1)
            return rows * _factors(log_scale.load().float(), head_size(config), len(rows))[:, None]

        return ComputedTensor(torch.float32, tensor.shape, compute)

    folded: Tensors = {}
    for key, log_scale in trained.items():
        module = key.replace(f"{TEMPERATURE_NAME}.log_scale", scaled_module(config.model_type))
        folded |= {
            name: scaled(base[name], log_scale) for name in (f"{module}.weight", f"{module}.bias") if name in base
        }
    return folded
