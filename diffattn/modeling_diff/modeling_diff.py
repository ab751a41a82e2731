"""Every family's classes. Each is made from the family's own, the first time that it is asked for.

For Llama they are `DiffAttnLlamaConfig`, `DiffLlamaModel`, `DiffLlamaForCausalLM`,
`DiffLlamaForSequenceClassification` and `DiffLlamaForTokenClassification`.
"""

# Older Transformers copy only the files that this one imports itself, so it names them all.
# ruff: noqa: F401
from functools import cache, partial
from typing import Any

import transformers

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 16):  # before the imports that would fail
    raise ImportError(f"This model needs Transformers 5.16 or later, and {transformers.__version__} is installed.")

from transformers import conversion_mapping, modeling_layers
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from .diff_adapters import for_twins
from .diff_attention import DiffAttention
from .diff_cache import appended
from .diff_config import DiffConfig, architecture_alias
from .diff_families import FAMILIES, MODEL_TYPE_PREFIX
from .diff_heads import Heads
from .diff_mix import Mix
from .diff_model import DiffPreTrained
from .diff_tools import introduce


def stock_names(source_type: str) -> dict[str, str]:
    """The name of a family's own class for each Auto class. It imports nothing."""
    backbone = auto.MODEL_MAPPING_NAMES[source_type]
    names = {"AutoConfig": CONFIG_MAPPING_NAMES[source_type], "AutoModel": backbone}
    if source_type in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        whole = auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[source_type]
        return names | {"AutoModelForImageTextToText": whole, "AutoModelForCausalLM": whole}
    tasks = ("ForSequenceClassification", "ForTokenClassification")
    names["AutoModelForCausalLM"] = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[source_type]
    return names | {f"AutoModel{task}": backbone.removesuffix("Model") + task for task in tasks}


def _our_name(stock_name: str) -> str:
    return ("DiffAttn" if stock_name.endswith("Config") else "Diff") + stock_name


def classes_of(families: list[str]) -> dict[str, tuple[str, str]]:
    """By each class's name, its family and its Auto class."""
    return {_our_name(name): (family, kind) for family in families for kind, name in stock_names(family).items()}


_GENERATING = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
INSTALLED = [source_type for source_type in FAMILIES if source_type in CONFIG_MAPPING_NAMES]
UNLISTED = sorted(_GENERATING.keys() & auto.MODEL_MAPPING_NAMES.keys() & CONFIG_MAPPING_NAMES.keys() - FAMILIES.keys())
CLASSES = classes_of(INSTALLED)
EVERY_CLASS = classes_of(UNLISTED[::-1]) | CLASSES


def __getattr__(name: str) -> Any:
    if name not in EVERY_CLASS:
        raise AttributeError(f"There is no class {name}. A family may need a later version of Transformers.")
    source_type, kind = EVERY_CLASS[name]
    return {"AutoConfig": config_class(source_type), **model_classes(source_type)}[kind]


@cache
def config_class(source_type: str) -> Any:
    stock = transformers.CONFIG_MAPPING[source_type]
    attributes = {
        "model_type": MODEL_TYPE_PREFIX + source_type,
        "model_classes": staticmethod(partial(model_classes, source_type)),
    }
    if source_type not in FAMILIES or not FAMILIES[source_type].splits_keys:
        # Transformers 5.17 would try the default variant, which may be refused here.
        attributes["has_no_defaults_at_init"] = True
    if FAMILIES.get(source_type, FAMILIES["llama"]).multiplies_logits:  # TRL and vLLM read this first
        attributes["logit_scale"] = property(lambda config: config.logits_scaling)
    introduce(source_type)
    return type(_our_name(stock.__name__), (DiffConfig, stock), {"__module__": __name__, **attributes})


@cache
def model_classes(source_type: str) -> dict[str, Any]:
    """A family's model classes by Auto class. They are entered in Transformers' tables, beside their source's."""
    config = config_class(source_type)
    names = stock_names(source_type)
    del names["AutoConfig"]
    backbone = getattr(transformers, names["AutoModel"])
    attributes = {"__module__": __name__, "stock_backbone": backbone}
    # A head of the user's own subclasses the backbone's base, as it would in the family.
    base: Any = type(_our_name(_base_of(backbone).__name__), (DiffPreTrained, _base_of(backbone)), attributes)
    base.config_class = config
    by_name: dict[str, Any] = {}  # one class can serve two Auto classes
    for kind, name in names.items():
        if name not in by_name:
            first = base if kind == "AutoModel" else DiffPreTrained
            by_name[name] = type(_our_name(name), (first, *_stock_bases(kind, name, backbone)), attributes)
            by_name[name].config_class = config
            for ours in (_our_name(name), architecture_alias(_our_name(name))):  # vLLM goes by the config's name
                _copy_weight_rules(name, ours)
        getattr(transformers, kind).register(config, by_name[name], exist_ok=True)
    classes = {kind: by_name[name] for kind, name in names.items()}
    # Without this, `Trainer` would not shift the labels under label smoothing.
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type] = classes["AutoModelForCausalLM"].__name__
    if _copy_weight_rules(source_type, config.model_type):
        # Only PEFT's `all-linear` reads this private table, so the model must still load if it goes away.
        patterns = getattr(conversion_mapping, "_MODEL_TO_CONVERSION_PATTERN", {})
        patterns[config.model_type] = patterns.get(source_type, source_type)
    return classes


def _stock_bases(kind: str, name: str, backbone: type) -> tuple[type, ...]:
    """A classifier that the family lacks is made from Transformers' generic one."""
    if hasattr(transformers, name):
        return (getattr(transformers, name),)
    return getattr(modeling_layers, kind.replace("AutoModel", "Generic")), _base_of(backbone)


def _base_of(backbone: type) -> type:
    return next(cls for cls in backbone.__mro__ if cls.__name__.endswith("PreTrainedModel"))


def _copy_weight_rules(source: str, ours: str) -> bool:
    """Tensors are renamed and experts are fused on loading, by rules that go by `model_type` or by class name."""
    rules = conversion_mapping.get_checkpoint_conversion_mapping(source)
    if rules is not None:
        conversion_mapping.register_checkpoint_conversion_mapping(ours, rules, overwrite=True)
    return rules is not None
