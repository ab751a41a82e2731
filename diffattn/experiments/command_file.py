"""A whole command as a YAML file, whose keys are the keywords of its function."""

import functools
import os
from collections.abc import Callable
from dataclasses import MISSING, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml

from diffattn.errors import SettingsError
from diffattn.finetuning.planning import data_names
from diffattn.finetuning.recipe import read_settings
from diffattn_settings.commands import Comparing
from diffattn_settings.declaring import settings_of
from diffattn_settings.values import parse, plain_type

COMMAND_FILE = "command.yaml"
_NOT_REPEATED = ("overwrite", "push_to_hub", "public", "private")

F = TypeVar("F", bound=Callable[..., Any])


def with_file(declared: Any, path: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the file at `path`, if there is one, with those that were `given` on top."""
    if path is not None and not os.path.isfile(os.path.expanduser(path)):
        raise SettingsError(f"There is no file {path}. Check the path of --config.")
    found = {} if path is None else read_settings(Path(path).expanduser())
    found = {key: value for key, value in found.items() if value is not None}
    for setting in settings_of(declared):
        name, kind = setting.name, plain_type(setting.type)
        if setting.default is MISSING and name not in found | given:
            raise SettingsError(f"{name.upper()} is missing. Give it as an argument, or as `{name}` in --config.")
        try:
            if name in found and (kind is not str or isinstance(found[name], bool)):
                found[name] = parse(found[name], kind)
            elif name in found and not isinstance(found[name], list | dict):
                found[name] = str(found[name])
        except ValueError as error:
            raise SettingsError(f"`{name}` in {path} is {found[name]!r:.80}, but {error}.") from None
    return found | given


def takes_file(declared: Any) -> Callable[[F], F]:
    """Lets `config` name such a file. `pretrain` has a `config` of its own, and then only the file's suffix tells."""
    names = [setting.name for setting in settings_of(declared)]

    def decorate(function: F) -> Any:
        @functools.wraps(function)
        def public(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names[:2], args, strict=False)) | kwargs
            path = given.get("config")
            if path is None or ("config" in names and not str(path).endswith((".yaml", ".yml"))):
                return function(*args, **kwargs)
            del given["config"]
            return function(**with_file(declared, path, given))

        return public

    return decorate


def as_file(options: Comparing) -> str:
    """All that was given. Rows that were given in Python get a name in their place, which no file has."""
    sources, held_out = data_names(options)
    options = replace(options, data=sources or None, eval_data=held_out)
    given = {s.name: value for s in settings_of(type(options)) if (value := getattr(options, s.name)) != s.default}
    values = given | options.settings
    kept = {key: _plain(value) for key, value in values.items() if value is not None and key not in _NOT_REPEATED}
    command = f"diffattn {type(options).__name__.lower()} --config {COMMAND_FILE}"
    header = f"# Repeat this with `{command}`. Paths start at the working directory.\n"
    return header + yaml.safe_dump(kept, sort_keys=False, allow_unicode=True)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(_plain, value))
    return value if type(value) in (bool, int, float, str) else str(value)
