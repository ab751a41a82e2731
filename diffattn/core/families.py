"""Outside the model code, only this file knows where a family keeps its modules and what it can do."""

import inspect
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from diffattn.core import compat
from diffattn.errors import CheckpointError
from diffattn.modeling_diff.diff_config import DiffConfig
from diffattn.modeling_diff.diff_families import FAMILIES, MODEL_TYPE_PREFIX, Family, family_of, source_type
from diffattn.modeling_diff.diff_heads import OUTPUTS, QUERIES, Heads, attention_modules, features
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.modeling_diff.modeling_diff import EVERY_CLASS, INSTALLED, UNLISTED, classes_of, config_class, stock_names

DIFFLLAMA = "diffllama"
# The families' names for the width of an MLP. An expert's comes first, since a model with experts may have both.
MLP_WIDTHS = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
_QUERY_NORMS = ("q_norm", "q_layernorm", "query_layernorm", "qk_norm")


def register() -> None:
    """Make the configs known to Transformers. A family's model classes follow with its first config."""
    unregistered = {MODEL_TYPE_PREFIX + name: name for name in UNLISTED}
    compat.register_configs_on_demand(lambda key: _register(unregistered.pop(key)) if key in unregistered else None)
    for name in INSTALLED:
        _register(name)
    compat.keep_default_lora_targets(DiffConfig)


def _register(name: str) -> Any:
    transformers.AutoConfig.register(MODEL_TYPE_PREFIX + name, config_class(name), exist_ok=True)
    return config_class(name)


def is_listed(config: Any) -> bool:
    """Whether the tests cover both it and the language model in it."""
    return source_type(config) in (*FAMILIES, DIFFLLAMA) and bool(description_of(config).queries)


def misfit(model: Any) -> str | None:
    """Why the attention of a family that is not listed cannot get a second map, as far as its modules show."""
    modules = list(attention_modules(model).values())
    if not modules:
        return f"it has no attention layer that reads the model's config, with queries from {_one_of(QUERIES)}"
    if model.config.is_encoder_decoder or not all(getattr(module, "is_causal", True) for module in modules):
        return "its attention is not causal"
    for kind, module in {getattr(module, "stock", type(module)): module for module in modules}.items():
        lookups = inspect.getsource(kind.forward).count("_attn_implementation")
        if not (lookups and hasattr(inspect.getmodule(kind), "eager_attention_forward")):
            return "its attention does not go through Transformers' attention interface"
        if lookups > 1:
            return "its attention computes something else for each backend"
        for names, what in ((QUERIES, "its queries do not come from"), (OUTPUTS, "its heads do not end in")):
            if not any(isinstance(getattr(module, name, None), nn.Linear | Conv1D) for name in names):
                return f"{what} one projection such as {_one_of(names)}"
    if len({getattr(module, "layer_idx", None) for module in modules} - {None}) < len(modules):
        return "its attention modules do not each belong to a layer of their own"
    if not all(map(_has_known_fusion, modules)):
        return "it keeps its queries, keys and values in one projection, in an order of its own"
    family = source_type(model.config)
    if owners := {EVERY_CLASS[name][0] for name in classes_of([family])} - {family}:
        return f"it has no classes of its own, but those of {min(owners)}"
    return None


def _has_known_fusion(attention: Any) -> bool:
    try:
        heads = Heads.of(attention, family_of(attention.config))
    except AttributeError:
        return False
    widths = {"blocks": heads.count + 2 * heads.groups, "heads": 3 * heads.count}
    outputs = features(getattr(attention, heads.queries))[1]
    return heads.family.fused not in widths or outputs == widths[heads.family.fused] * heads.size


def _one_of(names: Iterable[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} or {last}"


def description_of(config: Any) -> Family:
    """Transformers' own differential model has Llama's layout."""
    return FAMILIES["llama"] if config.model_type == DIFFLLAMA else family_of(config)


def diffllama_lambda(attention: Any) -> Tensor:
    """The λ of a layer of Transformers' own differential model."""
    q1, k1, q2, k2 = (getattr(attention, f"lambda_{name}").float() for name in ("q1", "k1", "q2", "k2"))
    return (q1 @ k1).exp() - (q2 @ k2).exp() + attention.lambda_init


def is_diffllama_attention(module: Any) -> bool:
    return hasattr(module, "lambda_q1")


def is_head(stored_name: str) -> bool:
    return stored_name.endswith(("_head.weight", "embed_out.weight"))


def variants_of(family: Family) -> list[str]:
    return [name for name, variant in VARIANTS.items() if family.splits_keys or not variant.splits_keys]


def is_classifier(config: Any) -> bool:
    """A reward model is one with a single label."""
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def stock_class_name(config: Any, family: str | None = None) -> str:
    """That of a plain model of the family with the same kind of head."""
    kind = "AutoModelForSequenceClassification" if is_classifier(config) else "AutoModelForCausalLM"
    names = stock_names(family or source_type(config))
    if kind not in names:
        raise CheckpointError(f"Classifiers of the family {source_type(config)} are not supported.")
    return names[kind]


def auto_class(config: Any) -> Any:
    """The Auto class that loads the whole model. For some wrappers, `AutoModelForCausalLM` drops the vision tower."""
    if is_classifier(config):
        return transformers.AutoModelForSequenceClassification
    is_causal = config.get_text_config() is config and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    wraps = not is_causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if wraps else transformers.AutoModelForCausalLM


def head_of(model: Any) -> Any:
    """The projection onto the vocabulary, or onto a classifier's labels."""
    return model.get_output_embeddings() or getattr(model, "score", None)


def overflows_fp16(config: Any) -> bool:
    """Whether the family's activations are known to outgrow fp16. vLLM refuses it for most of these."""
    name = config.get_text_config().model_type.removeprefix(MODEL_TYPE_PREFIX)
    return name.removesuffix("_text") in ("gemma2", "gemma3", "gemma4", "glm4", "gpt_oss")


def needs_fp16(config: Any) -> bool:
    """Pythia's attention logits are too large for the few digits of bf16, whose noise a second map magnifies."""
    return source_type(config) == "gpt_neox" and config.dtype == torch.float16


class Layout:
    """The names and sizes of the parts of one model, plain or converted. The model need have no weights."""

    projections = ("q_proj", "k_proj", "v_proj")
    experts = ".experts."  # in the name of each expert's tensors

    def __init__(self, model: Any) -> None:
        self.model = model
        self.family = description_of(model.config)
        if not is_listed(model.config) and (reason := misfit(model)):
            raise CheckpointError(f"The family {source_type(model.config)} is not supported, because {reason}.")
        self._attention = {module.layer_idx: name for name, module in attention_modules(model, self.family).items()}
        self.family = self.heads(self.attending[0]).family
        names = {module: name for name, module in model.named_modules()}
        self.embedding = names[model.get_input_embeddings()] + ".weight"
        self.head = names[head_of(model)] + ".weight"

    @property
    def tied(self) -> bool:
        return self.head in self.model.all_tied_weights_keys

    @property
    def attending(self) -> list[int]:
        """The layers that have attention."""
        return list(self._attention)

    @property
    def differential(self) -> list[int]:
        chosen = getattr(self.model.config, "differential_layers", [])
        return [layer for layer in self.attending if layer in chosen]

    @cached_property
    def stack(self) -> str:
        """The module that lists the language model's layers."""
        layer, name = next(iter(self._attention.items()))
        return name.rpartition(f".{layer}.")[0]

    @property
    def layers(self) -> list[str]:
        return [f"{self.stack}.{index}" for index in range(len(self.model.get_submodule(self.stack)))]

    @property
    def parts(self) -> list[str]:
        """The layers, and each other module that holds weights of its own."""
        owners = {name.rpartition(".")[0] for name in self.model.state_dict() if self.within_layer(name) is None}
        return [*self.layers, *sorted(owners)]

    @property
    def fits_flash(self) -> bool:
        """FlashAttention takes heads of at most 256 numbers, with values of the same size."""
        sizes_fit = all(heads.size == heads.value_size <= 256 for heads in map(self.heads, self.attending))
        return sizes_fit and not self.family.reads_mask and compat.supports_flash(self.model)

    def can_pack(self, length: int) -> bool:
        """Llama 4 scales its queries from some place in the row on, whichever example stands there."""
        config = self.model.config.get_text_config()
        scales_by_place = getattr(config, "attn_temperature_tuning", False) and length >= config.floor_scale
        return self.family.packs and not scales_by_place

    def attention(self, layer: int) -> str:
        return self._attention[layer]

    def module(self, layer: int) -> Any:
        return self.model.get_submodule(self.attention(layer))

    def heads(self, layer: int) -> Heads:
        return Heads.of(self.module(layer), self.family)

    def maps_per_head(self, layer: int) -> float:
        return 1 + 1 / self.module(layer).heads_per_twin if layer in self.differential else 1

    def output(self, layer: int) -> str:
        """The projection that follows the heads."""
        return f"{self.attention(layer)}.{self.family.output}"

    def last_on_queries(self, layer: int) -> str:
        """The last module that the queries pass through: their norm, or else their projection."""
        for name in _QUERY_NORMS:
            if getattr(self.module(layer), name, None) is not None:
                return f"{self.attention(layer)}.{name}"
        return f"{self.attention(layer)}.{self.heads(layer).queries}"

    def cached(self, layer: int) -> tuple[int, int]:
        """How many numbers a plain layer adds to the cache for each token, as keys and as values."""
        module = self.module(layer)
        if getattr(module, "is_kv_shared_layer", False):
            return 0, 0
        if hasattr(module, "expand_kv"):  # latent attention caches what it makes them from
            return module.kv_lora_rank, module.qk_rope_head_dim
        heads = self.heads(layer)
        return heads.groups * heads.size, heads.groups * heads.value_size

    def with_true_mlp_width(self, raw: dict[str, Any]) -> dict[str, Any]:
        """LFM2 rounds the width in its config coarsely. This gives the same model with the width as it is."""
        if not raw.get("block_auto_adjust_ff_dim"):
            return raw
        width = self.model.get_submodule(self.layers[0]).feed_forward.w1.out_features
        return raw | {"block_auto_adjust_ff_dim": False, "intermediate_size": width}

    def within_layer(self, name: str) -> str | None:
        """What follows the layer's number in a name, or `None` for a name outside the layers."""
        if not name.startswith(self.stack + "."):
            return None
        return name.removeprefix(self.stack + ".").partition(".")[2] or None

    def layer_of(self, name: str) -> int | None:
        return int(name.removeprefix(self.stack + ".").partition(".")[0]) if self.within_layer(name) else None

    def in_attention(self, name: str) -> bool:
        return name.startswith(tuple(attention + "." for attention in self._attention.values()))

    def takes_gradients(self, name: str) -> bool:
        """The indexer of sparse attention only chooses keys. DDP would wait for its gradients forever."""
        return ".indexer." not in name

    def in_state_space(self, name: str) -> bool:
        """Whether a module is part of a Mamba block, whose fused kernels read weights directly and bypass adapters."""
        return hasattr(self.model.get_submodule(name.rpartition(".")[0]), "ssm_state_size")

    def in_language_model(self, name: str) -> bool:
        return name.startswith((self.stack.rpartition(".")[0] + ".", self.head.removesuffix("weight")))

    def unbuilt_attention(self, names: Iterable[str]) -> list[str]:
        """Attention modules that the files hold and Transformers does not build, as for multi-token prediction."""
        ending = f".{self.family.output}.weight"
        built = self.model.state_dict()
        return [name.removesuffix(ending) for name in names if name.endswith(ending) and name not in built]

    def module_names(self, stored: Sequence[str]) -> dict[str, str]:
        """For each name in a file, the name under the model's own modules. Files may nest the parts differently.

        Outside attention, names within a layer stay as they are, since Transformers fuses the experts by them.
        """
        names = {}
        for name, renamed in zip(stored, compat.renamed(self.model, stored), strict=True):
            layer = self.layer_of(renamed)
            if layer is not None and not self.in_attention(renamed):
                renamed = f"{self.stack}.{layer}." + f".{name}".partition(f".{layer}.")[2]
            names[name] = renamed
        return names

    def as_stored(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some of the model's tensors in the shapes that its files have, so with fused experts split."""
        stored = compat.as_stored(self.model, state)
        return {name: stored[old] for old, name in self.module_names(list(stored)).items()}

    def with_tied_head(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """A tied checkpoint may store the matrix under either name."""
        stored = tensors.get(self.embedding, tensors.get(self.head))
        if stored is None or not self.tied:
            return tensors
        return {self.embedding: stored, self.head: stored} | tensors
