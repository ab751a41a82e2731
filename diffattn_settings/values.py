"""Reads a setting, given in Python, in YAML or as text on the command line, by its type annotation.

pydantic would do this, but a GPU image that holds Transformers and PEFT may lack it, and `make gpu-check` installs
nothing.
"""

import math
from collections.abc import Callable
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

_TRUTH = dict.fromkeys("true yes on 1".split(), True) | dict.fromkeys("false no off 0".split(), False)


def _should_be(words: str, holds: Callable[[float], bool]) -> Callable[[float], float]:
    def check(number: float) -> float:
        if not holds(number):
            raise ValueError(f"it should be {words}")
        return number

    return check


def check_prompt(prompt: str) -> str:
    if missing := [slot for slot in ("{context}", "{question}") if slot not in prompt]:
        raise ValueError(f"the prompt must contain {' and '.join(missing)}")
    return prompt


Prompt = Annotated[str, check_prompt]
Positive = Annotated[float, _should_be("above 0", lambda x: x > 0)]
NonNegative = Annotated[float, _should_be("at least 0", lambda x: x >= 0)]
Fraction = Annotated[float, _should_be("at least 0 and below 1", lambda x: 0 <= x < 1)]
Share = Annotated[float, _should_be("from 0 to 1", lambda x: 0 <= x <= 1)]
PositiveInt = Annotated[int, _should_be("at least 1", lambda x: x >= 1)]
Count = Annotated[int, _should_be("at least 0", lambda x: x >= 0)]
Seed = Annotated[int, _should_be("at least 0 and below 2³²", lambda x: 0 <= x < 2**32)]
SeqLen = Annotated[int, _should_be("at least 8", lambda x: x >= 8)]


def parse(value: Any, kind: Any) -> Any:
    """A fault is a `ValueError` that says what the value should be."""
    origin, arguments = get_origin(kind), get_args(kind)
    if NoneType in arguments:
        return None if value is None else parse(value, arguments[0])
    if origin is Annotated:
        return arguments[1](parse(value, arguments[0]))
    if origin is Literal:
        if value not in arguments:
            raise ValueError(f"it should be one of {', '.join(arguments)}")
        return value
    if origin is list:
        items = value.replace(",", " ").split() if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            raise ValueError("it should be a list")
        return [parse(item, arguments[0]) for item in items]
    if kind is bool:
        if (word := str(value).strip().lower()) not in _TRUTH:
            raise ValueError("it should be true or false")
        return _TRUTH[word]
    if kind is str:
        if not isinstance(value, str):
            raise ValueError("it should be text")
        return value
    return _number(value, kind)


def _number(value: Any, kind: type) -> float:
    try:
        number = float(str(value))  # through text, which refuses YAML's `yes`
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or kind(number) != number:
        raise ValueError(f"it should be a {'whole ' * (kind is int)}number")
    return kind(number)
