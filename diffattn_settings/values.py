"""Reads a setting, given in Python, in YAML or as text on the command line, by its type annotation.

click converts the values. pydantic would serve too, but the GPU image on which `make gpu-check` runs may lack it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from click import BOOL, FLOAT, BadParameter, Choice, FloatRange, IntRange


@dataclass(frozen=True)
class _ShouldBe:
    words: str
    convert: Callable[[str], Any]

    def __call__(self, value: Any) -> Any:
        # As text, YAML's `yes` is no number. click would take blank text for false, and NaN as within any range.
        text = str(value).strip()
        try:
            converted = self.convert(text)
        except BadParameter:
            converted = None
        if converted is None or not text or (isinstance(converted, float) and not math.isfinite(converted)):
            raise ValueError(f"it should be {self.words}")
        return converted


def _whole_number(text: str) -> int | None:
    """Unlike click's `INT`, this takes `1e3`."""
    number = FLOAT(text)
    return int(number) if number.is_integer() else None


def check_prompt(prompt: str) -> str:
    missing = [slot for slot in ("{context}", "{question}") if slot not in prompt]
    if missing:
        raise ValueError(f"the prompt must contain {' and '.join(missing)}")
    return prompt


_SCALARS = {
    bool: _ShouldBe("true or false", BOOL),
    float: _ShouldBe("a number", FLOAT),
    int: _ShouldBe("a whole number", _whole_number),
}
Prompt = Annotated[str, check_prompt]
Positive = Annotated[float, _ShouldBe("above 0", FloatRange(0, min_open=True))]
NonNegative = Annotated[float, _ShouldBe("at least 0", FloatRange(0))]
Fraction = Annotated[float, _ShouldBe("at least 0 and below 1", FloatRange(0, 1, max_open=True))]
Share = Annotated[float, _ShouldBe("from 0 to 1", FloatRange(0, 1))]
PositiveInt = Annotated[int, _ShouldBe("at least 1", IntRange(1))]
Count = Annotated[int, _ShouldBe("at least 0", IntRange(0))]
Seed = Annotated[int, _ShouldBe("at least 0 and below 2³²", IntRange(0, 2**32, max_open=True))]
Length = Annotated[int, _ShouldBe("at least 16", IntRange(16))]
Distractors = Annotated[int, _ShouldBe("from 0 to 10,000", IntRange(0, 10_000))]
SeqLen = Annotated[int, _ShouldBe("at least 8", IntRange(8))]


def parse(value: Any, kind: Any) -> Any:
    """A fault is a `ValueError` that says what the value should be."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if NoneType in arguments:
        return None if value is None else parse(value, arguments[0])
    if origin is Annotated:
        base, check = arguments
        return check(parse(value, base))
    if origin is Literal:
        return _ShouldBe(f"one of {', '.join(arguments)}", Choice(arguments))(value)
    if origin is list:
        items = value.replace(",", " ").split() if isinstance(value, str) else value
        if not isinstance(items, list | tuple):
            raise ValueError("it should be a list")
        return [parse(item, arguments[0]) for item in items]
    if kind is not str:
        return _SCALARS[kind](value)
    if not isinstance(value, str):  # click would turn anything into text
        raise ValueError("it should be text")
    return value


def plain_type(kind: Any) -> Any:
    """`bool`, `int` or `float` for a setting that takes nothing else. Any other may be given as text."""
    choices = [choice for choice in get_args(kind) if choice is not NoneType]
    if get_origin(kind) is Annotated or (NoneType in get_args(kind) and len(choices) == 1):
        return plain_type(choices[0])
    return kind if kind in (bool, int, float) else str
