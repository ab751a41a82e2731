"""Slows the queries and keys of a converted model down, so that they move as fast as a plain model's.

A projection and its copy get opposite gradients, and Adam moves each by a full step whatever their size. So the head,
which acts as W1 + g·(W1 − W2), would move by 1 + 2g steps. Under LoRA that holds for B alone, since the two A get no
opposite gradients.

An optimizer's groups cannot give a rate to just some rows of a fused projection. So each step is shortened after it.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from diffattn.core.sharding import own_part
from diffattn.modeling_diff.diff_heads import features
from diffattn.weights.adapters import ADAPTER_PREFIX
from diffattn.weights.clones import clones
from diffattn.weights.model import Checkpoint

_LORA_B = "lora_B.default.weight"


def step_factors(model: Any, start: Checkpoint) -> dict[str, Tensor]:
    """By the name of a trained parameter, the share of Adam's step that it takes. That broadcasts to its shape."""
    prefix = ADAPTER_PREFIX if hasattr(model, "peft_config") else ""
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    factors: dict[str, Tensor] = {}

    def trained_kinds(module: str) -> list[str]:
        return [kind for kind in ("weight", "bias", _LORA_B) if f"{prefix}{module}.{kind}" in trained]

    for clone in clones(start.tensors, start.layout):
        speed = clone.g.abs()
        if trained_kinds(clone.first):
            speed += (1 + clone.g).abs()
        for module, outputs in ((clone.first, clone.outputs), (clone.twin, slice(None))):
            _, count = features(start.layout.model.get_submodule(module))
            for kind in trained_kinds(module):
                is_by_row = kind == _LORA_B or (kind == "weight" and not clone.is_transposed)
                ones = torch.ones((count, 1) if is_by_row else (count,))
                factors.setdefault(f"{prefix}{module}.{kind}", ones).view(-1)[outputs] = 1 / speed.clamp(min=1)
    return {name: factor for name, factor in factors.items() if (factor < 1).any()}


class EqualSteps(TrainerCallback):
    """Its hooks run within the optimizer's own step, so before an engine copies the result into 16 bits."""

    def __init__(self, model: Any, start: Checkpoint) -> None:
        self._model = model
        self._factors = step_factors(model, start)
        self._before: dict[str, Tensor] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        optimizer = parts["optimizer"]
        while hasattr(optimizer, "optimizer"):  # an engine wraps it, and may have replaced the one that we made
            optimizer = optimizer.optimizer
        optimizer.register_step_pre_hook(self._remember)
        optimizer.register_step_post_hook(self._shorten)

    def _remember(self, *_: Any) -> None:
        self._before = {name: own_part(self._model.get_parameter(name)).values.clone() for name in self._factors}

    def _shorten(self, *_: Any) -> None:
        for name in self._factors:
            values, offset, shape = own_part(self._model.get_parameter(name))
            self._factors[name] = self._factors[name].to(values)
            shares = self._factors[name].expand(shape).flatten()[offset : offset + len(values)]
            torch.lerp(self._before.pop(name), values, shares, out=values)
