"""A model without weights, which Transformers' own loader can fill part by part."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.initialization import no_init_weights
from transformers.integrations import deepspeed
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils import logging

from diffattn.checkpoint.loading import default_attention

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def build_skeleton(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Parameters take no memory. Buffers, such as RoPE's frequencies, are real."""
    with without_zero3(), init_empty_weights(include_buffers=False), no_init_weights():
        model = AutoModelForCausalLM.from_config(
            copy.deepcopy(config),
            dtype=dtype,
            attn_implementation=default_attention(config),
            experts_implementation="eager",
            trust_remote_code=False,
        )
    return model.eval()


@contextmanager
def without_zero3() -> Iterator[None]:
    """Under ZeRO-3, building any model is a collective act, and some are built on one rank alone."""
    active, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = active


def load_into(model: Any, state: dict[str, torch.Tensor], device: str = "cpu") -> Any:
    """Load tensors named as in a checkpoint, fusing experts as `from_pretrained` does. Returns the loader's report."""
    settings = LoadStateDictConfig(
        dtype=model.config.dtype, device_map={"": device}, weight_mapping=get_model_conversion_mapping(model)
    )
    with no_progress_bars():
        return convert_and_load_state_dict_in_model(model, state, settings)[0]


def with_tied_head(tensors: dict[str, Any], config: Any) -> dict[str, Any]:
    """A tied checkpoint may store the matrix under either name."""
    stored = tensors.get(EMBEDDING, tensors.get(HEAD))
    if not config.tie_word_embeddings or stored is None:
        return tensors
    return {EMBEDDING: stored, HEAD: stored} | tensors


@contextmanager
def no_progress_bars() -> Iterator[None]:
    previous = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
