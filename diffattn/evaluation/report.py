"""`report.html`: one page with no script and no outside resource. The template escapes every value."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from diffattn.evaluation.advice import advise
from diffattn.evaluation.pages import line_chart, template
from diffattn.evaluation.results import comparison_rows


def render_report(results: dict[str, Any]) -> str:
    arms = list(results["outcomes"])

    def details(task: str) -> dict[str, Any]:
        found = {arm: outcomes.get(task, {}).get("details") for arm, outcomes in results["outcomes"].items()}
        return {arm: value for arm, value in found.items() if value}

    def chart(series: dict[str, Sequence[Sequence[float | None]]], log_x: bool = False) -> dict[str, Any] | None:
        return line_chart(series, arms, log_x)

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
    page = template(Path(__file__).with_name("report.html.jinja"))
    advice = results.get("advice") or asdict(advise(results, {name: name for name in models}))
    lead = None if advice["lead"] is None else results["comparisons"][advice["lead"]]
    opening = {"advice": advice, "lead": lead, "bars": lead and _bars(results, lead)}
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
