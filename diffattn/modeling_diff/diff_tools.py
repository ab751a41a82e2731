"""Gives a converted model its source's treatment in the tools that choose by `model_type`.

Each tool is seen to when it is imported, or at once if it has been. One that has changed only loses this help.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .diff_attention import View
from .diff_families import FAMILIES, MODEL_TYPE_PREFIX, Family, source_type

_SOURCE_TYPES: list[str] = []


def _copy_entries(module: ModuleType, prefix: str, source: str) -> None:
    """In the module's tables whose names begin with `prefix`. A key is one type, or a tuple of them."""
    ours = MODEL_TYPE_PREFIX + source
    for table in [table for name, table in vars(module).items() if name.startswith(prefix) and isinstance(table, dict)]:
        for key in [key for key in table if key == source or (isinstance(key, tuple) and source in key)]:
            table[ours if key == source else (ours,)] = table[key]


def _default_targets(module: ModuleType, source: str) -> None:
    _copy_entries(module, "TRANSFORMERS_MODELS_TO_", source)
    family = FAMILIES.get(source, Family())
    first = [family.queries, "k_proj"] if family.fused in ("blocks", "heads") else [family.queries, "v_proj"]
    for_lora = getattr(module, "TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING", {})
    for_lora.setdefault(MODEL_TYPE_PREFIX + source, sorted({"q_proj", *first}))


def _fused_experts(module: ModuleType, source: str) -> None:
    """By this table `all-linear` finds them."""
    patterns = getattr(module, "_MODEL_TO_CONVERSION_PATTERN", {})
    patterns[MODEL_TYPE_PREFIX + source] = patterns.get(source, source)


def _state_space_guard(module: ModuleType, source: str) -> None:
    """PEFT refuses an adapter that a Mamba layer's fused kernel would bypass."""
    usual = getattr(module, "_check_lora_target_modules_mamba", None)
    if usual is None or usual.__module__ == __name__:
        return

    def check(peft_config: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if str(getattr(getattr(model, "config", None), "model_type", "")).startswith(MODEL_TYPE_PREFIX):
            model = View(model, {"config": View(model.config, {"model_type": source_type(model.config)})})
        return usual(peft_config, model, *args, **kwargs)

    vars(module)["_check_lora_target_modules_mamba"] = check


def _tables(prefix: str) -> Callable[[ModuleType, str], None]:
    return lambda module, source: _copy_entries(module, prefix, source)


_TOOLS = {
    "peft.utils.constants": _default_targets,
    "peft.utils.transformers_weight_conversion": _fused_experts,
    "peft.tuners.tuners_utils": _state_space_guard,
    "peft.tuners.adaption_prompt.config": _tables("TRANSFORMERS_MODEL_CONFIG"),
    "transformers.cli.serving.utils": _tables("_RESPONSE_TEMPLATE_FALLBACKS"),
    "transformers.integrations.awq": _tables("AWQ_SCALES_MAPPINGS"),
    # Its patches are of norms, MLPs, RoPE and the loss, and leave attention to the model.
    "liger_kernel.transformers.monkey_patch": _tables("MODEL_TYPE_TO_APPLY_LIGER_FN"),
}


class _OnImport:
    """`Trainer` imports Liger only after the model is loaded, and to import it sooner would cost every user seconds."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _TOOLS:
            return None
        later = sys.meta_path[sys.meta_path.index(_OnImport) + 1 :]  # another copy of this file may be among them
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is None:
            return None
        usual = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            usual(module)
            for source in _SOURCE_TYPES:
                _TOOLS[name](module, source)

        spec.loader = View(spec.loader, {"exec_module": exec_module})
        return spec


def introduce(source: str) -> None:
    if not _SOURCE_TYPES:
        sys.meta_path.insert(0, _OnImport)
    _SOURCE_TYPES.append(source)
    for name, see_to in _TOOLS.items():
        if name in sys.modules:
            see_to(sys.modules[name], source)
