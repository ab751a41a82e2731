"""Slows the queries and keys of a converted model down, so that they move as fast as a plain model's.

A projection and its copy get opposite gradients, and Adam moves each by a full step whatever their size. So the head,
which acts as W1 + g·(W1 − W2), would move by 1 + 2g steps. Under LoRA that holds for B alone, since the two A get no
opposite gradients.

An optimizer's groups cannot give a rate to just some rows of a fused projection. So each step is shortened after it.
"""

import re
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, TrainerCallback

from diffattn.core.families import Layout
from diffattn.core.sharding import own_part
from diffattn.errors import CheckpointError
from diffattn.modeling_diff.diff_config import DiffConfig
from diffattn.modeling_diff.diff_heads import features
from diffattn.weights.clones import clones
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model
from diffattn.weights.skeleton import build_skeleton
from diffattn.weights.tensors import ComputedTensor, Tensors

# What PEFT and activation checkpointing put into the names of the modules that they wrap.
_WRAPPERS = re.compile(r"\.(base_layer|original_module|_checkpoint_wrapped_module)(?=\.)")
_LORA_B = re.compile(r"\.lora_B\.[^.]+\.weight$")


def _within(model: Any) -> Any:
    """The Transformers model in whatever has wrapped it."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            return module
    raise CheckpointError(f"Equal steps need a Transformers model, not a {type(model).__name__}.")


def _plain_name(model: Any, name: str) -> str:
    """As a whole model without wrappers has it. A backbone by itself lacks the first part."""
    return f"{model.base_model_prefix}." * (model.base_model is model) + _WRAPPERS.sub("", name)


def _start_of(model: Any) -> tuple[Tensors, Layout]:
    """The weights as they were loaded. Those that are quantized or sharded are read from the model's files."""
    if getattr(model, "is_quantized", False) or any(
        isinstance(p, DTensor) or not p.numel() for p in model.parameters()
    ):
        start = open_model(model.name_or_path)
        return start.tensors, start.layout
    skeleton = build_skeleton(model.config)
    held = {_plain_name(model, name): parameter for name, parameter in model.state_dict(keep_vars=True).items()}
    held = {name: held[name] for name in held.keys() & skeleton.state_dict().keys()}  # and so no adapter
    tensors = {name: ComputedTensor(t.dtype, tuple(t.shape), t.detach().cpu) for name, t in held.items()}
    return dict(tensors), Layout(skeleton)


def step_factors(model: Any, start: Checkpoint | None = None) -> dict[str, Tensor]:
    """By the name of a trained parameter, the share of Adam's step that it takes. That broadcasts to its shape."""
    if not isinstance(model.config, DiffConfig):
        return {}
    tensors, layout = (start.tensors, start.layout) if start else _start_of(model)
    trained: dict[str, list[str]] = {}  # by module
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            trained.setdefault(_plain_name(model, _LORA_B.sub(".B", name)).rpartition(".")[0], []).append(name)
    factors: dict[str, Tensor] = {}
    for clone in clones(tensors, layout):
        speed = clone.g.abs() * (clone.twin in trained) + (1 + clone.g).abs() * (clone.first in trained)
        for module, outputs in ((clone.first, clone.outputs), (clone.twin, slice(None))):
            _, count = features(layout.model.get_submodule(module))
            for name in trained.get(module, ()):
                is_by_row = _LORA_B.search(name) or (name.endswith("weight") and not clone.is_transposed)
                ones = torch.ones((count, 1) if is_by_row else (count,))
                factors.setdefault(name, ones).view(-1)[outputs] = 1 / speed.clamp(min=1)
    return {name: factor for name, factor in factors.items() if (factor < 1).any()}


def equal_steps(model: Any, optimizer: Any) -> ExitStack:
    """Make a converted model's queries and keys learn as fast as a plain model's, under Adam and its kin.

    Call it once, after the optimizer is made. It does nothing for a plain model, so a control can run the same code.
    Closing the result takes the hooks off.
    """
    return _hooked(_within(model), optimizer, step_factors(_within(model)))


def _hooked(model: Any, optimizer: Any, factors: dict[str, Tensor]) -> ExitStack:
    """The hooks run within the optimizer's own step, so before an engine copies the result into 16 bits."""
    before: dict[str, Tensor] = {}

    def remember(*_: Any) -> None:
        before.update({name: own_part(model.get_parameter(name)).values.clone() for name in factors})

    def shorten(*_: Any) -> None:
        for name in factors:
            values, offset, shape = own_part(model.get_parameter(name))
            factors[name] = factors[name].to(values)
            shares = factors[name].expand(shape).flatten()[offset : offset + len(values)]
            torch.lerp(before.pop(name), values, shares, out=values)

    while hasattr(optimizer, "optimizer"):  # an engine wraps it, and may have replaced the one that was made
        optimizer = optimizer.optimizer
    hooks = ExitStack()
    hooks.enter_context(optimizer.register_step_pre_hook(remember))
    hooks.enter_context(optimizer.register_step_post_hook(shorten))
    return hooks


class EqualSteps(TrainerCallback):
    """`equal_steps` for any `Trainer`."""

    def __init__(self, start: Checkpoint | None = None) -> None:
        """`finetune` gives the `start`, so that a run that goes on takes the steps of an unbroken one."""
        self._start = start
        self._hooks = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._hooks.close()
        model = _within(parts["model"])
        self._hooks = _hooked(model, parts["optimizer"], step_factors(model, self._start))

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._hooks.close()
