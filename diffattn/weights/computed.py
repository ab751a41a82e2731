"""A model that is made from another one, and is in no file. Its tensors are computed as they are read."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from threading import get_ident
from typing import Any

import torch
from accelerate.utils import patch_environment
from transformers import GenerationConfig
from transformers.integrations import is_deepspeed_zero3_enabled

from diffattn.errors import CheckpointError
from diffattn.weights.dequantizing import dequantized
from diffattn.weights.model import Checkpoint, config_from_dict
from diffattn.weights.mxfp4 import unpacked
from diffattn.weights.side_files import GENERATION_FILE
from diffattn.weights.tensors import LazyTensor, Tensors


@dataclass(kw_only=True)
class Derived(Checkpoint):
    base: Checkpoint

    def _own_tokenizer(self) -> Any | None:
        return self.base.tokenizer

    def require_unchanged(self) -> None:
        super().require_unchanged()
        self.base.require_unchanged()

    @property
    def side_paths(self) -> dict[str, Path]:
        return self.base.side_paths

    @property
    def has_known_layout(self) -> bool:
        return True

    def _load(self, **options: Any) -> Any:
        config = copy.deepcopy(self.config)
        vars(config).pop("quantization_config", None)  # MXFP4, which is unpacked here
        state = {name: _Slice(tensor, get_ident()) for name, tensor in unpacked(self.tensors).items()}
        if is_deepspeed_zero3_enabled():  # its loader takes only real tensors
            state = {name: tensor[...] for name, tensor in state.items()}  # type: ignore[misc]
        generation = self.side_paths.get(GENERATION_FILE)
        if generation and generation.is_file():
            options["generation_config"] = GenerationConfig.from_pretrained(generation.parent)
        with patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"):
            return type(self.layout.model).from_pretrained(None, config=config, state_dict=state, **options)


@dataclass(kw_only=True)
class Computed(Derived):
    """Its base with another config or other tensors. Its history is that of the base."""

    compute: Callable[[Checkpoint], Tensors]  # It is given this model, for its layout.

    @staticmethod
    def of(base: Checkpoint, raw_config: dict[str, Any], tensors: Tensors) -> "Computed":
        return Computed(base.location, raw_config, config_from_dict(raw_config), base=base, compute=lambda _: tensors)

    @cached_property
    def tensors(self) -> Tensors:
        return self.compute(self)

    @cached_property
    def record(self) -> dict[str, Any]:
        return self.base.record


class Dequantized(Derived):
    """A release in FP8 or in 4 bits, as the plain model with the same values."""

    @cached_property
    def in_files(self) -> Tensors:
        return dequantized(self.base.in_files, self.base.raw_config, self.config.dtype or torch.bfloat16)


@dataclass(frozen=True)
class _Slice:
    """What Transformers' loader takes for a tensor in a file."""

    tensor: LazyTensor
    thread: int

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def __getitem__(self, index: Any) -> torch.Tensor:
        if get_ident() != self.thread:  # a merge builds modules without weights, which affects all threads
            raise CheckpointError("This version of Transformers loads in threads. Merge with `merge_and_unload` first.")
        return self.tensor.load()[index].clone()  # training must not change what the merge has cached
