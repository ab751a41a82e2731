"""The results as rows, and their figures as text."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from diffattn.evaluation.results import Difference, Finding, Results, mean_of
from diffattn.evaluation.settings import HELD_OUT, TEXT
from diffattn.runs.plan import Plan

_MOST_MISTAKES = 8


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
        verdicts[1 + names.index(ours)] = found.in_words
    others = [column(other) for other in (HELD_OUT, TEXT) if other != key and other in results.measures]
    return [list(row) for row in zip(["", *names], column(key), differences, verdicts, *others, strict=True)]


def comparison_table(results: Results, finding: Finding) -> list[list[str]]:
    rows = [["measure", finding.against, finding.model, "difference [interval]", "samples that differ", "verdict"]]
    for key, found in finding.measures.items():
        measure = results.measures[key]
        means = [number(results.means[side][key], measure.style) for side in (finding.against, finding.model)]
        differing = f"{found.differing} of {found.units}" if found.units else ""
        rows.append([measure.label, *means, difference_in_words(found, measure.style), differing, found.in_words])
    return rows


def confusion_table(results: Results) -> list[list[str]]:
    """The mistakes that the models of the verdict make most. It is empty unless the answers are labels."""
    counts: dict[str, dict[str, float]] = {}
    for arm in results.arms:
        outcomes = [results.outcomes[model].get("test") for model in results.seeds[arm].values()]
        for mistake in (one for outcome in outcomes if outcome for one in outcome.details.get("confused", ())):
            own = counts.setdefault(
                f"{mistake['right']} taken for {mistake['taken_for']}", dict.fromkeys(results.arms, 0)
            )
            own[arm] += mistake["rows"] / len(outcomes)
    tuned = [arm for arm in results.arms if results.plan.arm(arm).role != "source"]
    most = sorted(counts, key=lambda name: (-sum(counts[name][arm] for arm in tuned), -sum(counts[name].values())))
    rows = [[name, *(f"{round(count, 1):g}" for count in counts[name].values())] for name in most[:_MOST_MISTAKES]]
    return [["", *results.arms], *rows] if rows else []


def distractor_table(results: Results) -> list[list[str]]:
    cells = {arm: own["qa"].details["cells"] for arm in results.seeds if "qa" in (own := results.outcomes[arm])}
    heading = ["", *(f"with {cell['distractors']}" for cell in next(iter(cells.values()), ()))]
    return [heading, *([arm, *(number(cell["exact_match"], ".0%") for cell in own)] for arm, own in cells.items())]


def lambda_table(results: Results) -> list[list[str]]:
    rows = [["", "early in training", "mean", "lowest layer", "highest layer"]]
    for arm in results.arms:
        facts = results.models[arm]
        if values := [value for _, value in facts.lambda_by_layer if value is not None]:
            early = [number(value, ".3f") for _, value in facts.curves.get("lambda", [])[:1]] or [""]
            rows.append([arm, *early, *(f"{summary(values):.3f}" for summary in (fmean, min, max))])
    return rows


def own_settings(plan: Plan) -> dict[str, str]:
    """For each retrofit, the settings in which it differs from another one, in words."""
    retrofits = [arm for arm in plan.trained_arms if arm.role == "retrofit" and arm.size == plan.arms[0].size]
    settings = {arm.name: arm.changes | arm.trained.recipe.outcome_settings() for arm in retrofits}
    found = {}
    for name, own in settings.items():
        keys = [key for key in own if any(other.get(key) != own[key] for other in settings.values())]
        shown = own | {"layers": own.get("layers") or "all"}
        found[name] = ", ".join(f"{key} {shown[key]}" for key in keys if shown[key] is not None)
    return {name: words for name, words in found.items() if words}


def difference_in_words(found: Difference, style: str) -> str:
    if found.difference is None:
        return number(None, style)
    interval = [amount(end, "+" + style).removesuffix(" points") for end in found.interval or ()]
    return amount(found.difference, "+" + style) + (f" [{', '.join(interval)}]" if interval else "")


def amount(difference: float, style: str) -> str:
    """That between two percentages is in points."""
    return format(difference, style).replace("%", " points")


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
