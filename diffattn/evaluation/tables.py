"""The results as rows, and their figures as text."""

from dataclasses import dataclass, field
from typing import Any

from diffattn.evaluation.results import Difference, Results, mean_of
from diffattn.evaluation.settings import HELD_OUT, TEXT
from diffattn.runs.plan import Plan


@dataclass(frozen=True)
class HasScores:
    scores: Results | None = field(default=None, kw_only=True, repr=False)  # `results` in its typed form

    def to_pandas(self) -> Any:
        """A row for each arm, seed and measure. A model that was not fine-tuned has no seed."""
        import pandas  # slow to import

        rows = [
            (arm, int(seed) if seed.isdigit() else None, key, mean_of(scores), len(scores))
            for results in filter(None, [self.scores])
            for arm, means in results.means.items()
            for key in means
            for seed, scores in results.scores(arm, key).items()
        ]
        table = pandas.DataFrame(rows, columns=["arm", "seed", "measure", "value", "samples"])
        return table.astype({"seed": "Int64", "value": float})


def score_table(results: Results) -> list[list[str]]:
    """For the terminal and the report: a row for each arm, with the measure that decides first."""
    names, key = results.arms, results.plan.measure

    def column(key: str) -> list[str]:
        measure, means = results.measures[key], (results.means[name] for name in names)
        return [measure.label, *(number(mean[key], measure.style) if key in mean else "" for mean in means)]

    if not key:  # then the measures are many, and each has a row
        return [["", *names], *map(column, results.measures)]
    rivals = {other for other, _ in results.headline.values()}
    rival = min(rivals) if len(rivals) == 1 else "its control" if results.plan.has_control else "its rival"
    differences = [f"minus {rival} [interval]", *[""] * len(names)]
    verdicts = ["verdict", *[""] * len(names)]
    for ours, (_, found) in results.headline.items():
        differences[1 + names.index(ours)] = difference_in_words(found, results.measures[key].style)
        verdicts[1 + names.index(ours)] = found.verdict
    others = [column(other) for other in (HELD_OUT, TEXT) if other != key and other in results.measures]
    return [list(row) for row in zip(["", *names], column(key), differences, verdicts, *others, strict=True)]


def own_settings(plan: Plan) -> dict[str, str]:
    """For each retrofit, the settings in which it differs from another one, in words."""
    retrofits = [arm for arm in plan.trained_arms if arm.role == "retrofit" and arm.size == plan.arms[0].size]
    settings = {arm.name: arm.changes | arm.trained.recipe.outcome_settings() for arm in retrofits}
    found = {}
    for name, own in settings.items():
        keys = [key for key in own if any(other.get(key) != own[key] for other in settings.values())]
        found[name] = ", ".join(f"{key} {'all' if own[key] is None else own[key]}" for key in keys)
    return {name: words for name, words in found.items() if words}


def difference_in_words(found: Difference, style: str) -> str:
    difference = number(found.difference, "+" + style)
    if not found.interval:
        return difference
    low, high = found.interval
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
