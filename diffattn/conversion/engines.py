"""What serving engines make of a fold, whose `head_dim` is no longer hidden_size / heads.

From the loaders of vLLM 0.22 to 0.35 and llama.cpp b9222. docs/export.md lists the findings.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from diffattn.conversion.folding import Fold
from diffattn.core.families import stock_class_name
from diffattn.modeling_diff.diff_families import source_type
from diffattn.weights.model import Checkpoint, with_text_setting
from diffattn.weights.tensors import ComputedTensor, LazyTensor

_QWEN2_ONLY = ("layer_types", "max_window_layers", "sliding_window", "use_sliding_window", "use_mrope")
_CHECKED = "diffllama gemma2 gemma3_text granite llama mistral mixtral phi3 qwen2 qwen3 qwen3_moe smollm3".split()
# llama.cpp knows the 27B models by their depth, and scales their attention by hidden_size / heads, not by head_dim.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}


def for_engines(fold: Fold, model: Checkpoint) -> Fold:
    """The same model, in the form that most engines read rightly."""
    return _with_one_scale(_qwen2_as_llama(fold, model), model)


def _with_one_scale(fold: Fold, model: Checkpoint) -> Fold:
    """llama.cpp works a Gemma's attention scale out by itself. So state that scale, and move the rest into Q."""
    text = model.text_config
    if source_type(text) not in _GEMMA_27B_LAYERS:
        return fold
    is_27b = _GEMMA_27B_LAYERS[source_type(text)] == text.num_hidden_layers
    heads = fold.raw_config.get("text_config", fold.raw_config)["num_attention_heads"]
    assumed = text.hidden_size // heads if is_27b else text.head_dim
    if assumed == text.query_pre_attn_scalar:
        return fold
    factor = math.sqrt(assumed / text.query_pre_attn_scalar)
    offset = 1 if source_type(text) == "gemma3_text" else 0  # its norm of the queries multiplies by 1 + weight

    def rescaled(tensor: LazyTensor) -> LazyTensor:
        return ComputedTensor(torch.float32, tensor.shape, lambda: (tensor.load().float() + offset) * factor - offset)

    last_on_queries = tuple(model.layout.last_on_queries(layer) + "." for layer in model.layout.attending)
    queries = {name: rescaled(tensor) for name, tensor in fold.tensors.items() if name.startswith(last_on_queries)}
    raw_config = with_text_setting(fold.raw_config, "query_pre_attn_scalar", assumed)
    return Fold(raw_config, fold.tensors, fold.scaled | queries)


def _qwen2_as_llama(fold: Fold, model: Checkpoint) -> Fold:
    """Write a Qwen2 as a Llama with biases where that is the same model, since engines ignore Qwen2's `head_dim`."""
    config = model.config
    if (
        fold.raw_config["model_type"] != "qwen2"
        or "sliding_attention" in config.layer_types
        or config.hidden_size % fold.raw_config["num_attention_heads"]  # which Llama's config rejects
    ):
        return fold
    raw = {key: value for key, value in fold.raw_config.items() if key not in _QWEN2_ONLY}
    differing_defaults = ("vocab_size", "intermediate_size", "max_position_embeddings", "bos_token_id", "eos_token_id")
    raw |= {key: getattr(config, key) for key in differing_defaults}
    raw |= {"model_type": "llama", "architectures": [stock_class_name(config, "llama")]}
    raw |= {"attention_bias": True, "mlp_bias": False}
    zeros = ComputedTensor.holding(torch.zeros(config.hidden_size))
    biases = {f"{model.layout.output(layer)}.bias": zeros for layer in range(config.num_hidden_layers)}
    return replace(fold, raw_config=raw, scaled=fold.scaled | biases)


def engine_warnings(config: Any) -> list[str]:
    """Say which engines would refuse an export with this config."""
    if config.model_type not in _CHECKED:
        return [f"No engine's loader for {config.model_type} has been checked to read `head_dim`. Compare its answers."]
    if config.model_type in ("granite", "phi3", "qwen2"):
        return [f"llama.cpp ignores `head_dim` for {config.model_type} and will refuse this export. Try `collapse`."]
    return []
