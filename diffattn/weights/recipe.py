"""The settings of a training, and what follows from them."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from diffattn.devices.hardware import DTYPES
from diffattn_settings.recipe import RecipeSettings


@dataclass(frozen=True)
class Method:
    """What a value of `trains` changes."""

    is_lora: bool = False
    is_temperature: bool = False
    only_twins: bool = False
    whole_attention: bool = False  # the projections of both groups themselves
    every_weight: bool = False

    @property
    def needs_match(self) -> bool:
        """The other methods train the same tensors in a plain model as in a converted one."""
        return self.is_lora or self.only_twins


_METHODS = {
    "lora": Method(is_lora=True),
    "temperature": Method(is_temperature=True),
    "second-map": Method(only_twins=True),
    "attention": Method(whole_attention=True),
    "full": Method(whole_attention=True, every_weight=True),
}


class Recipe(RecipeSettings):
    @property
    def method(self) -> Method:
        return _METHODS[self.trains]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES.get(self.precision, torch.float32)

    def passes(self, ranks: int) -> int:
        """How many micro-batches each rank takes in a step."""
        return math.ceil(self.batch_size / (self.micro_batch_size * ranks))

    def or_saved(self, defaults: dict[str, Any]) -> "Recipe":
        if self.seq_len is not None:  # then `pack_len` follows it
            defaults = defaults | {"pack_len": None}
        return self.filled_in(defaults)

    def filled_in(self, defaults: dict[str, Any]) -> "Recipe":
        """The recipe with `defaults` for the settings that it leaves open."""
        unset = [name for name in SETTINGS if getattr(self, name) is None]
        return replace(self, **{name: defaults[name] for name in unset if name in defaults})

    def outcome_settings(self) -> dict[str, Any]:
        """The settings that decide the trained weights. The others only suit a machine, and may change."""
        return {name: getattr(self, name) for name, found in SETTINGS.items() if not found.metadata.get("may_change")}


SETTINGS = {setting.name: setting for setting in fields(Recipe)}
