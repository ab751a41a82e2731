"""Reads the settings of a fine-tuning run. A flag beats the recipe file, which beats the default."""

import difflib
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from diffattn.core.limits import MAX_YAML_CHARS, check_yaml
from diffattn.data.files import open_text, require_text
from diffattn.errors import SettingsError
from diffattn.weights.recipe import SETTINGS, Recipe
from diffattn_settings.values import parse

RECIPES = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}


# A card or a result spells out every setting that its release has, and each release has at least this many. A recipe
# so long counts as a copy of one, so its settings that have no effect are not refused.
_SETTINGS_IN_A_RECORD = 32

Origin = Literal["file", "flag", "record"]


@dataclass(frozen=True)
class Request:
    """A recipe as the user gave it, and where each setting that was spelled out came from."""

    recipe: Recipe
    given: dict[str, Origin]


def read_request(recipe: str | os.PathLike[str] | None, overrides: dict[str, Any]) -> Request:
    """`recipe` is a packaged name or a YAML file, which may start from a packaged one with `extends: NAME`."""
    name = None if recipe is None else os.fspath(recipe)
    from_file = {} if name is None else _read_with_base(name)
    flags = {key: value for key, value in overrides.items() if value is not None}
    values = {}
    for key, value in (from_file | flags).items():
        values[key] = _parse_setting(key, value, where="" if key in flags else f" in {name}")
    given = dict.fromkeys(from_file, _origin(from_file, "file")) | dict.fromkeys(flags, _origin(overrides, "flag"))
    return Request(Recipe(**values), given)


def _origin(settings: dict[str, Any], otherwise: Origin) -> Origin:
    return "record" if len(settings) >= _SETTINGS_IN_A_RECORD else otherwise


def _parse_setting(key: str, value: Any, where: str) -> Any:
    if key not in SETTINGS:
        near = difflib.get_close_matches(key, SETTINGS, n=1)
        cure = f"Did you mean `{near[0]}`?" if near else f"The settings are {', '.join(SETTINGS)}."
        raise SettingsError(f"There is no setting `{key}`{where}. {cure}")
    if value is None and SETTINGS[key].default is None:
        return None
    try:
        return parse(value, SETTINGS[key].type)
    except ValueError as error:
        raise SettingsError(f"`{key}`{where} is {value!r:.80}, but {error}.") from None


def _read_with_base(name: str) -> dict[str, Any]:
    settings = _read(RECIPES.get(name) or Path(name).expanduser())
    base = settings.pop("extends", None)
    if base is None:
        return settings
    if str(base) not in RECIPES:
        raise SettingsError(f"`extends` in {name} must be one of {', '.join(RECIPES)}, not {base!r}.")
    return _read(RECIPES[base]) | settings


def _read(path: Path) -> dict[str, Any]:
    if not os.path.isfile(path):
        raise SettingsError(f"There is no recipe {path}. Give a YAML file or one of {', '.join(RECIPES)}.")
    return read_settings(path)


def read_settings(path: Path) -> dict[str, Any]:
    with open_text(path) as stream:
        text = require_text(stream.read(MAX_YAML_CHARS + 1), path, 1)
    try:
        check_yaml(text)
        node = yaml.compose(text, yaml.SafeLoader)
        settings = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise SettingsError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if node is None or not isinstance(settings, dict):
        raise SettingsError(f"{path} must hold lines of the form `setting: value`.")
    keys = Counter(str(key.value).replace("-", "_") for key, _ in node.value)
    for key, count in keys.items():
        if count > 1:  # YAML would silently take the last
            raise SettingsError(f"{path} sets `{key}` twice. Remove one.")
    return {str(key).replace("-", "_"): value for key, value in settings.items()}
