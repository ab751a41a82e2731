"""A whole command as a YAML file, whose keys are the keywords of its function."""

import json
import os
from dataclasses import MISSING, replace
from pathlib import Path
from typing import Any

import yaml

from diffattn.errors import SettingsError
from diffattn.finetuning.planning import data_names
from diffattn.finetuning.recipe import read_settings
from diffattn_settings.commands import Comparing
from diffattn_settings.declaring import settings_of
from diffattn_settings.values import parse, plain_type

COMMAND_FILE = "command.yaml"
_NOT_REPEATED = ("overwrite", "push_to_hub", "public", "private")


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


def as_file(options: Comparing) -> str:
    """All that was given. Rows that were given in Python get a name in their place, which no file has."""
    sources, held_out = data_names(options)
    options = replace(options, data=sources or None, eval_data=held_out)
    given = {s.name: value for s in settings_of(type(options)) if (value := getattr(options, s.name)) != s.default}
    values = given | options.settings
    kept = {key: value for key, value in values.items() if value is not None and key not in _NOT_REPEATED}
    kept = json.loads(json.dumps(kept, default=lambda value: list(value) if isinstance(value, range) else str(value)))
    command = f"diffattn {type(options).__name__.lower()} --config {COMMAND_FILE}"
    header = f"# Repeat this with `{command}`. Paths start at the working directory.\n"
    return header + yaml.safe_dump(kept, sort_keys=False, allow_unicode=True)
