"""Reads the settings of a fine-tuning run. A flag beats the recipe file, which beats the default."""

import difflib
import os
from collections import Counter
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import torch
import yaml

from diffattn.core.limits import MAX_YAML_CHARS, check_yaml
from diffattn.data.files import open_text, require_text
from diffattn.devices.hardware import DTYPES
from diffattn.errors import SettingsError
from diffattn_settings.recipe import RecipeSettings
from diffattn_settings.values import parse

RECIPES = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}


class Recipe(RecipeSettings):
    @property
    def dtype(self) -> torch.dtype:
        return DTYPES.get(self.precision, torch.float32)

    def or_saved(self, defaults: dict[str, Any]) -> "Recipe":
        """A run that goes on keeps the defaults that it began with, since they differ among machines and releases."""
        if self.seq_len is not None:  # then `pack_len` follows it
            defaults = defaults | {"pack_len": None}
        return replace(self, **{k: v for k, v in defaults.items() if k in SETTINGS and getattr(self, k) is None})

    def outcome_settings(self) -> dict[str, Any]:
        """The settings that decide the trained weights, and so may not change on resuming."""
        return {name: getattr(self, name) for name, found in SETTINGS.items() if not found.metadata.get("may_change")}


# A card or a result spells out every setting, used or not. In the first release there were this many.
_SETTINGS_IN_A_RECORD = 32
SETTINGS = {setting.name: setting for setting in fields(Recipe)}


@dataclass(frozen=True)
class Request:
    """A recipe as the user gave it, and where each setting that was spelled out came from."""

    recipe: Recipe
    given: dict[str, Literal["file", "flag", "record"]]


def read_request(recipe: str | os.PathLike[str] | None, overrides: dict[str, Any]) -> Request:
    """`recipe` is a packaged name or a YAML file, which may start from a packaged one with `extends: NAME`."""
    name = None if recipe is None else os.fspath(recipe)
    settings = {} if name is None else _read(RECIPES.get(name) or Path(name).expanduser())
    if (base := settings.pop("extends", None)) is not None:
        if str(base) not in RECIPES:
            raise SettingsError(f"`extends` in {name} must be one of {', '.join(RECIPES)}, not {base!r}.")
        settings = _read(RECIPES[base]) | settings
    given: dict[str, Any] = dict.fromkeys(settings, "record" if len(settings) >= _SETTINGS_IN_A_RECORD else "file")
    origin = "record" if len(overrides) >= _SETTINGS_IN_A_RECORD else "flag"
    overrides = {key: value for key, value in overrides.items() if value is not None}
    values: dict[str, Any] = {}
    for key, value in (settings | overrides).items():
        where = "" if key in overrides else f" in {name}"
        if key not in SETTINGS:
            near = difflib.get_close_matches(key, SETTINGS, n=1)
            cure = f"Did you mean `{near[0]}`?" if near else f"The settings are {', '.join(SETTINGS)}."
            raise SettingsError(f"There is no setting `{key}`{where}. {cure}")
        try:
            values[key] = None if value is SETTINGS[key].default is None else parse(value, SETTINGS[key].type)
        except ValueError as error:
            raise SettingsError(f"`{key}`{where} is {value!r:.80}, but {error}.") from None
    given.update(dict.fromkeys(overrides, origin))
    return Request(Recipe(**values), given)


def _read(path: Path) -> dict[str, Any]:
    if not os.path.isfile(path):
        raise SettingsError(f"There is no recipe {path}. Give a YAML file or one of {', '.join(RECIPES)}.")
    if path in RECIPES.values():
        return yaml.safe_load(path.read_text("utf-8"))
    with open_text(path) as stream:
        text = require_text(stream.read(MAX_YAML_CHARS + 1), path, 1)
    try:
        check_yaml(text)
        node, settings = yaml.compose(text, yaml.SafeLoader), yaml.safe_load(text)
    except (yaml.YAMLError, ValueError) as error:
        raise SettingsError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if node is None or not isinstance(settings, dict):
        raise SettingsError(f"{path} must hold lines of the form `setting: value`.")
    keys = Counter(str(key.value).replace("-", "_") for key, _ in node.value)
    if twice := next((key for key in keys if keys[key] > 1), None):  # YAML would silently take the last
        raise SettingsError(f"{path} sets `{twice}` twice. Remove one.")
    return {str(key).replace("-", "_"): value for key, value in settings.items()}
