"""Builds a command's arguments and flags from its declared settings."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from inspect import Parameter
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

import typer

from diffattn_cli.console import library
from diffattn_settings.commands import Training
from diffattn_settings.declaring import settings_of
from diffattn_settings.recipe import RecipeSettings

_SET_FLAG = typer.Option("--set", metavar="KEY=VALUE", help="Any setting of the recipe. It may be repeated.")
_SET = Parameter("settings", Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[list[str] | None, _SET_FLAG])


def command(declared: Any, show: Callable[..., None]) -> Callable[..., None]:
    """A function for Typer, which calls the library's function of the same name and hands its result to `show`.

    `show` also gets the settings that it names. Its keyword-only parameters are flags of the command line alone.
    """
    settings = settings_of(declared)
    names = {found.name for found in settings}
    always_on = {found.name: True for found in settings if found.metadata.get("on_in_cli")}
    parameters = [_parameter(found, found.default) for found in settings if found.name not in always_on]
    trains = issubclass(declared, Training)
    if trains:
        flags = [found for found in fields(RecipeSettings) if found.metadata.get("flag") and found.name not in names]
        parameters += [_parameter(found, None) for found in flags]
        parameters.append(_SET)
    _, *wanted = inspect.signature(show).parameters.values()
    only_here = [parameter for parameter in wanted if parameter.kind is Parameter.KEYWORD_ONLY]

    def run(**given: Any) -> None:
        shown = {parameter.name: given[parameter.name] for parameter in wanted}
        keywords = {parameter.name: given[parameter.name] for parameter in parameters}
        if trains:
            keywords = _with_settings(keywords, reserved=names | {_SET.name})
        with library() as diffattn:
            function = getattr(diffattn, run.__name__)
            show(function(**keywords, **always_on), **shown)

    run.__name__ = declared.__name__.lower()
    run.__doc__ = declared.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters + only_here}
    vars(run)["__signature__"] = inspect.Signature(parameters + only_here)
    return run


def _parameter(found: Field, default: Any) -> Parameter:
    words = found.metadata["help"].replace("`", "")
    metavar = found.metadata["metavar"]
    if default is MISSING and not found.metadata.get("flag"):
        role = typer.Argument(help=words, metavar=metavar or found.name.upper())
    elif default is False:  # naming the switch leaves out its `--no-` form
        role = typer.Option("--" + found.name.replace("_", "-"), help=words, metavar=metavar)
    else:
        role = typer.Option(help=words, metavar=metavar)
    kind = _flag_type(found.type)
    if found.metadata.get("several"):
        kind = list[kind]  # type: ignore[valid-type]
    default = Parameter.empty if default is MISSING else default
    return Parameter(found.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, role])


def _flag_type(kind: Any) -> Any:
    """Typer reads switches and numbers. All else is passed on as text, which the library reads."""
    choices = [choice for choice in get_args(kind) if choice is not NoneType]
    if get_origin(kind) is Annotated or (NoneType in get_args(kind) and len(choices) == 1):
        return _flag_type(choices[0])
    return kind if kind in (bool, int, float) else str


def _with_settings(given: dict[str, Any], reserved: set[str]) -> dict[str, Any]:
    """The keywords with one more for each `--set KEY=VALUE`. A setting's own flag wins."""
    added = {}
    for setting in given.pop(_SET.name) or []:
        key, equals, value = setting.partition("=")
        key = key.strip().replace("-", "_")
        if not equals or key in reserved:
            raise typer.BadParameter(f"{setting!r} is not a recipe's setting as KEY=VALUE.", param_hint="--set")
        added[key] = value
    return given | {key: value for key, value in added.items() if given.get(key) is None}
