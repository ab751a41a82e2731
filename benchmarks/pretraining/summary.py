"""The tables of the study, from its result files."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.markdown import table
from diffattn.evaluation.comparison import CONFIDENCE, half_width
from diffattn.evaluation.results import scores_of
from diffattn.experiments.experiment import CONTROL


def with_figures(results: dict[str, Any]) -> list[dict[str, Any]]:
    """The arms of a pretraining, with each run's test figures in place of its scores."""
    for arm in results["arms"]:
        for name, key in (("test_loss", "held_out.loss"), ("test_accuracy", "held_out.right")):
            for run in arm["runs"]:
                run[name] = fmean(scores_of(results, arm["name"], key)[str(run["seed"])])
    return results["arms"]


def _over_seeds(values: list[float]) -> str:
    mean, half = fmean(values), half_width(values, CONFIDENCE)
    return f"{mean:+.3f} ({mean - half:+.3f} to {mean + half:+.3f})"


def _minus(rows: list[dict[str, Any]], first: str, second: str) -> str:
    return _over_seeds([row[first] - row[second] for row in rows])


def arms_table(results: dict[str, Any], collapses: list[dict[str, Any]]) -> str:
    controls = {arm["size"]: arm for arm in results["arms"] if arm["arm"] == CONTROL}
    rows = []
    for arm in sorted(results["arms"], key=lambda arm: (list(controls).index(arm["size"]), arm["arm"] != CONTROL)):
        own = [row for row in collapses if (row["size"], row["arm"]) == (arm["size"], arm["arm"])]
        losses = [run["test_loss"] for run in arm["runs"]]
        gaps = [loss - run["test_loss"] for loss, run in zip(losses, controls[arm["size"]]["runs"], strict=True)]
        against = [_over_seeds(gaps), _minus(own, "collapsed_loss", "loss")] if own else ["", ""]
        right = fmean(run["test_accuracy"] for run in arm["runs"])
        figures = [f"{fmean(losses):.3f}", ", ".join(f"{loss:.3f}" for loss in losses), f"{right:.1%}", *against]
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
