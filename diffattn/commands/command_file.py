"""An experiment's folder, and its whole command as a YAML file, whose keys are the keywords of its function."""

import json
import os
from collections.abc import Iterable
from dataclasses import MISSING, replace
from pathlib import Path
from typing import Any

import yaml

from diffattn.data.readers import as_source
from diffattn.data.sources import Sources
from diffattn.errors import OutputError, SettingsError
from diffattn.planning.yaml_files import read_settings
from diffattn.runs.output import Output
from diffattn.weights.location import CONFIG_FILE
from diffattn_settings.commands import Comparing, Pretrain, Retrofit
from diffattn_settings.declaring import settings_of
from diffattn_settings.values import parse, plain_type

COMMAND_FILE = "command.yaml"
_NOT_REPEATED = ("overwrite", "push_to_hub", "public", "private")


def output_of(options: Retrofit | Pretrain, reads: Iterable[Path] = ()) -> Output:
    output = Output.at(options.output, options.overwrite, reads, type(options).__name__.lower())
    if (output.path / CONFIG_FILE).exists():
        raise OutputError(f"{output.path} holds a model. Give {output.command} a folder of its own.")
    return output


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
            if name in found and kind is not str:
                found[name] = parse(found[name], kind)
        except ValueError as error:
            raise SettingsError(f"`{name}` in {path} is {found[name]!r:.80}, but {error}.") from None
    return found | given


def as_file(options: Comparing, revision: str | None = None) -> str:
    """All that was given. Rows that were given in Python get a name in their place, which no file has."""
    sources, held_out = Sources(options).names
    options = replace(options, data=sources or None, eval_data=held_out, revision=revision or options.revision)
    if callable(metric := options.metric):
        options = replace(options, metric=f"{metric.__module__}:{getattr(metric, '__qualname__', 'metric')}")
    if options.test is not None:
        options = replace(options, test=str(as_source(options.test, "test")))
    given = {s.name: value for s in settings_of(type(options)) if (value := getattr(options, s.name)) != s.default}
    values = given | options.settings
    kept = {key: value for key, value in values.items() if value is not None and key not in _NOT_REPEATED}
    kept = json.loads(json.dumps(kept, default=lambda value: list(value) if isinstance(value, range) else str(value)))
    command = f"diffattn {type(options).__name__.lower()} --config {COMMAND_FILE}"
    header = f"# Repeat this with `{command}`. Paths start at the working directory.\n"
    return header + yaml.safe_dump(kept, sort_keys=False, allow_unicode=True)
