"""Builds a command's arguments and flags from its declared settings."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

import typer

from diffattn_cli.console import library
from diffattn_settings.commands import Training
from diffattn_settings.declaring import settings_of
from diffattn_settings.recipe import RecipeSettings

_SET = typer.Option("--set", metavar="KEY=VALUE", help="Any setting of the recipe. It may be repeated.")


def command(declared: Any, show: Callable[..., None]) -> Callable[..., None]:
    """A function for Typer, which calls the library's function of the same name and hands its result to `show`.

    `show` also gets the settings that it names. Its keyword-only parameters are flags of the command line alone.
    """
    own, wanted = settings_of(declared), list(inspect.signature(show).parameters.values())[1:]
    always = {found.name: True for found in own if found.metadata.get("on_in_cli")}
    parameters = [_parameter(found, found.default) for found in own if found.name not in always]
    if trains := issubclass(declared, Training):
        flags = (found for found in fields(RecipeSettings) if found.metadata.get("flag"))
        parameters += [_parameter(found, None) for found in flags if found.name not in {its.name for its in own}]
        parameters.append(_keyword("settings", Annotated[list[str] | None, _SET], None))
    only_here = [parameter for parameter in wanted if parameter.kind is parameter.KEYWORD_ONLY]

    def run(**given: Any) -> None:
        shown = {parameter.name: given[parameter.name] for parameter in wanted}
        given = {name: value for name, value in given.items() if name not in {p.name for p in only_here}}
        if trains:
            given = _with_settings(given, reserved={"settings", *(found.name for found in own)})
        with library() as diffattn:
            show(getattr(diffattn, run.__name__)(**given, **always), **shown)

    run.__name__, run.__doc__ = declared.__name__.lower(), declared.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters + only_here}
    vars(run)["__signature__"] = inspect.Signature(parameters + only_here)
    return run


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _parameter(found: Field, default: Any) -> inspect.Parameter:
    kind, words, metavar = _flag_type(found.type), found.metadata["help"].replace("`", ""), found.metadata["metavar"]
    if default is MISSING and not found.metadata.get("flag"):
        role = typer.Argument(help=words, metavar=metavar or found.name.upper())
    else:  # a switch that is off by default needs no `--no-` form
        names = ["--" + found.name.replace("_", "-")] if default is False else []
        role = typer.Option(*names, help=words, metavar=metavar)
    kind = list[kind] if found.metadata.get("several") else kind  # type: ignore[valid-type]
    return _keyword(found.name, Annotated[kind, role], inspect.Parameter.empty if default is MISSING else default)


def _flag_type(kind: Any) -> Any:
    """Typer reads switches and numbers. All else is passed on as text, which the library reads."""
    choices = [choice for choice in get_args(kind) if choice is not NoneType]
    if get_origin(kind) is Annotated or (NoneType in get_args(kind) and len(choices) == 1):
        return _flag_type(choices[0])
    return kind if kind in (bool, int, float) else str


def _with_settings(given: dict[str, Any], reserved: set[str]) -> dict[str, Any]:
    """The keywords with one more for each `--set KEY=VALUE`. A setting's own flag wins."""
    added = {}
    for setting in given.pop("settings") or []:
        key, equals, value = setting.partition("=")
        key = key.strip().replace("-", "_")
        if not equals or key in reserved:
            raise typer.BadParameter(f"{setting!r} is not a recipe's setting as KEY=VALUE.", param_hint="--set")
        added[key] = value
    return given | {key: value for key, value in added.items() if given.get(key) is None}
