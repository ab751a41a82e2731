"""What the pages share: their templates, and line charts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from diffattn.evaluation.tables import number, short_number

# Okabe and Ito's colours, which stay apart under colour blindness. Lines that lie on each other differ by their dashes.
_COLOURS = ("#8c8c8c", "#0a84c6", "#e06c0c", "#009e73", "#cc79a7", "#e6b400", "#56b4e9")
_DASHES = ("2 3", "none", "7 4", "10 3 2 3")
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 388, 10, 176  # of the plot, in a picture of 400 × 216
_LABEL_WIDTH = 48


@cache
def template(path: Path) -> Template:
    """It escapes every value, and may use the head and the parts in this folder."""
    loader = FileSystemLoader([path.parent, Path(__file__).parent])
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": number, "short": short_number}
    return environment.get_template(path.name)


def _banded(points: Iterable[Sequence[Any]]) -> list[tuple[float, ...]]:
    values: dict[float, list[float]] = {}
    for x, y in points:
        if y is not None:
            values.setdefault(x, []).append(y)
    return [(x, fmean(ys), min(ys), max(ys)) for x, ys in sorted(values.items())]


def line_chart(
    series: Mapping[str, Any], names: Sequence[str], log_x: bool = False, showing: Sequence[float] = ()
) -> dict[str, Any] | None:
    """A line follows the mean of the points at each x, in a band from the lowest to the highest.

    The order of `names` gives the colours. The vertical axis reaches the values in `showing` too.
    """
    series = {name: banded for name, points in series.items() if (banded := _banded(points))}
    if not series:
        return None
    xs = sorted({point[0] for points in series.values() for point in points})
    ys = sorted([*showing, *(y for points in series.values() for point in points for y in point[1:])])
    spread = math.log if log_x else float
    width = spread(xs[-1]) - spread(xs[0]) or 1
    margin = (ys[-1] - ys[0]) * 0.05 or abs(ys[0]) * 0.05 or 1
    low, high = ys[0] - margin, ys[-1] + margin

    def left(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (spread(x) - spread(xs[0])) / width, 1)

    def top(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (y - low) / (high - low), 1)

    def line(name: str, points: Any) -> dict[str, Any]:
        lower = [(left(x), top(y)) for x, _, y, _ in points]
        upper = [(left(x), top(y)) for x, _, _, y in points]
        return {
            "name": name,
            "colour": _COLOURS[names.index(name) % len(_COLOURS)],
            "dashes": _DASHES[names.index(name) % len(_DASHES)],
            "points": [(left(x), top(y)) for x, y, *_ in points],
            "band": lower + upper[::-1],
        }

    x_ticks = xs[:1]
    for x in xs:
        if left(x) - left(x_ticks[-1]) >= _LABEL_WIDTH:
            x_ticks.append(x)
    return {
        "lines": [line(name, points) for name, points in series.items()],
        "x_ticks": [(left(x), short_number(x)) for x in x_ticks],
        "y_ticks": [(top(y), f"{y:.4g}") for y in _round_values(low, high)],
    }


def _round_values(low: float, high: float) -> list[float]:
    """A few evenly spaced round numbers from `low` to `high`."""
    unit = 10 ** math.floor(math.log10((high - low) / 2.5))
    step = min(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6)
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
