"""Turns a function of one declared object into a public function that takes each setting as an argument."""

import functools
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import MISSING, Field
from inspect import Parameter
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from diffattn.errors import SettingsError
from diffattn_settings.declaring import settings_of
from diffattn_settings.values import parse

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R", covariant=True)


def takes(declared: Callable[P, T]) -> Callable[[Callable[[T], R]], Callable[P, R]]:
    """Type checkers, `help` and `inspect.signature` all see the arguments of `declared`."""
    return lambda function: _publish(function, declared, with_recipe=False)


class _WithRecipe(Protocol[P, R]):
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def __call__(self, *args: Any, **settings: Any) -> R: ...


def takes_recipe(declared: Callable[P, T]) -> Callable[[Callable[[T], R]], _WithRecipe[P, R]]:
    """Like `takes`, for a command that trains. Any other keyword is a setting of the recipe."""
    return lambda function: _publish(function, declared, with_recipe=True)


def _parameter(setting: Field) -> Parameter:
    kind = Parameter.KEYWORD_ONLY if setting.kw_only else Parameter.POSITIONAL_OR_KEYWORD
    default = Parameter.empty if setting.default is MISSING else setting.default
    return Parameter(setting.name, kind, default=default, annotation=setting.type)


def _publish(function: Callable[..., Any], declared: Any, with_recipe: bool) -> Any:
    settings = settings_of(declared)
    parameters = sorted(map(_parameter, settings), key=lambda parameter: parameter.kind)
    lines = [f"    {setting.name}: {setting.metadata['help']}" for setting in settings]
    if with_recipe:
        parameters.append(Parameter("settings", Parameter.VAR_KEYWORD, annotation=Any))
        lines.append("    **settings: Any setting of the recipe, such as `max_steps`, `lr` or `lora_rank`.")
    signature = inspect.signature(function).replace(parameters=parameters)

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        return function(declared(**signature.bind(*args, **kwargs).arguments))

    vars(public)["__signature__"] = signature
    public.__annotations__ = {p.name: p.annotation for p in parameters} | {"return": signature.return_annotation}
    public.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Args:", *lines])
    return public


def read_list(given: Any, kind: Any, flag: str, wanted: str) -> list[Any]:
    """The distinct values of a setting that takes one or several. `wanted` says in words what they should be."""
    with suppress(TypeError, ValueError):
        several = [given] if isinstance(given, int | float) else given
        if values := parse(several if isinstance(several, str) else list(several), list[kind]):
            return list(dict.fromkeys(values))
    raise SettingsError(f"{flag} takes {wanted}, separated by commas; not {given!r}.")


def read_ranges(text: str, flag: str, count: int, lowest: int = 0) -> list[int]:
    """Numbers below `count`, from text such as `0,2-5`."""
    parts = [re.fullmatch(r"\s*(-?\d{1,9})\s*(?:[-–]\s*(\d{1,9})\s*)?", part) for part in text.split(",")]
    spans = [(int(part[1]), int(part[2] or part[1])) for part in parts if part]
    if len(spans) < len(parts) or not all(lowest <= first <= last < count for first, last in spans):
        raise SettingsError(f"{flag} takes numbers and ranges from 0 to {count - 1}, as in 0,2-5; not {text!r}.")
    return [number for first, last in spans for number in range(first, last + 1)]
