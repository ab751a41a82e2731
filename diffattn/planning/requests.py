"""Reads the settings of a fine-tuning run. A flag beats the recipe file, which beats the default."""

import difflib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from diffattn.errors import SettingsError
from diffattn.planning.yaml_files import read_settings
from diffattn.weights.recipe import SETTINGS, Recipe
from diffattn_settings.values import parse

RECIPES = {path.stem: path for path in sorted((Path(__file__).parent / "recipes").glob("*.yaml"))}


Place = Literal["file", "flag", "arm"]


@dataclass(frozen=True)
class Request:
    """A recipe as the user gave it, and where each setting that was spelled out came from."""

    recipe: Recipe
    given: dict[str, Place]


def read_request(
    recipe: str | os.PathLike[str] | None, overrides: dict[str, Any], of_arm: dict[str, Any] | None = None
) -> Request:
    """`recipe` is a packaged name or a YAML file, which may start from a packaged one with `extends: NAME`."""
    name = None if recipe is None else os.fspath(recipe)
    from_file = {} if name is None else _read_with_base(name)
    flags = {key: value for key, value in overrides.items() if value is not None}
    if overrides.keys() >= SETTINGS.keys():  # the whole recipe of a result, which serves as a file would
        from_file, flags = from_file | flags, {}
    places: dict[Place, dict[str, Any]] = {"file": from_file, "flag": flags, "arm": of_arm or {}}
    where = {"file": f" in {name}" if name else "", "flag": "", "arm": " in `arms`"}
    given = {key: place for place, settings in places.items() for key in settings}
    values = {key: _parse_setting(key, places[place][key], where[place]) for key, place in given.items()}
    return Request(Recipe(**values), {key: place for key, place in given.items() if values[key] is not None})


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
