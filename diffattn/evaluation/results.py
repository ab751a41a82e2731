"""The scores of a run by arm, seed, measure and example, and the comparisons that its plan asks for."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from diffattn.evaluation.comparison import compare, headline_level, interval_level, sentence
from diffattn.evaluation.settings import Measure, Outcome
from diffattn.runs.plan import Comparison, Plan

Point = tuple[int, float]


@dataclass(frozen=True)
class Facts:
    """Of one model."""

    model_type: str
    variant: str | None
    finite: bool
    parameters: int
    cache_bytes_per_token: int
    lambda_by_layer: list[Point]
    precision: str
    tuned: bool
    curves: dict[str, list[Point]]  # of its training


@dataclass(frozen=True)
class CollapseFacts(Facts):
    """Of a model that was collapsed to one map, with what it takes to make it again."""

    kl: float
    agreement: float
    error_by_layer: list[Point]
    tokens: int
    seq_len: int
    has_data: bool


@dataclass(frozen=True)
class Cost:
    """Of one run of an arm."""

    parameters: int
    trained_parameters: int
    flops_per_token: float
    tokens: int | None
    memory: int
    disk: int


@dataclass(frozen=True)
class Choice:
    """The rate that an arm kept."""

    lr: float
    validation_loss_by_lr: list[tuple[float, float | None]]  # with `None` for a rate that diverged
    folders: dict[int, str]  # of its models at that rate, by seed


@dataclass(frozen=True)
class Difference:
    """Between two arms in one measure, as `compare` gives it."""

    difference: float | None
    interval: list[float] | None
    verdict: str
    seeds: int | None = None
    units: int | None = None
    differing: int | None = None
    needed: int | None = None
    needed_seeds: int | None = None
    is_tentative: bool | None = None  # against a control, on one seed, so the luck of the trainings is unknown

    @property
    def in_words(self) -> str:
        return f"perhaps {self.verdict}" if self.is_tentative and self.verdict in ("better", "worse") else self.verdict


@dataclass(frozen=True)
class Finding:
    model: str
    against: str
    verdict: str  # a sentence
    measures: dict[str, Difference]


@dataclass(frozen=True)
class Results:
    """A score that is not finite is `None`."""

    plan: Plan
    measures: dict[str, Measure]
    seeds: dict[str, dict[str, str]]  # by arm and seed, the name of a model. That of the first seed is the arm's.
    outcomes: dict[str, dict[str, Outcome]]  # by model and task
    models: dict[str, Facts]
    collapsed: dict[str, CollapseFacts] = field(default_factory=dict)
    of_forms: list[Comparison] = field(default_factory=list)  # with the second map off, or collapsed
    notes: list[str] = field(default_factory=list)
    overlap: dict[str, int] = field(default_factory=dict)
    device: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    costs: dict[str, Cost] = field(default_factory=dict)  # of the arms that were trained
    choices: dict[str, Choice] = field(default_factory=dict)

    @property
    def arms(self) -> list[str]:
        """Those of the plan, with the baseline first."""
        return [name for name in self.seeds if name in self.models]

    @property
    def interval_level(self) -> float:
        return interval_level(self.measures.values())

    @property
    def headline_level(self) -> float:
        return headline_level(len(self.plan.deciding))

    def scores(self, arm: str, key: str) -> dict[str, list[Any]]:
        """By seed, for those on which the measure was taken."""
        task, _, measure = key.partition(".")
        outcomes = {seed: self.outcomes[model].get(task) for seed, model in self.seeds[arm].items()}
        return {seed: found.scores[measure] for seed, found in outcomes.items() if found and measure in found.scores}

    @cached_property
    def means(self) -> dict[str, dict[str, float | None]]:
        by_arm = {arm: {key: list(self.scores(arm, key).values()) for key in self.measures} for arm in self.seeds}
        return {
            arm: {key: mean_of(list(map(mean_of, rows))) for key, rows in by_key.items() if rows}
            for arm, by_key in by_arm.items()
        }

    @cached_property
    def findings(self) -> list[Finding]:
        """The verdict, the advice, the report and the cards all read these."""
        return list(map(self._finding, [*self.plan.comparisons, *self.of_forms]))

    def finding(self, model: str, against: str) -> Finding | None:
        return next((found for found in self.findings if (found.model, found.against) == (model, against)), None)

    @cached_property
    def headline(self) -> dict[str, tuple[str, Difference]]:
        """For each arm that is judged, its strongest rival, and their difference in the measure that decides."""
        key = self.plan.measure
        by_arm: dict[str, list[tuple[str, Difference]]] = {}
        for comparison, found in zip(self.plan.comparisons, self.findings, strict=False):
            if key and comparison.decides:
                by_arm.setdefault(found.model, []).append((found.against, found.measures[key]))
        return {arm: min(rivals, key=lambda rival: self.lead_in(rival[1])) for arm, rivals in by_arm.items()}

    def lead_in(self, found: Difference) -> tuple[bool, bool, float]:
        """Orders the differences in the measure that decides, from the worst."""
        sign = self.measures[str(self.plan.measure)].better
        return found.difference is not None, found.verdict == "better", sign * (found.difference or 0)

    def _finding(self, comparison: Comparison) -> Finding:
        name, against = comparison.arm, comparison.against
        found = {key: self._difference(comparison, key) for key in self.means[name] if key in self.means[against]}
        quality = {self.measures[key].label: found[key].in_words for key in found if self.measures[key].better}
        return Finding(name, against, sentence(name, against, quality), found)

    def _difference(self, comparison: Comparison, key: str) -> Difference:
        """Seeds are paired, equal ones first. A source has one model, which stands beside each seed."""
        ours, theirs = self.scores(comparison.arm, key), self.scores(comparison.against, key)
        sides = [list(ours.values()), list(theirs.values())]
        has_control = self.plan.arm(comparison.against).role == "control"
        if len(theirs) > 1 or has_control:
            shared = [seed for seed in ours if seed in theirs]
            count = min(len(ours), len(theirs))
            sides = [[side[seed] for seed in dict.fromkeys([*shared, *side])][:count] for side in (ours, theirs)]
        level = self.headline_level if key == self.plan.measure else self.interval_level
        is_tentative = has_control and len(sides[0]) == 1 and comparison.decides
        return Difference(**compare(sides[0], sides[1], self.measures[key], level), is_tentative=is_tentative or None)


def mean_of(values: list[Any]) -> float | None:
    return None if None in values else fmean(values)


def finite_or_null(value: Any) -> Any:
    """Replace NaN and infinity with `None`, since JSON cannot hold them."""
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
