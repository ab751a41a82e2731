"""Puts the outcomes together as the content of `results.json`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from diffattn.evaluation.comparison import compare, interval_level, sentence
from diffattn.evaluation.settings import Measure, Task

RESULTS_FORMAT = 2
OFF = "off"
COLLAPSED = "collapsed"


@dataclass(frozen=True)
class Arm:
    """A model as it is, with its second map off, or collapsed to one map."""

    name: str
    model: int
    form: str  # "", OFF or COLLAPSED
    against: str | None  # the arm that it is compared with


def assemble(
    arms: Sequence[Arm],
    tasks: Sequence[Task],
    outcomes: dict[str, dict[str, Any]],
    extra_pairs: Sequence[tuple[str, str]] = (),
) -> dict[str, Any]:
    """Build the content of `results.json`. `outcomes` is keyed by arm and then by task."""
    measures = {f"{task.name}.{key}": measure for task in tasks for key, measure in task.measures.items()}
    scores = {
        arm: {f"{task}.{key}": values for task, outcome in by_task.items() for key, values in outcome["scores"].items()}
        for arm, by_task in outcomes.items()
    }
    level = interval_level(measures.values())
    comparisons = []
    pairs = [(arm.name, arm.against) for arm in arms if arm.against]
    for name, against in [*extra_pairs, *pairs]:
        shared = [key for key in measures if key in scores[name] and key in scores[against]]
        found = {key: compare(scores[name][key], scores[against][key], measures[key], level) for key in shared}
        quality = {measures[key].label: found[key]["verdict"] for key in shared if measures[key].better}
        comparisons.append(
            {"model": name, "against": against, "verdict": sentence(name, against, quality), "measures": found}
        )
    return {
        "format": RESULTS_FORMAT,
        "interval_level": level,
        "measures": {key: vars(measure) for key, measure in measures.items()},
        "means": {arm: {key: fmean(values) for key, values in by_key.items()} for arm, by_key in scores.items()},
        "comparisons": comparisons,
        "outcomes": outcomes,
    }


def finite_or_null(value: Any) -> Any:
    """Replace NaN and infinity with `None`, since JSON cannot hold them."""
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def comparison_rows(results: dict[str, Any], comparison: dict[str, Any]) -> list[list[str]]:
    """For the terminal and the report: measure, the two values, difference with interval, samples and verdict."""
    rows = []
    for key, found in comparison["measures"].items():
        measure = Measure(**results["measures"][key])
        means = [number(results["means"][comparison[side]][key], measure.style) for side in ("against", "model")]
        difference = difference_in_words(found, measure.style)
        samples = f"{found['differing']} of {found['units']}" if "units" in found else ""
        remark = f" (needs {found['needed']} or more)" if "needed" in found else ""
        rows.append([measure.label, *means, difference, samples, found["verdict"] + remark])
    return rows


def difference_in_words(found: dict[str, Any], style: str) -> str:
    difference = number(found["difference"], "+" + style)
    if not found["interval"]:
        return difference
    low, high = found["interval"]
    return f"{difference} [{low:+{style}}, {high:+{style}}]"


def number(value: float | None, style: str) -> str:
    return "not finite" if value is None else format(value, style)


def short_number(value: float) -> str:
    """As in 4096, 830M or 5.0e+19."""
    if value < 1e4:
        return f"{value:g}"
    value = float(f"{value:.3g}")
    for unit, size, limit in (("K", 1e3, 1e6), ("M", 1e6, 1e9), ("B", 1e9, 1e11)):
        if value < limit:
            return f"{value / size:g}{unit}"
    return f"{value:.1e}"
