"""Paired differences between two models, and what may be said of them."""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from diffattn.evaluation.settings import Measure

TIE = "no measurable difference"
TOO_FEW = "too few samples to tell"
CONFIDENCE = 0.95
# Differences this small are floating-point noise, however regular they are.
_NOISE = 1e-4
# A tie has to rule out a difference of 5 points in a share, 0.05 nats in a loss, or 5% of any other figure.
_LARGEST_TIE = 0.05


def interval_level(measures: Iterable[Measure]) -> float:
    """The confidence level of each interval. It rises with the number of measures (Bonferroni's correction)."""
    return 1 - (1 - CONFIDENCE) / max(1, sum(measure.better != 0 for measure in measures))


def headline_level(comparisons: int) -> float:
    """Each comparison that the verdict rests on is a further chance of a false claim."""
    return 1 - (1 - CONFIDENCE) / max(comparisons, 1)


def fewest_units(level: float) -> int:
    """The fewest samples for a verdict. With fewer, one of two equal models would too often win them all."""
    return math.ceil(math.log2(2 / (1 - level)))


def t_quantile(level: float, degrees: int) -> float:
    """Half-width of Student's central interval."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(degrees, (1 + level) / 2))


@dataclass(frozen=True)
class _Spread:
    """What the rule needs of the differences by unit. So it can be asked about another number of them too."""

    mean: float
    variance: float  # without Bessel's correction
    differing: float  # the share of the units
    of_seeds: float  # their standard deviation
    is_adjusted: bool
    noise: float
    largest_tie: float
    level: float
    fewest: int

    def interval(self, units: int, seeds: int) -> tuple[float, float]:
        # Bonett and Price's adjustment for paired proportions: one more win for each side. Without it, a few answers
        # that all went one way would give an interval of no width.
        added = 2 * self.is_adjusted
        count = units + added
        middle = self.mean * units / count
        squares = units * (self.variance + (self.mean - middle) ** 2) + added * (1 + middle**2)
        of_units = t_quantile(self.level, count - 1) * math.sqrt(squares / (count - 1) / count)
        # Banerjee's sum keeps its level whichever of the two is the larger. Pooling them would not, with so few seeds.
        half = max(math.hypot(of_units, self.half_width_of(seeds)), self.noise)
        return middle - half, middle + half

    def half_width_of(self, seeds: int) -> float:
        return t_quantile(self.level, seeds - 1) * self.of_seeds / math.sqrt(seeds) if seeds > 1 else 0.0

    def tells(self, units: int, seeds: int) -> bool:
        """A difference, which must rest on enough units to be trusted, or a tie."""
        if units < self.fewest:
            return False
        low, high = self.interval(units, seeds)
        if low > 0 or high < 0:
            return round(units * self.differing) >= self.fewest
        return max(-low, high) <= self.largest_tie

    def needed(self, units: int, seeds: int) -> dict[str, int]:
        """The least that would tell, if the further differences were like those so far."""
        deciding = max(abs(self.mean), self.largest_tie - abs(self.mean))  # the half-width of a difference, or a tie
        enough = next(n for n in count(seeds) if self.half_width_of(n) <= deciding / math.sqrt(2) or n >= 999)
        most = units
        while not self.tells(most, enough) and most < 10**9:
            most *= 2
        needed = bisect_left(range(most), True, lo=units, key=lambda n: self.tells(n, enough))
        return {"needed": needed} | ({"needed_seeds": enough} if self.of_seeds else {})


def compare(scores: ArrayLike, baseline: ArrayLike, measure: Measure, level: float) -> dict[str, Any]:
    """Compare paired scores. A difference is claimed only if the interval is given and excludes zero.

    Each side has a score for each unit, or a row of those for each seed.
    """
    ours, theirs = np.array(scores, float, ndmin=2), np.array(baseline, float, ndmin=2)
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        broken = measure.better and np.isfinite(theirs).all()
        return {"difference": None, "interval": None, "verdict": "worse" if broken else "not finite"}
    by_seed, by_unit = (ours - theirs).mean(axis=1), (ours - theirs).mean(axis=0)
    mean, seeds, units = float(by_unit.mean()), len(by_seed), len(by_unit)
    size = float(max(abs(ours.mean()), abs(theirs.mean())))
    is_within_one = all(side.min() >= 0 and side.max() <= 1 for side in (ours, theirs))
    is_share = is_within_one and (measure.style.endswith("%") or measure.has_own_scale)
    noise = _NOISE * max(1, abs(float(theirs.mean())))
    differing = int((abs(by_unit) > noise).sum())
    is_absolute = measure.better and (is_share or not measure.has_own_scale)
    spread = _Spread(
        mean=mean,
        variance=float(by_unit.var()),
        differing=differing / units,
        of_seeds=float(by_seed.std(ddof=1)) if seeds > 1 else 0.0,
        is_adjusted=is_share and bool(measure.better),
        noise=noise,
        largest_tie=max(_LARGEST_TIE * (1 if is_absolute else size), 2 * noise),
        level=level,
        fewest=fewest_units(level if measure.better else CONFIDENCE),
    )
    found = {"difference": mean, "interval": None, "verdict": TOO_FEW}
    found |= {"seeds": seeds, "units": units, "differing": differing}
    if units < spread.fewest:
        return found | spread.needed(units, seeds)

    low, high = spread.interval(units, seeds)
    interval, excludes_zero = [max(low, -1), min(high, 1)] if is_share else [low, high], low > 0 or high < 0
    if not spread.tells(units, seeds):
        return found | {"interval": None if excludes_zero else interval} | spread.needed(units, seeds)
    words = ("better", "worse") if measure.better else ("higher", "lower")
    return found | {"interval": interval, "verdict": words[mean * (measure.better or 1) < 0] if excludes_zero else TIE}


def sentence(name: str, against: str, verdicts: dict[str, str]) -> str:
    """Sum up a comparison. `verdicts` maps the label of each measure of quality to its verdict."""
    if not verdicts:
        return f"{name} against {against}: no measure of quality was taken, so there is no verdict."
    parts: list[str] = []
    for kind in ("better", "worse", "perhaps better", "perhaps worse", "not finite", TOO_FEW, TIE):
        labels = [label for label, verdict in verdicts.items() if verdict == kind]
        if not labels:
            continue
        if kind == TIE and len(labels) > 1:
            where = f"{'the other' if parts else 'any of'} {len(labels)} measures"
        else:
            where = "; ".join(labels)
        parts.append(f"{kind.capitalize() if parts else kind} in {where}.")
    return f"{name} against {against}: {' '.join(parts)}"
