"""Turns a loaded model's second maps down, off or up."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from diffattn.core.compat import routed
from diffattn.core.families import is_diffllama_attention
from diffattn.errors import SettingsError
from diffattn.modeling_diff.diff_mix import Mix

SCALE_NAME = "second_map_scale"


@contextmanager
def second_map(model: Any, scale: float) -> Iterator[None]:
    """Within the block, each second map is `first + scale · (second − first)`.

    So 1 changes nothing, and at 0 the first map stands in for the second: nothing is cancelled, and each head keeps its
    scale. A cache that was filled under another scale stays as it was.
    """
    if not (isinstance(scale, int | float) and math.isfinite(scale)):
        raise SettingsError(f"`scale` must be a number, not {scale!r}.")
    modules = list(model.modules()) if isinstance(model, torch.nn.Module) else []
    mixes = [module for module in modules if isinstance(module, Mix)]
    built_in = [module for module in modules if is_diffllama_attention(module)]
    if not (mixes or built_in):
        raise SettingsError(f"This {type(model).__name__} has no second map. Give a loaded differential model.")

    def before_mix(mix: Mix, args: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        x, first, second = args
        return x, first, torch.lerp(first, second, scale)

    def after_backend(output: Tensor) -> Tensor:
        first, second = output.chunk(2, dim=2)
        return torch.cat([first, torch.lerp(first, second, scale)], dim=2)

    with ExitStack() as changes:
        for mix in mixes:
            changes.enter_context(mix.register_forward_pre_hook(before_mix))
        for module in built_in:
            changes.enter_context(routed(module, after_backend))
            usual = getattr(module, SCALE_NAME, 1)
            changes.callback(setattr, module, SCALE_NAME, usual)
            setattr(module, SCALE_NAME, usual * scale)
        yield
