"""`report.html` of a pretraining: one page with no script and no outside resource."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from diffattn.evaluation.pages import line_chart, template
from diffattn.evaluation.results import comparison_rows, finite_or_null
from diffattn.experiments.pretrain.arms import CONTROL
from diffattn.experiments.pretrain.results import in_words
from diffattn.weights.json_files import write_object

_FIRST_SHOWN = 0.15  # of a run. The fall of the loss before that would flatten the rest of its curve.
_MOST_LAYERS = 7


def write_report(results: dict[str, Any], folder: Path) -> None:
    write_object(folder / "results.json", finite_or_null(results))
    (folder / "report.html").write_text(render_report(results), encoding="utf-8", errors="replace")


def render_report(results: dict[str, Any]) -> str:
    names = sorted(dict.fromkeys(arm["arm"] for arm in results["arms"]), key=lambda name: name != CONTROL)
    by_size = {size: [arm for arm in results["arms"] if arm["size"] == size] for size in results["evaluations"]}
    charts = {size: _charts(arms, names, results) for size, arms in by_size.items()}
    page = template(Path(__file__).with_name("report.html.jinja"))
    scaling = _scaling_chart(results, names) if len(by_size) > 1 else None
    return page.render(
        results=results, by_size=by_size, charts=charts, scaling=scaling, rows=comparison_rows, words=in_words
    )


def _banded(points: Iterable[tuple[float, float]]) -> list[tuple[float, ...]]:
    """At each x, the mean of the seeds, the lowest and the highest."""
    values = defaultdict(list)
    for x, y in points:
        values[x].append(y)
    return [(x, fmean(ys), min(ys), max(ys)) for x, ys in sorted(values.items())]


def _charts(arms: list[dict[str, Any]], names: list[str], results: dict[str, Any]) -> dict[str, Any]:
    per_step = results["tokens_per_step"]
    first = _FIRST_SHOWN * results["settings"]["max_steps"]

    def curves(key: str, since: float = 0, in_flops: bool = False) -> dict[str, Any] | None:
        series = {}
        for arm in arms:
            unit = per_step * (arm["flops_per_token"] if in_flops else 1)
            points = ((step * unit, value) for run in arm["runs"] for step, value in run[key] if step >= since)
            series[arm["arm"]] = _banded(points)
        return line_chart(series, names)

    return {
        "tokens": curves("validation_loss", first),
        "flops": curves("validation_loss", first, in_flops=True),
        "gradients": curves("gradient_norm"),
        "lambda": {arm["arm"]: _lambda_chart(arm, per_step) for arm in arms},
    }


def _lambda_chart(arm: dict[str, Any], per_step: float) -> dict[str, Any] | None:
    points = defaultdict(list)
    for run in arm["runs"]:
        for step, by_layer in run["lambda"]:
            for layer, value in by_layer.items():
                points[f"layer {layer}"].append((step * per_step, value))
    layers = list(points)
    shown = sorted({round(n * (len(layers) - 1) / (_MOST_LAYERS - 1)) for n in range(_MOST_LAYERS) if layers})
    return line_chart({layers[n]: _banded(points[layers[n]]) for n in shown}, [layers[n] for n in shown])


def _scaling_chart(results: dict[str, Any], names: list[str]) -> dict[str, Any]:
    def points(name: str) -> Any:
        arms = (arm for arm in results["arms"] if arm["arm"] == name)
        return _banded((arm["parameters"], run["test_loss"]) for arm in arms for run in arm["runs"])

    measured = {name: points(name) for name in names}
    fitted = {}
    for found in (found for found in results["scaling"] if "fit" in found):
        for name, fit in ((CONTROL, found["control_fit"]), (found["arm"], found["fit"])):
            fitted[name] = [(x, fit["loss"] * (x / found["parameters"]) ** fit["exponent"]) for x, *_ in measured[name]]
    return {"measured": line_chart(measured, names, log_x=True), "fitted": line_chart(fitted, names, log_x=True)}
