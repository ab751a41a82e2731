"""Differential attention for existing Hugging Face language models.

Importing this package registers its models with Transformers' Auto classes. The names in `__all__` are the public
interface; the modules are not.
"""

import sys as _sys
from typing import Any

from diffattn import compat as _compat
from diffattn import families as _families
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
from diffattn.hub_configs.stale_weights import commit_without_stale_weights as _commit
from diffattn.maps import attention_maps
from diffattn.modeling_diff import modeling_diff as _modeling
from diffattn.modeling_diff.diff_config import architecture_alias as _alias
from diffattn.modeling_diff.diff_model import DiffPreTrained as _DiffPreTrained
from diffattn.scaling import second_map
from diffattn.stages.collapse import collapse
from diffattn.stages.convert.conversion import convert
from diffattn.stages.convert.exporting import export
from diffattn.stages.convert.in_memory import convert_model
from diffattn.stages.convert.inspection import inspect
from diffattn.stages.evaluate.pipeline import evaluate
from diffattn.stages.finetune.pipeline import finetune
from diffattn.stages.pretrain.pipeline import pretrain
from diffattn.stages.push import push
from diffattn.stages.retrofit import retrofit
from diffattn.stages.view.pipeline import view
from diffattn.version import __version__

_families.register()
_compat.route_uploads(_DiffPreTrained, _commit)
# A result that an earlier release pickled names its class without `stages`, as in `diffattn.finetune.result`.
_sys.modules.update(
    {n.replace(".stages.", "."): m for n, m in _sys.modules.items() if n.startswith("diffattn.stages.")}
)
# `DiffLlamaForCausalLM`, `DiffAttnLlamaConfig` and their like, also by the name under which `config.json` lists them.
_CLASSES = {spelling: name for name in _modeling.CLASSES for spelling in (_alias(name), name)}

__all__ = [
    "CheckpointError",
    "DataError",
    "DiffAttnError",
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
    "evaluate",
    "export",
    "finetune",
    "inspect",
    "pretrain",
    "push",
    "retrofit",
    "second_map",
    "view",
]
__all__.extend(_modeling.CLASSES)


def __getattr__(name: str) -> Any:
    if name not in _CLASSES:
        raise AttributeError(f"module 'diffattn' has no attribute {name!r}")
    return getattr(_modeling, _CLASSES[name])


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
