"""A model without weights, which Transformers' own loader can fill part by part."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from torch.overrides import TorchFunctionMode
from transformers.initialization import no_init_weights
from transformers.utils import logging

from diffattn.core.compat import load_weights, unsharded
from diffattn.core.families import auto_class
from diffattn.weights.loading import default_attention

_LARGEST_BUFFER = 1 << 27


class _LargeOnMeta(TorchFunctionMode):
    """A parameter is made before it is moved to the meta device, and one layer's experts can take 30 GB."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.empty, torch.zeros, torch.ones):
            blank = function(*args, **(kwargs or {}) | {"device": "meta"})
            if blank.is_floating_point() and blank.numel() > _LARGEST_BUFFER:
                return blank
        return function(*args, **kwargs or {})


def build_skeleton(config: Any, dtype: torch.dtype = torch.float32, **backends: Any) -> Any:
    """Build a model whose parameters take no memory. Its buffers, such as RoPE's frequencies, are real."""
    backends = backends or {"attn_implementation": default_attention(config), "experts_implementation": "eager"}
    with unsharded(), init_empty_weights(include_buffers=False), no_init_weights(), _LargeOnMeta():
        model = auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False, **backends)
    return model.eval()


def load_into(model: Any, state: dict[str, torch.Tensor], device: str = "cpu") -> Any:
    with no_progress_bars():
        return load_weights(model, state, device)


@contextmanager
def no_progress_bars() -> Iterator[None]:
    previous = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
