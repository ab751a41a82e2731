"""The public interface as data. `python -m tests.support.interface` prints it, for pinning a release."""

import dataclasses
import inspect
import json
import typing

import typer

import diffattn
from diffattn.modeling_diff.modeling_diff import CLASSES
from diffattn.planning.requests import RECIPES
from diffattn.weights.recipe import Recipe
from diffattn_cli.app import app, convert_app


def _parameters(function):
    return {
        name: {"kind": p.kind.name, "default": "required" if p.default is p.empty else repr(p.default)}
        | ({"position": position} if p.kind is p.POSITIONAL_OR_KEYWORD else {})
        for position, (name, p) in enumerate(inspect.signature(function).parameters.items())
    }


def _results(hint):
    """The dataclasses that a type leads to, each with the names of its fields."""
    found = {}
    inner = typing.get_args(hint)
    if dataclasses.is_dataclass(hint):
        found[hint.__name__] = {field.name: True for field in dataclasses.fields(hint)}
        inner = typing.get_type_hints(hint).values()
    for part in inner:
        found |= _results(part)
    return found


def _flags(command):
    found, position = {}, 0
    for parameter in command.params:
        facts = {"required": parameter.required, "several": parameter.multiple or parameter.nargs != 1}
        if parameter.param_type_name == "argument":
            found[f"argument {(position := position + 1)}"] = facts
        elif "completion" not in parameter.name:
            facts |= {"takes a value": not parameter.is_flag, "default": repr(parameter.default)}
            found |= dict.fromkeys(parameter.opts + parameter.secondary_opts, facts)
    return found


def describe():
    public = {name: getattr(diffattn, name) for name in (*diffattn.__all__, *CLASSES)}
    functions = {name: value for name, value in public.items() if inspect.isfunction(value)}
    results = {}
    for function in functions.values():
        results |= _results(typing.get_type_hints(function)["return"])
    program = typer.main.get_command(app)
    commands = {f"diffattn {name}": command for name, command in program.commands.items()}
    commands |= {"diffattn": program, "convert-to-diff": typer.main.get_command(convert_app)}
    return {
        "names": {name: "class" if inspect.isclass(value) else type(value).__name__ for name, value in public.items()},
        "errors": {
            name: issubclass(value, diffattn.DiffAttnError) for name, value in public.items() if name.endswith("Error")
        },
        "functions": {name: _parameters(function) for name, function in functions.items()},
        "results": results,
        "commands": {name: _flags(command) for name, command in commands.items()},
        "settings": {name: repr(value) for name, value in dataclasses.asdict(Recipe()).items()},
        "recipes": dict.fromkeys(RECIPES, True),
        "presets": {path.stem: True for path in RECIPES["lora"].parents[2].glob("*/presets/*.yaml")},
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1, sort_keys=True))
