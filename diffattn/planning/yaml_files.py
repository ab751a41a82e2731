"""Reads a YAML file of settings. Every value stays the text that was written, until its setting's type reads it."""

from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import yaml

from diffattn.core.limits import MAX_YAML_CHARS, check_yaml
from diffattn.data.files import open_text, require_text
from diffattn.errors import SettingsError


class _TextLoader(yaml.SafeLoader):
    """YAML itself would take `1.10` for 1.1, and `no` for false."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, count in Counter(str(key.value).replace("-", "_") for key, _ in node.value).items():
            if count > 1:  # YAML would silently take the last
                raise ValueError(f"it sets `{key}` twice. Remove one.")
        return super().construct_mapping(node, deep)


def read_settings(path: Path) -> dict[str, Any]:
    with open_text(path) as stream:
        text = require_text(stream.read(MAX_YAML_CHARS + 1), path, 1)
    try:
        check_yaml(text)
        settings = yaml.load(text, _TextLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise SettingsError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise SettingsError(f"{path} must hold lines of the form `setting: value`.")
    return {str(key).replace("-", "_"): value for key, value in settings.items()}
