"""The supported families, and their registration with Transformers' Auto classes and with PEFT."""

import importlib
import pkgutil
from dataclasses import dataclass
from functools import partial
from typing import Any

import transformers
from peft.utils import constants as peft_constants
from peft.utils import transformers_weight_conversion as peft_conversion
from transformers import conversion_mapping

from diffattn import modeling_diff
from diffattn.modeling_diff.diff_attention import DiffAttention
from diffattn.modeling_diff.diff_config import MODEL_TYPE_PREFIX, DiffConfig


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
    patterns = conversion_mapping._MODEL_TO_CONVERSION_PATTERN
    for source_type, family in FAMILIES.items():
        model_type = family.config.model_type
        transformers.AutoConfig.register(model_type, family.config, exist_ok=True)
        for auto_name, model_class in family.config._model_classes.items():
            getattr(transformers, auto_name).register(family.config, model_class, exist_ok=True)

        for name, table in vars(peft_constants).items():  # one table of default targets per PEFT method
            if name.startswith("TRANSFORMERS_MODELS_TO_") and source_type in table:
                table[model_type] = table[source_type]
        default_targets = ["qkv_proj", "q_proj", "k_proj"] if family.attention.fused_qkv else ["q_proj", "v_proj"]
        peft_constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(model_type, default_targets)
        if model_type in patterns:  # PEFT keeps a copy of this table, by which `all-linear` finds fused experts
            peft_conversion._MODEL_TO_CONVERSION_PATTERN[model_type] = patterns[model_type]
    if hasattr(peft_conversion, "_convert_peft_config_moe"):
        peft_conversion._convert_peft_config_moe = partial(
            _keep_default_targets, peft_conversion._convert_peft_config_moe
        )


def _keep_default_targets(convert: Any, peft_config: Any, model: Any) -> None:
    """For models with experts, PEFT 0.22 turns "no targets given" into "no targets", and `LoraConfig()` fails.

    Only our own models take the detour.
    """
    uses_defaults = peft_config.target_modules is None and not peft_config.target_parameters
    if not (uses_defaults and isinstance(model.config, DiffConfig)):
        convert(peft_config, model)
