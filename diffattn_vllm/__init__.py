"""The entry point by which vLLM finds converted models.

vLLM runs it for every model and in each of its processes. So it only enters names in tables, and diffattn itself is
imported when one of them is asked for.
"""

import logging
from importlib import import_module
from typing import Any

_MODELS = "diffattn.serving.vllm_models"


class _Configs(dict):
    """Transformers' table of added configs. Importing diffattn enters its own."""

    def __contains__(self, key: object) -> bool:
        if isinstance(key, str) and key.startswith("diffattn_") and not super().__contains__(key):
            import_module("diffattn")
            return key in import_module("transformers").CONFIG_MAPPING._extra_content
        return super().__contains__(key)


def register() -> None:
    """A change in vLLM or in Transformers must not keep other models from starting."""
    try:
        _register()
    except (AttributeError, ImportError, TypeError) as error:
        logging.getLogger(__name__).warning("Converted models cannot be served until diffattn is upgraded: %s", error)


def _register() -> None:
    from transformers import CONFIG_MAPPING
    from transformers.models.auto import modeling_auto as auto
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

    class Checked(VerifyAndUpdateConfig):
        @staticmethod
        def verify_and_update_config(vllm_config: Any) -> None:
            import_module("diffattn.serving.vllm_support").require_servable(vllm_config)

    if type(CONFIG_MAPPING._extra_content) is dict:  # or else diffattn is imported already
        CONFIG_MAPPING._extra_content = _Configs(CONFIG_MAPPING._extra_content)
    for model, classes in (
        ("DiffAttnForCausalLM", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        ("DiffAttnMultiModalForCausalLM", auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
    ):
        for name in classes.values():
            ModelRegistry.register_model(f"DiffAttn{name}", f"{_MODELS}:{model}")
            MODELS_CONFIG_MAP[f"DiffAttn{name}"] = Checked
