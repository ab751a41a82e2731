"""A model that the user has loaded, seen as a checkpoint, so that `inspect` and `evaluate` can take it."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from peft import PeftModel
from transformers import PreTrainedModel

from diffattn.checkpoint.location import Location, locate
from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.tensors import ComputedTensor, Tensors
from diffattn.errors import CheckpointError


@dataclass(kw_only=True)
class Loaded(Checkpoint):
    """Its tokenizer and history are those of the place that it was loaded from, if that can still be found."""

    model: Any

    @classmethod
    def of(cls, model: Any) -> "Loaded":
        if isinstance(model, PeftModel) and not model.active_peft_config.is_prompt_learning:
            model = model.get_base_model()  # which has the adapter's layers in it
        if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None:
            raise CheckpointError(f"Give a folder, a Hub id or a causal language model, not a {type(model).__name__}.")
        location = Location(type(model).__name__, Path(os.devnull), frozenset())
        with suppress(CheckpointError):
            location = locate(model.name_or_path) if model.name_or_path else location
        return cls(location, model.config.to_dict(), model.config, model=model)

    @property
    def name(self) -> str:
        return f"the loaded {type(self.model).__name__}"

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    def stored_tensors(self) -> Tensors:
        return self._held

    @cached_property
    def tensors(self) -> Tensors:
        if getattr(self.model, "is_quantized", False) or hasattr(self.model, "peft_config"):
            raise CheckpointError(
                "This model is quantized or has an adapter. Give its folder, or call `merge_and_unload` first."
            )
        return {name: t for name, t in self._held.items() if not (self.layout.tied and name == self.layout.head)}

    @cached_property
    def _held(self) -> Tensors:
        return {
            name: ComputedTensor(tensor.dtype, tuple(tensor.shape), partial(self._fetch, name, tensor))
            for name, tensor in self.model.state_dict().items()
        }

    def _fetch(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor.cpu()
        owner, _, key = name.rpartition(".")
        with align_module_device(module := self.model.get_submodule(owner), "cpu"):  # it is offloaded
            return getattr(module, key).detach()
