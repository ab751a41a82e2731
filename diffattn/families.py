"""The supported families. Outside the model code, only this file knows where a family keeps its modules."""

import importlib
import pkgutil
from dataclasses import dataclass
from typing import Any

import transformers
from torch import Tensor

from diffattn import compat, modeling_diff
from diffattn.modeling_diff.diff_attention import DiffAttention
from diffattn.modeling_diff.diff_config import MODEL_TYPE_PREFIX, DiffConfig
from diffattn.modeling_diff.diff_mix import head_size


@dataclass(frozen=True)
class Family:
    config: type[DiffConfig]

    @property
    def causal_lm(self) -> Any:
        return self.config._model_classes["AutoModelForCausalLM"]

    @property
    def attention(self) -> type[DiffAttention]:
        return self.config._model_classes["AutoModel"].attention_class

    @property
    def classes(self) -> list[type]:
        return [self.config, *self.config._model_classes.values()]


def _discover() -> dict[str, Family]:
    """Each file `modeling_diff_<model_type>.py` declares one family."""
    for module in pkgutil.iter_modules(modeling_diff.__path__):
        importlib.import_module(f"{modeling_diff.__name__}.{module.name}")
    return {config.model_type.removeprefix(MODEL_TYPE_PREFIX): Family(config) for config in DiffConfig.__subclasses__()}


FAMILIES = _discover()  # by the source's `model_type`


def register() -> None:
    """Make the families known to Transformers' Auto classes and to PEFT."""
    for source_type, family in FAMILIES.items():
        transformers.AutoConfig.register(family.config.model_type, family.config, exist_ok=True)
        for auto_name, model_class in family.config._model_classes.items():
            getattr(transformers, auto_name).register(family.config, model_class, exist_ok=True)
        lora_targets = ["qkv_proj", "q_proj", "k_proj"] if family.attention.fused_qkv else ["q_proj", "v_proj"]
        compat.register_with_peft(family.config.model_type, source_type, lora_targets)
    compat.keep_default_lora_targets(DiffConfig)


@dataclass(frozen=True)
class Layout:
    """The names and sizes of the parts of one causal model, plain or converted. Modules and tensors share names."""

    config: Any

    embedding = "model.embed_tokens.weight"
    head = "lm_head.weight"
    experts = ".experts."  # in the name of each expert's tensors
    projections = ("q_proj", "k_proj", "v_proj")

    @property
    def family(self) -> str:
        source_type = self.config.model_type.removeprefix(MODEL_TYPE_PREFIX)
        return "llama" if source_type == "diffllama" else source_type  # an export of that type has Llama's layout

    @property
    def qk_norm(self) -> str | None:
        return FAMILIES[self.family].attention.qk_norm

    @property
    def fused(self) -> str | None:
        """The one module that stands in place of `projections`, in a family that fuses them."""
        return "qkv_proj" if FAMILIES[self.family].attention.fused_qkv else None

    @property
    def queries(self) -> str:
        """The module of an attention layer whose output holds the queries, after any norm."""
        return "q_norm" if self.qk_norm else self.fused or self.projections[0]

    def layer(self, index: int) -> str:
        return f"model.layers.{index}"

    @property
    def layers(self) -> list[str]:
        return [self.layer(index) for index in range(self.config.num_hidden_layers)]

    @property
    def parts(self) -> list[str]:
        """The modules that hold all the weights, in the order in which they run."""
        return ["model.embed_tokens", *self.layers, "model.norm", "lm_head"]

    def attention(self, layer: int) -> str:
        return f"{self.layer(layer)}.self_attn"

    def output(self, layer: int) -> str:
        """The projection that follows the heads."""
        return f"{self.attention(layer)}.o_proj"

    def head_size(self, layer: int) -> int:
        return head_size(self.config)

    def widths(self, layer: int) -> tuple[int, int, int]:
        """The number of outputs of each of `projections`."""
        keys = self.config.num_key_value_heads * self.head_size(layer)
        return self.config.num_attention_heads * self.head_size(layer), keys, keys

    def within_layer(self, name: str) -> str | None:
        """What follows the layer's number in a name, or `None` for a name outside the layers."""
        return name.split(".", 3)[3] if name.startswith("model.layers.") and name.count(".") > 2 else None

    def in_attention(self, name: str) -> bool:
        return ".self_attn." in name

    def as_causal_lm(self, stored: dict[str, Any]) -> dict[str, Any]:
        """A file's tensors under a causal model's names. Old files also hold RoPE's frequencies, which are unused."""
        prefix = "model." if "embed_tokens.weight" in stored else ""  # a bare backbone has none
        return {prefix + name: tensor for name, tensor in stored.items() if not name.endswith("rotary_emb.inv_freq")}

    def with_tied_head(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """A tied checkpoint may store the matrix under either name."""
        stored = tensors.get(self.embedding, tensors.get(self.head))
        if not self.config.tie_word_embeddings or stored is None:
            return tensors
        return {self.embedding: stored, self.head: stored} | tensors

    def finish_logits(self, logits: Tensor) -> Tensor:
        """Apply what the family does to the output of its head."""
        if self.family == "granite":
            return logits / self.config.logits_scaling
        if self.family.startswith("gemma") and (cap := self.config.final_logit_softcapping):
            return cap * (logits / cap).tanh()
        return logits
