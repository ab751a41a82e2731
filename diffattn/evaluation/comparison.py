"""Paired differences between two models, and what may be said of them."""

import math
from collections.abc import Iterable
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
# A tie has to rule out a difference of 5 points in a share, 0.05 nats in a loss, or 5% of a diagnostic.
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


def half_width(values: ArrayLike, level: float) -> float:
    """Of Student's interval for the mean. One value has none."""
    sample = np.asarray(values)
    size = len(sample)
    return t_quantile(level, size - 1) * float(sample.std(ddof=1)) / math.sqrt(size) if size > 1 else 0.0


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
    noise = _NOISE * max(1, abs(float(theirs.mean())))
    differing = int((abs(by_unit) > noise).sum())
    found = {"difference": mean, "interval": None, "verdict": TOO_FEW}
    found |= {"seeds": seeds, "units": units, "differing": differing}
    fewest = fewest_units(level if measure.better else CONFIDENCE)
    if units < fewest:
        return found | {"needed": fewest}

    is_share = measure.style.endswith("%") and all(side.min() >= 0 and side.max() <= 1 for side in (ours, theirs))
    # Bonett and Price's adjustment for paired proportions: one more win for each side. Without it, a few answers that
    # all went one way would give an interval of no width.
    sample = np.append(by_unit, [-1, 1]) if is_share and measure.better else by_unit
    of_units, of_seeds = half_width(sample, level), half_width(by_seed, level)
    # Banerjee's sum keeps its level whichever of the two is the larger. Pooling them would not, with so few seeds.
    half = max(math.hypot(of_units, of_seeds), noise)
    low, high = float(sample.mean()) - half, float(sample.mean()) + half
    interval = [max(low, -1), min(high, 1)] if is_share else [low, high]

    if low > 0 or high < 0:
        if differing < fewest:  # the interval rests on too few units to be trusted
            return found | {"needed": math.ceil(units * fewest / max(differing, 1))}
        words = ("better", "worse") if measure.better else ("higher", "lower")
        return found | {"interval": interval, "verdict": words[mean * (measure.better or 1) < 0]}
    scale = 1 if measure.better else float(max(abs(ours.mean()), abs(theirs.mean())))
    room = max(_LARGEST_TIE * scale, 2 * noise)
    if max(-low, high) <= room:
        return found | {"interval": interval, "verdict": TIE}
    deciding = max(abs(mean), room - abs(mean))  # the half-width that would show a difference, or a tie
    if of_seeds:
        deciding /= math.sqrt(2)
        spread = float(by_seed.std(ddof=1))
        enough = (n for n in count(seeds) if t_quantile(level, n - 1) * spread <= deciding * math.sqrt(n) or n >= 999)
        found["needed_seeds"] = next(enough)
    needed = math.ceil(units * (of_units / deciding) ** 2)
    return found | {"interval": interval, "needed": max(needed, units + (found.get("needed_seeds", seeds) == seeds))}


def sentence(name: str, against: str, verdicts: dict[str, str]) -> str:
    """Sum up a comparison. `verdicts` maps the label of each measure of quality to its verdict."""
    if not verdicts:
        return f"{name} against {against}: no measure of quality was taken, so there is no verdict."
    parts: list[str] = []
    for kind in ("better", "worse", "not finite", TOO_FEW, TIE):
        labels = [label for label, verdict in verdicts.items() if verdict == kind]
        if not labels:
            continue
        if kind == TIE and len(labels) > 1:
            where = f"{'the other' if parts else 'any of'} {len(labels)} measures"
        else:
            where = "; ".join(labels)
        parts.append(f"{kind.capitalize() if parts else kind} in {where}.")
    return f"{name} against {against}: {' '.join(parts)}"
