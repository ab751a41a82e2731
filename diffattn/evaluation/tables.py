"""The results as rows, and their figures as text."""

from statistics import fmean
from typing import Any

from diffattn.evaluation.results import HELD_OUT, TEXT, Results, compared, scores_of


class HasResults:
    results: Results

    def to_pandas(self) -> Any:
        """A row for each arm, seed and measure. A model that was not fine-tuned has no seed."""
        import pandas  # slow to import

        rows = [
            (arm, int(seed) if seed.isdigit() else None, key, None if None in scores else fmean(scores), len(scores))
            for arm, means in self.results.get("means", {}).items()
            for key in means
            for seed, scores in scores_of(self.results, arm, key).items()
        ]
        table = pandas.DataFrame(rows, columns=["arm", "seed", "measure", "value", "samples"])
        return table.astype({"seed": "Int64", "value": float})


def score_table(results: Results) -> list[list[str]]:
    """For the terminal and the report: a row for each arm, with the headline's measure first."""
    headline = results["headline"]
    names = [name for name in results["seeds"] if name in results["models"]]

    def column(key: str) -> list[str]:
        measure, means = results["measures"][key], (results["means"][name] for name in names)
        return [measure["label"], *(number(mean[key], measure["style"]) if key in mean else "" for mean in means)]

    if not headline:  # then the measures are many, and each has a row
        return [["", *names], *map(column, results["measures"])]
    key = headline["measure"]
    baseline = "control" if headline["has_control"] and results.get("arms") else headline["pairs"][0][1]
    differences = [f"minus {baseline} [interval]", *[""] * len(names)]
    verdicts = ["verdict", *[""] * len(names)]
    for ours, other in headline["pairs"]:
        found = compared(results, ours, other, key)
        differences[1 + names.index(ours)] = difference_in_words(found, results["measures"][key]["style"])
        verdicts[1 + names.index(ours)] = found["verdict"]
    others = [column(other) for other in (HELD_OUT, TEXT) if other != key and other in results["measures"]]
    return [list(row) for row in zip(["", *names], column(key), differences, verdicts, *others, strict=True)]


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
