"""The modeling files that are copied beside a model, so that it loads without the package."""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from diffattn.modeling_diff.diff_config import DiffConfig

_MODELING_FILE = (
    r"diff_(adapters|attention|cache|config|families|heads|hub|mix|model|tools)\.py|modeling_diff(_\w+)?\.py"
)


def remote_code(config: Any) -> list[Path]:
    """The modeling files that this release copies into a model with this config."""
    if not isinstance(config, DiffConfig):
        return []
    entry = inspect.getfile(type(config))
    return sorted(map(Path, {entry, *get_relative_import_files(entry)}))


def modeling_files(names: Iterable[str]) -> set[str]:
    """Those of `names` that are modeling files, whichever release wrote them."""
    return {name for name in names if re.fullmatch(_MODELING_FILE, name)}
