"""`report.html`: one page with no script and no outside resource. The template escapes every value."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from diffattn.evaluation.advice import advise
from diffattn.evaluation.pages import line_chart, template
from diffattn.evaluation.results import comparison_rows, difference_in_words
from diffattn.runs.old_results import upgraded_results

_CHARTS = ("position", "shots", "answer_absolute", "rest_absolute", "lambda", "training", "two_maps")


def render_report(results: dict[str, Any]) -> str:
    results = upgraded_results(results)
    advice = results["advice"] or asdict(advise(results, {name: name for name in results["models"]}))
    lead = None if advice["lead"] is None else results["comparisons"][advice["lead"]]
    return template(Path(__file__).with_name("report.html.jinja")).render(
        results=results,
        advice=advice,
        lead=lead,
        bars=_bars(results, lead) if lead else [],
        charts=_charts(results),
        details=partial(_details, results),
        rows=comparison_rows,
        shade=_shade,
    )


def _details(results: dict[str, Any], task: str) -> dict[str, Any]:
    """By arm, for the arms on which the task was measured."""
    outcomes = {arm: by_task[task] for arm, by_task in results["outcomes"].items() if task in by_task}
    return {arm: outcome["details"] for arm, outcome in outcomes.items() if outcome["details"]}


def _charts(results: dict[str, Any]) -> dict[str, Any]:
    """By name. One with nothing to show is `None`."""
    series: dict[str, dict[str, Any]] = {name: {} for name in _CHARTS}
    for arm, details in _details(results, "perplexity").items():
        series["position"][arm] = [(entry["to"], entry["perplexity"]) for entry in details["by_position"]]
    for arm, details in _details(results, "icl").items():
        series["shots"][arm] = [(entry["shots"], entry["accuracy"]) for entry in details["by_shots"]]
    for arm, details in _details(results, "attention").items():
        for key in ("answer_absolute", "rest_absolute"):
            layers = enumerate(details["by_layer_and_head"][key])
            series[key][arm] = [(layer, sum(filter(None, heads)) / len(heads)) for layer, heads in layers]
    for arm, model in results["models"].items():
        series["lambda"][arm] = model["lambda_by_layer"]
        series["training"][arm] = [(entry["step"], entry["mean"]) for entry in model["lambda_over_training"]]
    for arm, model in results["collapsed"].items():
        series["two_maps"][arm] = model["error_by_layer"]
    arms = list(results["outcomes"])
    return {name: line_chart(series[name], arms, log_x=name in ("position", "shots")) for name in _CHARTS}


def _bars(results: dict[str, Any], comparison: dict[str, Any]) -> list[dict[str, Any]]:
    """Each measure of quality as a point and an interval, in percent of the row's width. Better is to the right."""
    bars = []
    for key, found in comparison["measures"].items():
        measure = results["measures"][key]
        if not measure["better"]:
            continue
        point, ends = None, []
        if found["difference"] is not None:
            values = [found["difference"], *(found["interval"] or [])]
            reach = max(map(abs, values)) or 1
            point, *ends = [round(50 + 46 * measure["better"] * value / reach, 1) for value in values]
        bar = {"label": measure["label"], "figures": difference_in_words(found, measure["style"])}
        bars.append(bar | {"verdict": found["verdict"], "point": point, "ends": sorted(ends)})
    return bars


def _shade(value: float | None, full: float = 1.0) -> str:
    """Blue for positive values and orange for negative ones, light enough for dark text."""
    value = value or 0
    colour = "213,94,0" if value < 0 else "0,114,178"
    strength = min(abs(value) / (full or 1), 1) * 0.6
    return f"background:rgba({colour},{strength:.2f})"
