"""A model with shapes and no weights: one that is yet to be pretrained, or one that is only planned for."""

import os
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from diffattn.modeling_diff.diff_mix import BLEND_NAME
from diffattn.weights.dequantizing import without_quantization
from diffattn.weights.json_files import read_object
from diffattn.weights.location import CONFIG_FILE, Location, locate
from diffattn.weights.model import Checkpoint, require_supported
from diffattn.weights.tensors import ComputedTensor, Tensors

_TYPICAL_WEIGHT = 0.02


@dataclass(kw_only=True)
class Unborn(Checkpoint):
    lineage: str = ""  # a hash of what it is to be made from, by which its records name their source

    @cached_property
    def tensors(self) -> Tensors:
        """They take no memory."""
        tensors: Tensors = {}
        for name, blank in self.layout.model.state_dict().items():
            dtype = self.dtype if blank.is_floating_point() else blank.dtype
            value = torch.tensor(1 if name.endswith(BLEND_NAME) else _TYPICAL_WEIGHT).to(dtype)
            tensors[name] = ComputedTensor(dtype, tuple(blank.shape), partial(value.expand, blank.shape))
        return tensors

    @cached_property
    def in_files(self) -> Tensors:
        return self.tensors

    @property
    def dtype(self) -> torch.dtype:
        return self.config.dtype or self.text_config.dtype or torch.bfloat16

    @cached_property
    def source(self) -> dict[str, Any]:
        return {"repo_id": None, "revision": None, "hash": self.lineage}


def bare_config(model: Any) -> Unborn | None:
    """For a JSON file, or for a folder that has a config and no weights."""
    path = Path(model).expanduser() if isinstance(model, str | os.PathLike) else Path(os.devnull)
    if os.path.isfile(path) and path.suffix == ".json":
        location = Location.nowhere(os.fspath(model))
    elif os.path.isfile(path / CONFIG_FILE) and not [*path.glob("*.safetensors"), *path.glob("*.bin")]:
        location, path = locate(model), path / CONFIG_FILE
    else:
        return None
    raw = without_quantization(read_object(path))
    return Unborn(location, raw, require_supported(raw, location.name))
