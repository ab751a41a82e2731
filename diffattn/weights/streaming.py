"""Runs a model that does not fit in memory: each layer's weights are read just before it runs, and dropped after."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from diffattn.core.activity import doing
from diffattn.core.families import Layout
from diffattn.weights.mxfp4 import unpacked
from diffattn.weights.skeleton import build_skeleton, load_into
from diffattn.weights.tensors import Tensors


@dataclass(frozen=True)
class Trace:
    logits: torch.Tensor  # [tokens, vocabulary], fp32
    layers: list[torch.Tensor]  # each layer's output at the last token


def _return_freed_memory() -> None:
    """Make glibc return freed blocks to the system. Otherwise the peak memory creeps up with each layer."""
    with suppress(AttributeError, OSError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def streamed(
    config: Any, tensors: Tensors, activity: str, dtype: torch.dtype = torch.float32, device: Any = "cpu"
) -> Iterator[Layout]:
    """A model for one call, with one layer in memory at a time. Its own `forward` runs, with its masks and RoPE."""
    model = build_skeleton(config, dtype)
    layout = Layout(model)
    tensors = layout.with_tied_head(unpacked(tensors))
    layers = layout.layers
    embedding = layout.embedding.removesuffix(".weight")
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)

    def load(part: str, *_: Any) -> None:
        if any(tensor.is_meta for tensor in model.get_submodule(part).state_dict().values()):
            state = {name: tensor.load() for name, tensor in tensors.items() if name.startswith(part + ".")}
            load_into(model, state, str(device))

    def drop(part: str, *_: Any) -> None:
        if part in layers:
            progress.advance()
        model.get_submodule(part).to("meta")
        _return_freed_memory()

    for part in layout.parts:
        model.get_submodule(part).register_forward_pre_hook(partial(load, part))
        if part != embedding:
            model.get_submodule(part).register_forward_hook(partial(drop, part))
    for module in model.modules():
        if isinstance(module, PreTrainedModel):  # its `device` is that of its first parameter
            module.register_parameter("anchor", torch.nn.Parameter(torch.empty(0, dtype=dtype, device=device)))
    # Some families read the embedding outside its call, so it is there from the start until the first layer.
    load(embedding)
    model.get_submodule(layers[0]).register_forward_pre_hook(partial(drop, embedding), prepend=True)
    with doing(activity.lower(), len(layers), " layers") as progress:
        yield layout


@torch.no_grad()
def run_streamed(
    config: Any, tensors: Tensors, inputs: dict[str, torch.Tensor], dtype: torch.dtype = torch.float32
) -> Trace:
    states: list[torch.Tensor] = []

    def note(module: torch.nn.Module, args: Any, output: Any) -> None:
        hidden = output[0] if isinstance(output, tuple) else output
        states.append(hidden[0, -1].float().clone())

    with streamed(config, tensors, "Verifying", dtype) as layout:
        for layer in layout.layers:
            layout.model.get_submodule(layer).register_forward_hook(note)
        return Trace(layout.model(**inputs, use_cache=False, return_dict=True).logits[0].float(), states)
