"""A model that the user has loaded, seen as a checkpoint, so that `inspect` and `evaluate` can take it."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from huggingface_hub import constants
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel

from diffattn.core.families import head_of
from diffattn.errors import CheckpointError
from diffattn.weights.digests import weights_digest
from diffattn.weights.location import Location, is_repo_id, locate
from diffattn.weights.model import Checkpoint
from diffattn.weights.tensors import ComputedTensor, Tensors


def causal_model(model: Any) -> Any:
    """The Transformers model that `model` is, or that PEFT has wrapped in it."""
    if isinstance(model, PeftModel) and not model.active_peft_config.is_prompt_learning:
        model = model.get_base_model()  # which has the adapter's layers in it
    if not isinstance(model, PreTrainedModel) or head_of(model) is None:
        raise CheckpointError(f"Give a folder, a Hub id or a causal language model, not a {type(model).__name__}.")
    return model


@dataclass(kw_only=True)
class Loaded(Checkpoint):
    model: Any

    @classmethod
    def of(cls, model: Any) -> "Loaded":
        model = causal_model(model)
        return cls(Location.nowhere(type(model).__name__), model.config.to_dict(), model.config, model=model)

    def with_files(self) -> "Loaded":
        """With the tokenizer and the history of the place that it was loaded from, if that can still be found.

        The Hub is asked only about a repo that is in its cache, so that the name of a deleted folder is not sent there.
        """
        name = self.model.name_or_path
        cached = is_repo_id(name) and Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--")).is_dir()
        if cached or os.path.isdir(name):
            with suppress(CheckpointError):
                return replace(self, location=locate(name))
        return self

    @property
    def name(self) -> str:
        return f"the loaded {type(self.model).__name__}"

    @property
    def is_classifier(self) -> bool:
        return self.model.get_output_embeddings() is None

    def require_unchanged(self) -> None:
        """Its weights are in memory, so its folder may change."""

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    @cached_property
    def digest(self) -> str:
        """The same tensors give other results when PEFT switches, turns off or scales an adapter."""
        layers = [module for module in self.model.modules() if isinstance(module, BaseTunerLayer)]
        states = [[layer.active_adapters, layer.disable_adapters, getattr(layer, "scaling", None)] for layer in layers]
        config = self.raw_config | {"adapters": repr(states)} if states else self.raw_config
        return weights_digest(config, self.stored_tensors())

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
        module = self.model.get_submodule(owner)
        with align_module_device(module, "cpu"):  # it is offloaded
            return getattr(module, key).detach()
