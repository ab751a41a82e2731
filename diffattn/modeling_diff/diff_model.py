"""Turns a family's own model classes into differential ones, and makes Transformers aware of them."""

import sys
from typing import TYPE_CHECKING, Any, ClassVar

from transformers import AutoModel, conversion_mapping
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .diff_attention import DiffAttention
from .diff_config import MODEL_TYPE_PREFIX, DiffConfig
from .diff_mix import MIX_NAME, Mix

if TYPE_CHECKING:
    from transformers import PreTrainedModel as ModelBase
else:
    ModelBase = object


class DiffPreTrained(ModelBase):
    """What every differential model class changes in its family's."""

    _keep_in_fp32_modules_strict: ClassVar[list[str]] = [MIX_NAME]

    def _init_weights(self, module: Any) -> None:
        super()._init_weights(module)
        if isinstance(module, Mix):
            module.reset(retrofit=False)  # leaves alone every tensor that was loaded

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        # Transformers answers by reading the source file of the class, and the experts are in the family's.
        stock: Any = next(base for base in cls.__mro__ if base.__module__.startswith("transformers.models."))
        return stock._can_set_experts_implementation()

    def _get_static_cache_init_shape(self) -> Any:
        # A cache made ahead of time has one width for K and V. `None` lets it take both from the first tokens.
        return None if self.config.variant.splits_keys else super()._get_static_cache_init_shape()

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        if self.config.variant.splits_keys:
            raise NotImplementedError(
                f"A paged cache cannot hold the two keys of the {self.config.diff_variant} variant. "
                "Use `generate`, or serve the result of `diffattn export`."
            )
        return super().init_continuous_batching(*args, **kwargs)


class DiffBackbone(DiffPreTrained):
    """Mixin that goes before a family's base model, and swaps the attention of the chosen layers."""

    attention_class: ClassVar[type[DiffAttention]]

    def post_init(self) -> None:
        self.config.check_diff_settings()
        for index in self.config.differential_layers:
            self.layers[index].self_attn = self.attention_class(self.config, index)
        super().post_init()
        self.tp_plan.update(self._twin_tp_plan())

    def _twin_tp_plan(self) -> dict[str, str]:
        """Cut the second group like the first, so that a head and its twin share a rank."""
        prefix = "layers.*.self_attn."
        if self.tp_plan.get(prefix + "q_proj") != "colwise":
            # The family gathers all heads on every rank (a fused QKV, a norm over all heads).
            style, mix_plan = "colwise_gather_output", {}
        else:
            style, mix_plan = "colwise", self.config.variant.mix.tp_plan
        plan = {f"{prefix}twin.{name}": style for name in self.config.variant.twins}
        return plan | {prefix + MIX_NAME + name: style for name, style in mix_plan.items()}


class DiffHead(DiffPreTrained):
    """Mixin that goes before a family's model with a head, and puts the differential backbone under it."""

    def post_init(self) -> None:
        backbone = self.config._model_classes["AutoModel"]
        if not isinstance(self.model, backbone):
            self.model: Any = None  # frees the plain backbone first, and keeps its place among the modules
            self.model = backbone(self.config)
        super().post_init()


def declare_family(config: type[DiffConfig], attention: type[DiffAttention], backbone: Any, causal_lm: Any) -> None:
    """Define a family's model classes in the module of its config, from the family's own `backbone` and `causal_lm`.

    For Llama they are `DiffLlamaModel`, `DiffLlamaForCausalLM`, `DiffLlamaForSequenceClassification` and
    `DiffLlamaForTokenClassification`. The new `model_type` is entered in the tables where its source's stands.
    """
    stem, base = "Diff" + backbone.__name__.removesuffix("Model"), backbone.__base__

    def define(name: str, *bases: type, **attributes: Any) -> Any:
        model_class: Any = type(name, bases, {"__module__": config.__module__, **attributes})
        model_class.config_class = config
        setattr(sys.modules[config.__module__], name, model_class)
        return model_class

    config._model_classes = classes = {
        "AutoModel": define(f"{stem}Model", DiffBackbone, backbone, attention_class=attention),
        "AutoModelForCausalLM": define(f"Diff{causal_lm.__name__}", DiffHead, causal_lm),
    }
    for head in (GenericForSequenceClassification, GenericForTokenClassification):
        task = head.__name__.removeprefix("Generic")
        classes[f"AutoModel{task}"] = define(stem + task, DiffHead, head, base)
    AutoModel.register(config, classes["AutoModel"], exist_ok=True)  # the classifiers build their backbone through it
    # Without this, `Trainer` would not shift the labels under label smoothing.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type] = classes["AutoModelForCausalLM"].__name__

    # Experts are stored one by one and fused on loading, by rules that are looked up by `model_type`.
    source_type = config.model_type.removeprefix(MODEL_TYPE_PREFIX)
    if (rules := conversion_mapping.get_checkpoint_conversion_mapping(source_type)) is not None:
        conversion_mapping.register_checkpoint_conversion_mapping(config.model_type, rules, overwrite=True)
        # Only PEFT's `all-linear` reads this private table, so the model must still load if it goes away.
        patterns = getattr(conversion_mapping, "_MODEL_TO_CONVERSION_PATTERN", {})
        patterns[config.model_type] = patterns.get(source_type, source_type)
