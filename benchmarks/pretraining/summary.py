"""The tables of the study, from its result files."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.markdown import table
from diffattn.experiments.pretrain.arms import CONTROL
from diffattn.experiments.pretrain.results import in_words
from diffattn.experiments.pretrain.scaling import over_seeds


def _minus(rows: list[dict[str, Any]], first: str, second: str) -> str:
    return in_words(over_seeds([row[first] - row[second] for row in rows]), "+.3f")


def arms_table(results: dict[str, Any], collapses: list[dict[str, Any]]) -> str:
    differences, rows = {(c["size"], c["arm"]): c["test_loss"] for c in results["comparisons"]}, []
    sizes = list(results["evaluations"])
    for arm in sorted(results["arms"], key=lambda arm: (sizes.index(arm["size"]), arm["arm"] != CONTROL)):
        key = arm["size"], arm["arm"]
        own = [row for row in collapses if (row["size"], row["arm"]) == key]
        seeds = ", ".join(f"{run['test_loss']:.3f}" for run in arm["runs"])
        against = [in_words(differences[key], "+.3f"), _minus(own, "collapsed_loss", "loss")] if own else ["", ""]
        figures = [f"{arm['test_loss']['mean']:.3f}", seeds, f"{arm['test_accuracy']['mean']:.1%}", *against]
        rows.append([arm["size"].replace("x", "×"), arm["arm"], f"{arm['parameters']:,}", f"{arm['lr']:g}", *figures])
    header = [
        "size",
        "arm",
        "parameters",
        "rate",
        "test loss",
        "by seed",
        "right",
        "minus the control",
        "collapsing adds",
    ]
    return table(header, rows)


def midway_table(runs: list[dict[str, Any]]) -> str:
    rows = []
    for points in map(list, zip(*(run["points"] for run in runs), strict=True)):
        means = [f"{fmean(point[key] for point in points):.3f}" for key in ("control_loss", "loss")]
        differences = [_minus(points, "loss", "control_loss"), _minus(points, "collapsed_loss", "loss")]
        rows.append([f"{round(points[0]['tokens'], -4):,.0f}", *means, *differences])
    return table(["tokens since conversion", "control", "converted", "minus the control", "collapsing adds"], rows)


def tables(folder: Path) -> dict[str, str]:
    """Those of the parts that have results in `folder`."""
    found = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    parts = {task: arms_table(found[task]["pretrain"], found[task]["collapsed"]) for task in found if task != "midway"}
    return dict(sorted((parts | ({"midway": midway_table(found["midway"])} if "midway" in found else {})).items()))
