"""`report.html`: one page with no script and no outside resource. The template escapes every value."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from diffattn.stages.evaluate.advice import advise
from diffattn.stages.evaluate.answers import answer_rows
from diffattn.stages.evaluate.results import comparison_rows, number

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 388, 10, 176  # of the plot, in a picture of 400 × 216


def render_report(results: dict[str, Any]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
    )
    environment.trim_blocks = environment.lstrip_blocks = True
    environment.filters["number"] = number
    arms = list(results["outcomes"])

    def details(task: str) -> dict[str, Any]:
        found = {arm: outcomes.get(task, {}).get("details") for arm, outcomes in results["outcomes"].items()}
        return {arm: value for arm, value in found.items() if value}

    def chart(series: dict[str, Sequence[Sequence[float | None]]], log_x: bool = False) -> dict[str, Any] | None:
        return _chart(series, {arm: _COLOURS[index % len(_COLOURS)] for index, arm in enumerate(arms)}, log_x)

    models = results["models"]
    charts = {
        "position": chart(
            {a: [(b["to"], b["perplexity"]) for b in d["by_position"]] for a, d in details("perplexity").items()}, True
        ),
        "shots": chart(
            {a: [(b["shots"], b["accuracy"]) for b in d["by_shots"]] for a, d in details("icl").items()}, True
        ),
        "lambda": chart({name: model["lambda_by_layer"] for name, model in models.items()}),
        "training": chart({n: [(e["step"], e["mean"]) for e in m["lambda_over_training"]] for n, m in models.items()}),
        "two_maps": chart({name: model["error_by_layer"] for name, model in results.get("collapsed", {}).items()}),
        **{
            key: chart({a: _by_layer(d["by_layer_and_head"][key]) for a, d in details("attention").items()})
            for key in ("answer_absolute", "rest_absolute")
        },
    }
    page = environment.get_template("report.html.jinja")
    advice = results.get("advice") or asdict(advise(results, {name: name for name in models}))
    lead = None if advice["lead"] is None else results["comparisons"][advice["lead"]]
    opening = {"advice": advice, "lead": lead, "bars": lead and _bars(results, lead), "answers": answer_rows(results)}
    return page.render(results=results, details=details, charts=charts, rows=comparison_rows, shade=_shade, **opening)


def _bars(results: dict[str, Any], comparison: dict[str, Any]) -> list[dict[str, Any]]:
    """Each measure of quality as a point and an interval, in percent of the row's width. Better is to the right."""
    bars = []
    for (key, found), row in zip(comparison["measures"].items(), comparison_rows(results, comparison), strict=True):
        if sign := results["measures"][key]["better"]:
            values = [sign * value for value in (found["difference"], *(found["interval"] or ())) if value is not None]
            reach = max(map(abs, values), default=0) or 1
            point, *ends = [round(50 + 46 * value / reach, 1) for value in values] or [None]
            bar = {"label": row[0], "figures": row[3], "verdict": found["verdict"]}
            bars.append(bar | {"point": point, "ends": sorted(ends)})
    return bars


def _by_layer(shares: list[list[float | None]]) -> list[tuple[int, float]]:
    return [(layer, sum(filter(None, heads)) / len(heads)) for layer, heads in enumerate(shares)]


def _shade(value: float | None, full: float = 1.0) -> str:
    """Blue for positive values and orange for negative ones, light enough for dark text."""
    strength = min(abs(value or 0) / (full or 1), 1) * 0.6
    return f"background:rgba({'213,94,0' if (value or 0) < 0 else '0,114,178'},{strength:.2f})"


def _chart(series: dict[str, Any], colours: dict[str, str], log_x: bool) -> dict[str, Any] | None:
    series = {name: kept for name, points in series.items() if (kept := [(x, y) for x, y in points if y is not None])}
    if not series:
        return None
    xs, ys = (sorted({point[axis] for points in series.values() for point in points}) for axis in (0, 1))
    spread = math.log if log_x else float
    margin = (ys[-1] - ys[0]) * 0.05 or abs(ys[0]) * 0.05 or 1
    low, high = ys[0] - margin, ys[-1] + margin

    def left(x: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (spread(x) - spread(xs[0])) / (spread(xs[-1]) - spread(xs[0]) or 1), 1)

    def top(y: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (y - low) / (high - low), 1)

    step = 10 ** math.floor(math.log10((high - low) / 2.5))
    step *= next(factor for factor in (1, 2, 5, 10) if (high - low) / (step * factor) <= 6)
    return {
        "lines": [
            {"name": name, "colour": colours[name], "points": [(left(x), top(y)) for x, y in points]}
            for name, points in series.items()
        ],
        "x_ticks": [(left(x), f"{x:g}") for x in xs[:: math.ceil(len(xs) / 7)]],
        "y_ticks": [
            (top(n * step), f"{n * step:.4g}") for n in range(math.ceil(low / step), math.floor(high / step) + 1)
        ],
    }
