"""Builds a command's arguments and flags from its declared settings."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING, Field, fields
from inspect import Parameter
from typing import Annotated, Any

import typer

from diffattn_cli.console import library, signs_of_life
from diffattn_settings import commands
from diffattn_settings.declaring import settings_of
from diffattn_settings.recipe import RecipeSettings
from diffattn_settings.values import plain_type

# The panels of `--help` for a command with many flags, by the class that declares them. Any other flag comes first.
_FIRST_RUN = ("data", "test", "control", "seeds", "dry_run", "out", "arm", "tokens")
_PANELS: dict[type, str] = {
    commands.Converting: "Conversion",
    commands.Training: "Data",
    commands.Measuring: "Evaluation",
    commands.Evaluating: "Evaluation",
    commands.WritesModel: "Uploading",
}
_TRAINING, _OTHERS = "Training", "Other options"
_SET_FLAG = typer.Option(
    "--set", metavar="KEY=VALUE", help="Any setting of the recipe. It may be repeated.", rich_help_panel=_TRAINING
)
_SET = Parameter("settings", Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[list[str] | None, _SET_FLAG])
_FILE_FLAG = typer.Option("--config", metavar="FILE", help="A YAML file with any of the arguments. Flags win over it.")
_FILE = Parameter("file", Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[str | None, _FILE_FLAG])
_CONTEXT = Parameter("context", Parameter.KEYWORD_ONLY, annotation=typer.Context)


def command(declared: Any, show: Callable[..., None]) -> Callable[..., None]:
    """A function for Typer, which calls the library's function of the same name and hands its result to `show`.

    `show` also gets the settings that it names. Its keyword-only parameters are flags of the command line alone.
    """
    settings = settings_of(declared)
    names = {found.name for found in settings}
    always_on = {found.name: True for found in settings if found.metadata.get("on_in_cli")}
    has_file = issubclass(declared, commands.Comparing)  # which may hold the arguments too
    defaults = {found.name: None if has_file and found.default is MISSING else found.default for found in settings}
    empty: dict[str, Any] = {found.name: [] for found in settings if found.metadata.get("may_be_empty")}
    defaults |= dict.fromkeys(empty)
    flagged = [found for found in settings if found.name not in always_on and not found.metadata.get("no_flag")]
    parameters = [_parameter(found, defaults[found.name], _panel(found.name, declared)) for found in flagged]
    trains = issubclass(declared, commands.Training)
    if trains:
        flags = [found for found in fields(RecipeSettings) if found.metadata.get("flag") and found.name not in names]
        parameters += [_parameter(found, None, _TRAINING) for found in flags]
        parameters.append(_SET)
    _, *wanted = inspect.signature(show).parameters.values()
    only_here = [parameter for parameter in wanted if parameter.kind is Parameter.KEYWORD_ONLY]
    only_here += [_CONTEXT, _FILE] if has_file else [_CONTEXT]

    def run(context: Any, file: str | None = None, **given: Any) -> None:
        typed = [p.name for p in parameters if context.get_parameter_source(p.name).name != "DEFAULT"]
        keywords = empty | {name: given[name] for name in typed}
        if trains:
            keywords = _with_settings(keywords, reserved={*names, _SET.name} - {"lr"})
        with library() as diffattn, signs_of_life(run.__name__):
            if has_file:
                from diffattn.commands.command_file import with_file

                keywords = with_file(declared, file, keywords)
            result = getattr(diffattn, run.__name__)(**keywords, **always_on)
            show(result, **{parameter.name: (given | keywords)[parameter.name] for parameter in wanted})

    run.__name__ = declared.__name__.lower()
    run.__doc__ = declared.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters + only_here}
    vars(run)["__signature__"] = inspect.Signature(parameters + only_here)
    return run


def _panel(name: str, declared: Any) -> str | None:
    if name in _FIRST_RUN or not issubclass(declared, commands.Training | commands.Measuring):
        return None
    if name in ("lr", "recipe", "match"):
        return _TRAINING
    groups = (group for group in _PANELS if issubclass(declared, group) and name in [own.name for own in fields(group)])
    return _OTHERS if name == "overwrite" else _PANELS.get(next(groups, object), _OTHERS)


def _parameter(found: Field, default: Any, panel: str | None) -> Parameter:
    words = found.metadata["help"].replace("`", "")
    metavar = found.metadata["metavar"]
    if found.default is MISSING and not found.metadata.get("flag"):
        role = typer.Argument(help=words, metavar=metavar or found.name.upper())
    elif default is False:  # naming the switch leaves out its `--no-` form
        role = typer.Option("--" + found.name.replace("_", "-"), help=words, metavar=metavar, rich_help_panel=panel)
    else:
        role = typer.Option(help=words, metavar=metavar, rich_help_panel=panel)
    kind = plain_type(found.type)
    if found.metadata.get("several"):
        kind = list[kind]  # type: ignore[valid-type]
    default = Parameter.empty if default is MISSING else default
    return Parameter(found.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, role])


def _with_settings(given: dict[str, Any], reserved: set[str]) -> dict[str, Any]:
    """The keywords with one more for each `--set KEY=VALUE`. A setting's own flag wins."""
    added = {}
    for setting in given.pop(_SET.name, []):
        key, equals, value = setting.partition("=")
        key = key.strip().replace("-", "_")
        if not equals or key in reserved:
            raise typer.BadParameter(f"{setting!r} is not a recipe's setting as KEY=VALUE.", param_hint="--set")
        added[key] = value
    return given | {key: value for key, value in added.items() if given.get(key) is None}
