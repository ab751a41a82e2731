"""What serving engines make of a fold, whose `head_dim` is no longer hidden_size / heads.

From the loaders of vLLM 0.22 to 0.35 and llama.cpp b9222. docs/export.md has the table.
"""

from dataclasses import replace
from typing import Any

import torch

from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.tensors import ComputedTensor
from diffattn.stages.convert.folding import Fold

_QWEN2_ONLY = ("layer_types", "max_window_layers", "sliding_window", "use_sliding_window", "use_mrope")
_CHECKED = "diffllama gemma2 gemma3_text granite llama mistral mixtral phi3 qwen2 qwen3 qwen3_moe smollm3".split()
# llama.cpp knows the 27B models by their depth, and scales their attention by hidden_size / heads.
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3_text": 62}


def respell(fold: Fold, model: Checkpoint) -> Fold:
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
    raw |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "attention_bias": True, "mlp_bias": False}
    zeros = ComputedTensor.holding(torch.zeros(config.hidden_size))
    biases = {f"{model.layout.output(layer)}.bias": zeros for layer in range(config.num_hidden_layers)}
    return replace(fold, raw_config=raw, scaled=fold.scaled | biases)


def engine_warnings(config: Any) -> list[str]:
    """Say which engines would refuse or misread an export with this config."""
    if config.model_type not in _CHECKED:
        return [f"No engine's loader for {config.model_type} has been checked to read `head_dim`. Compare its answers."]
    if config.model_type == "qwen2":
        return ["llama.cpp, and vLLM before 0.35, ignore Qwen2's `head_dim` and will refuse this export."]
    if config.model_type == "mixtral":
        return ["SGLang ignores Mixtral's `head_dim` and will refuse this export. vLLM and llama.cpp read it."]
    if config.model_type in ("phi3", "granite"):
        return [f"llama.cpp ignores `head_dim` for {config.model_type} and will refuse this export. vLLM reads it."]
    if _GEMMA_27B_LAYERS.get(config.model_type) == config.num_hidden_layers:
        return [
            "llama.cpp derives the attention scale of Gemma 27B from the head count, and will run this export "
            "with wrong results and no error. vLLM reads it correctly."
        ]
    return []
