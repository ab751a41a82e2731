"""Paired differences between two models, and what may be said of them."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Any

from diffattn.evaluation.settings import Measure

TIE = "no measurable difference"
TOO_FEW = "too few samples to tell"
CONFIDENCE = 0.95
# Differences this small are floating-point noise, however regular they are.
_NOISE = 1e-4
# A tie has to rule out a difference of half the scale: 50 points of a share, or half of the larger loss.
_LARGEST_TIE = 0.5


def interval_level(measures: Iterable[Measure]) -> float:
    """The confidence level of each interval. It rises with the number of measures (Bonferroni's correction)."""
    return 1 - (1 - CONFIDENCE) / max(1, sum(measure.better != 0 for measure in measures))


def fewest_units(level: float) -> int:
    """The fewest samples for a verdict. With fewer, one of two equal models would too often win them all."""
    return math.ceil(math.log2(2 / (1 - level)))


def t_quantile(level: float, degrees: int) -> float:
    """Half-width of Student's central interval."""
    from scipy.special import stdtrit  # slow to import

    return float(stdtrit(degrees, (1 + level) / 2))


def compare(scores: Sequence[float], baseline: Sequence[float], measure: Measure, level: float) -> dict[str, Any]:
    """Compare two models' paired scores. A difference is claimed only if the interval is given and excludes zero."""
    differences = [a - b for a, b in zip(scores, baseline, strict=True)]
    if not all(map(math.isfinite, differences)):
        broken = measure.better and all(map(math.isfinite, baseline))
        return {"difference": None, "interval": None, "verdict": "worse" if broken else "not finite"}
    mean = fmean(differences)
    units = len(differences)
    noise = _NOISE * max(1, abs(fmean(baseline)))
    differing = sum(abs(difference) > noise for difference in differences)
    found = {"difference": mean, "interval": None, "verdict": TOO_FEW, "units": units, "differing": differing}
    fewest = fewest_units(level if measure.better else CONFIDENCE)
    if units < fewest:
        return found | {"needed": fewest}

    is_share = measure.style.endswith("%") and all(0 <= score <= 1 for score in (*scores, *baseline))
    # Bonett and Price's adjustment for paired proportions: one more win for each side. Without it, a few answers that
    # all went one way would give an interval of no width.
    sample = [*differences, -1, 1] if is_share and measure.better else differences
    half = max(t_quantile(level, len(sample) - 1) * stdev(sample) / math.sqrt(len(sample)), noise)
    low, high = fmean(sample) - half, fmean(sample) + half
    interval = [max(low, -1), min(high, 1)] if is_share else [low, high]

    if low > 0 or high < 0:
        if differing < fewest:  # the interval rests on too few units to be trusted
            return found | {"needed": math.ceil(units * fewest / max(differing, 1))}
        if measure.better:
            verdict = "better" if mean * measure.better > 0 else "worse"
        else:
            verdict = "higher" if mean > 0 else "lower"
        return found | {"interval": interval, "verdict": verdict}
    scale = 1 if is_share else max(abs(fmean(scores)), abs(fmean(baseline)))
    room = max(_LARGEST_TIE * scale, 2 * noise)
    if max(-low, high) > room:
        deciding = max(abs(mean), room - abs(mean))  # the half-width that would show a difference, or a tie
        return found | {"interval": interval, "needed": max(math.ceil(units * (half / deciding) ** 2), units + 1)}
    return found | {"interval": interval, "verdict": TIE}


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
