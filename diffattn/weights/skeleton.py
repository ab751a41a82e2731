"""A model without weights, which Transformers' own loader can fill part by part."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers.initialization import no_init_weights
from transformers.utils import logging

from diffattn.core.compat import load_weights, unsharded
from diffattn.core.families import auto_class
from diffattn.weights.loading import default_attention


def build_skeleton(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Build a model whose parameters take no memory. Its buffers, such as RoPE's frequencies, are real."""
    with unsharded(), init_empty_weights(include_buffers=False), no_init_weights():
        model = auto_class(config).from_config(
            copy.deepcopy(config),
            dtype=dtype,
            attn_implementation=default_attention(config),
            experts_implementation="eager",
            trust_remote_code=False,
        )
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
