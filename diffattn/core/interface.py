"""Turns a function of one declared object into a public function that takes each setting as an argument."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import MISSING
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from diffattn_settings.declaring import settings_of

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


def _publish(function: Callable[..., Any], declared: Any, with_recipe: bool) -> Any:
    own, kinds = {found.name: found for found in settings_of(declared)}, inspect.Parameter
    parameters = [
        kinds(name, kinds.KEYWORD_ONLY if found.kw_only else kinds.POSITIONAL_OR_KEYWORD, annotation=found.type)
        .replace(default=kinds.empty if found.default is MISSING else found.default)
        for name, found in own.items()
    ]  # fmt: skip
    lines = [f"    {name}: {found.metadata['help']}" for name, found in own.items()]
    if with_recipe:
        parameters.append(kinds("settings", kinds.VAR_KEYWORD, annotation=Any))
        lines.append("    **settings: Any setting of the recipe, such as `max_steps`, `lr` or `lora_rank`.")
    signature = inspect.signature(function).replace(parameters=sorted(parameters, key=lambda p: p.kind))

    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        return function(declared(**signature.bind(*args, **kwargs).arguments))

    vars(public)["__signature__"] = signature
    public.__annotations__ = {p.name: p.annotation for p in parameters} | {"return": signature.return_annotation}
    public.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Args:", *lines])
    return public
