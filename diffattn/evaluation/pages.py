"""What the reports share: their templates, and line charts."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from diffattn.evaluation.results import number, short_number

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 388, 10, 176  # of the plot, in a picture of 400 × 216


@cache
def template(path: Path) -> Template:
    """It escapes every value, and may use the head and the parts in this folder."""
    loader = FileSystemLoader([path.parent, Path(__file__).parent])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters |= {"number": number, "short": short_number}
    return environment.get_template(path.name)


def line_chart(series: Mapping[str, Any], names: Sequence[str], log_x: bool = False) -> dict[str, Any] | None:
    """A point is `(x, y)`, or `(x, y, low, high)` for a line with a band. The order of `names` gives the colours."""
    series = {name: kept for name, points in series.items() if (kept := [p for p in points if p[1] is not None])}
    if not series:
        return None
    xs = sorted({point[0] for points in series.values() for point in points})
    ys = sorted(y for points in series.values() for point in points for y in point[1:])
    spread = math.log if log_x else float
    margin = (ys[-1] - ys[0]) * 0.05 or abs(ys[0]) * 0.05 or 1
    low, high = ys[0] - margin, ys[-1] + margin

    def left(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (spread(x) - spread(xs[0])) / (spread(xs[-1]) - spread(xs[0]) or 1), 1)

    def top(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (y - low) / (high - low), 1)

    def line(name: str, points: Any) -> dict[str, Any]:
        edges = [(p[0], p[2]) for p in points if p[2:]] + [(p[0], p[3]) for p in reversed(points) if p[2:]]
        drawn = {"points": [(left(p[0]), top(p[1])) for p in points], "band": [(left(x), top(y)) for x, y in edges]}
        return {"name": name, "colour": _COLOURS[names.index(name) % len(_COLOURS)], **drawn}

    x_ticks = xs[:1]
    for x in xs:
        x_ticks += [x] * (left(x) - left(x_ticks[-1]) >= 48)  # which leaves room for a label
    step = 10 ** math.floor(math.log10((high - low) / 2.5))
    step *= next(factor for factor in (1, 2, 5, 10) if (high - low) / (step * factor) <= 6)
    return {
        "lines": [line(name, points) for name, points in series.items()],
        "x_ticks": [(left(x), short_number(x)) for x in x_ticks],
        "y_ticks": [
            (top(n * step), f"{n * step:.4g}") for n in range(math.ceil(low / step), math.floor(high / step) + 1)
        ],
    }
