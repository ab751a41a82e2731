"""The models that are compared. They share every tensor that they can, so that all fit in memory at once."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from diffattn.conversion.conversion import plan_conversion
from diffattn.conversion.folding import fold_to_stock
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.weights.model import Checkpoint, config_from_dict
from diffattn.weights.opening import open_model
from diffattn.weights.skeleton import build_skeleton, no_progress_bars
from diffattn.weights.trained import is_small
from diffattn_settings.commands import Converting

_SIZES = "hidden_size intermediate_size num_attention_heads num_key_value_heads num_hidden_layers vocab_size".split()
SHAPES = {
    "toy": (64, 128, 4, 1, 2, 256),
    "smollm2-135m": (576, 1536, 9, 3, 30, 49152),
    "llama-3.2-1b": (2048, 8192, 32, 8, 16, 128256),
    "llama-3-8b": (4096, 14336, 32, 8, 32, 128256),
}
ARMS = (*VARIANTS, "shared-half", "shared-export", "split-export", "diffllama")


def random_source(shape: str, depth: int | None, folder: Path, dtype: torch.dtype, device: torch.device) -> Path:
    """With fewer layers the vocabulary shrinks too, so that the head keeps its share of the work."""
    sizes = dict(zip(_SIZES, SHAPES[shape], strict=True))
    depth = depth or sizes["num_hidden_layers"]
    sizes |= {"num_hidden_layers": depth, "vocab_size": sizes["vocab_size"] * depth // sizes["num_hidden_layers"]}
    with device, no_progress_bars():
        config = LlamaConfig(max_position_embeddings=1 << 16, **sizes)
        AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    return folder


@dataclass(frozen=True)
class Arm:
    config: Any
    state: dict[str, Tensor]
    baseline: str

    def build(self, backend: str) -> Any:
        """A new model over the same tensors, which PEFT is free to change."""
        embedding = next(iter(self.state.values()))
        model = build_skeleton(self.config, embedding.dtype)
        model.load_state_dict(self.state, assign=True)
        model.set_attn_implementation(backend)
        return model.to(embedding.device)


def load_arms(model: str | Path, names: list[str], dtype: torch.dtype, device: torch.device) -> dict[str, Arm]:
    """The arms that are named, each after its baseline."""
    source = open_model(model)
    loaded: dict[tuple[str, int], tuple[Any, Tensor]] = {}

    def state_of(tensors: dict[str, Any]) -> dict[str, Tensor]:
        for name, lazy in tensors.items():  # by name too, so that a twin is not its original's very memory
            if (name, id(lazy)) not in loaded:
                values = lazy.load().to(device, torch.float32 if is_small(name) else dtype, copy=True)
                loaded[name, id(lazy)] = lazy, values
        return source.layout.with_tied_head({name: loaded[name, id(lazy)][1] for name, lazy in tensors.items()})

    arms = {"source": Arm(source.config, state_of(source.tensors), "source")}
    for name in names:
        variant, _, form = name.partition("-")
        if name == "diffllama":
            arms |= _diffllama_arms(source, arms["source"].state)
            continue
        layers = range(0, source.config.num_hidden_layers, 2) if form == "half" else None
        converted = plan_conversion(source, Converting(variant=variant, layers=layers)).converted
        if form == "export":
            fold = fold_to_stock(converted)
            arms[name] = Arm(config_from_dict(fold.raw_config), state_of(fold.tensors | fold.scaled), "source")
        else:
            arms[name] = Arm(converted.config, state_of(converted.tensors), "source")
    return arms


def _diffllama_arms(source: Checkpoint, state: dict[str, Tensor]) -> dict[str, Arm]:
    """Transformers' class needs an even number of KV heads, so an odd source gets a Llama with one more beside it."""
    config = source.config
    groups = config.num_key_value_heads + config.num_key_value_heads % 2
    heads = groups * config.num_attention_heads // config.num_key_value_heads
    raw = source.raw_config | {"num_attention_heads": heads, "num_key_value_heads": groups}
    baseline = "source" if groups == config.num_key_value_heads else "even-llama"

    def arm(model_type: str) -> Arm:
        changed = config_from_dict(raw | {"model_type": model_type, "head_dim": source.layout.heads(0).size})
        like = state[source.layout.embedding]
        tensors = {}
        for name, blank in build_skeleton(changed).state_dict().items():
            fits = name in state and state[name].shape == blank.shape
            tensors[name] = state[name] if fits else like.new_empty(blank.shape).normal_(0, 0.02)
        return Arm(changed, tensors, baseline)

    if baseline == "source":
        return {"diffllama": arm("diffllama")}
    return {baseline: arm("llama"), "diffllama": arm("diffllama")}
