"""What a differential model class changes in its family's."""

import os
import re
from typing import TYPE_CHECKING, Any, ClassVar

from .diff_adapters import for_twins
from .diff_attention import DiffAttention, differential_class
from .diff_families import family_of
from .diff_heads import Heads, attention_modules
from .diff_mix import MIX_NAME, TWIN_NAME, Mix

if TYPE_CHECKING:
    from transformers import PreTrainedModel as ModelBase
else:
    ModelBase = object


class DiffPreTrained(ModelBase):
    """Mixin that goes before any of a family's model classes."""

    stock_backbone: ClassVar[type]

    def post_init(self) -> None:
        self.config.check_diff_settings()
        for name in [name for name, child in self.named_children() if type(child) is self.stock_backbone]:
            setattr(self, name, None)  # frees the plain backbone first, and keeps its place among the modules
            setattr(self, name, self.config.model_classes()["AutoModel"](self.config))
        converted = self.add_second_groups()
        self._keep_in_fp32_modules_strict: Any = [*(self._keep_in_fp32_modules_strict or ()), MIX_NAME]
        super().post_init()
        for name, attention in converted.items():
            self.tp_plan.update(self._twin_tp_plan(re.sub(r"\.\d+\.", ".*.", name + "."), attention.heads))

    def add_second_groups(self) -> dict[str, DiffAttention]:
        """Make the attention of the chosen layers differential, in place. Returns those modules by name."""
        layers = self.config.differential_layers
        chosen = {name: module for name, module in attention_modules(self).items() if module.layer_idx in layers}
        if not chosen:
            raise ValueError(f"`diff_layers` must include a layer that has attention, and {layers} do not.")
        for attention in chosen.values():
            if not isinstance(attention, DiffAttention):
                attention.__class__ = differential_class(attention.__class__)
                attention.add_second_group(Heads.of(attention, family_of(self.config)), self.config)
        return chosen

    def _twin_tp_plan(self, prefix: str, heads: Heads) -> dict[str, str]:
        """Cut the second group like the first, so that a head and its twin share a rank."""
        if prefix + heads.queries not in self.tp_plan:
            return {}
        # Some families gather all heads on every rank, for a fused QKV or a norm over all heads.
        gathers = self.tp_plan[prefix + heads.queries] != "colwise"
        style = "colwise_gather_output" if gathers else "colwise"
        plan = {f"{prefix}{TWIN_NAME}.{name}": style for name in self.config.variant.twins(heads)}
        if not gathers:
            plan |= {prefix + MIX_NAME + name: style for name, style in self.config.variant.mix.tp_plan.items()}
        return plan

    def initialize_weights(self) -> None:
        if self.config.get_text_config() is not self.config:  # a wrapper's language model knows nothing of `Mix`
            for module in self.modules():
                if isinstance(module, Mix):
                    self._init_weights(module)
        super().initialize_weights()

    def _init_weights(self, module: Any) -> None:
        super()._init_weights(module)
        if isinstance(module, Mix):
            module.reset(retrofit=False)  # leaves alone every tensor that was loaded

    def train(self, mode: bool = True) -> Any:
        """Beside quantized weights, TRL casts all that it trains to bf16, in which λ and the gain would never move.

        An engine that shards the model keeps fp32 copies of its own, and needs one dtype for all.
        """
        engines = (os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true" for name in ("FSDP", "DEEPSPEED"))
        if mode and getattr(self, "is_quantized", False) and not any(engines):
            for name, parameter in self.named_parameters():
                is_rounded = MIX_NAME in name and parameter.requires_grad and parameter.element_size() < 4
                if is_rounded and parameter.nbytes == parameter.untyped_storage().nbytes():  # and in no engine's buffer
                    parameter.data = parameter.data.float()
        return super().train(mode)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        if hasattr(self, "peft_config"):
            state.update(for_twins(self, state, prefix))  # The modules within are loaded from it afterwards.
        super()._load_from_state_dict(state, prefix, *args)

    def load_adapter(self, *args: Any, **kwargs: Any) -> Any:
        """Transformers' own way to load one does not go through `load_state_dict`."""
        report = super().load_adapter(*args, **kwargs)
        missing = getattr(report, "missing_keys", ())
        loaded = {name: tensor for name, tensor in self.state_dict().items() if name not in missing}
        self.load_state_dict(for_twins(self, loaded), strict=False)
        return report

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
