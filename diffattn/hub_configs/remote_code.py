"""The modeling files that are copied beside a model, so that it loads without the package."""

import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from diffattn.modeling_diff.diff_config import DiffConfig


def remote_code(config: Any) -> list[Path]:
    """The modeling files that this release copies into a model with this config."""
    if not isinstance(config, DiffConfig):
        return []
    entry = inspect.getfile(type(config))
    return sorted(map(Path, {entry, *get_relative_import_files(entry)}))


def modeling_files(names: Iterable[str]) -> set[str]:
    """Those of `names` that are modeling files of this or an earlier release."""
    current = {path.name for path in Path(inspect.getfile(DiffConfig)).parent.glob("*diff_*.py")}
    return (current | {"diff_hub.py"}) & set(names)
