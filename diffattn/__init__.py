"""Differential attention for existing Hugging Face language models.

Importing this package registers its models with Transformers' Auto classes. The names in `__all__` are the public
interface, and so are each family's classes, such as `DiffLlamaForCausalLM`. The modules are not.
"""

from typing import Any

from diffattn.commands.evaluate import evaluate
from diffattn.commands.finetune import finetune
from diffattn.commands.pretrain import pretrain
from diffattn.commands.retrofit import retrofit
from diffattn.conversion.collapsing.pipeline import collapse
from diffattn.conversion.conversion import convert
from diffattn.conversion.exporting import export
from diffattn.conversion.in_memory import convert_model
from diffattn.conversion.inspection import inspect
from diffattn.core import compat as _compat
from diffattn.core import families as _families
from diffattn.errors import (
    CheckpointError,
    DataError,
    DiffAttnError,
    HubError,
    OutputError,
    SettingsError,
    TrainingError,
    VerificationError,
)
from diffattn.evaluation.maps.reading import attention_maps
from diffattn.evaluation.maps.second_map import second_map
from diffattn.evaluation.maps.viewing import view
from diffattn.finetuning.equal_steps import EqualSteps, equal_steps
from diffattn.hub_configs.pushing import push
from diffattn.hub_configs.stale_weights import commit_without_stale_weights as _commit
from diffattn.modeling_diff import modeling_diff as _modeling
from diffattn.modeling_diff.diff_config import architecture_alias as _alias
from diffattn.modeling_diff.diff_model import DiffPreTrained as _DiffPreTrained
from diffattn.planning.matching import matched_lora
from diffattn.version import __version__

_families.register()
_compat.route_uploads(_DiffPreTrained, _commit)
# `DiffLlamaForCausalLM`, `DiffAttnLlamaConfig` and their like, also by the name under which `config.json` lists them.
_CLASSES = {spelling: name for name in _modeling.EVERY_CLASS for spelling in (_alias(name), name)}

__all__ = [
    "CheckpointError",
    "DataError",
    "DiffAttnError",
    "EqualSteps",
    "HubError",
    "OutputError",
    "SettingsError",
    "TrainingError",
    "VerificationError",
    "__version__",
    "attention_maps",
    "collapse",
    "convert",
    "convert_model",
    "equal_steps",
    "evaluate",
    "export",
    "finetune",
    "inspect",
    "matched_lora",
    "pretrain",
    "push",
    "retrofit",
    "second_map",
    "view",
]


def __getattr__(name: str) -> Any:
    if name not in _CLASSES:
        raise AttributeError(f"module 'diffattn' has no attribute {name!r}")
    return getattr(_modeling, _CLASSES[name])
