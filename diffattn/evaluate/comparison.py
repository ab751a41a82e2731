"""Paired differences between two models, and what may be said of them."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from diffattn.evaluate.settings import Measure

TIE = "no measurable difference"
CONFIDENCE = 0.95
# Differences this small are floating-point noise, however regular they are.
_NOISE = 1e-4
# With fewer units that differ, even a clean sweep has a chance above 5%.
FEWEST_DIFFERING = 6


def t_quantile(level: float, degrees: int) -> float:
    """Half-width of Student's central interval. With t = √ν·tan θ, the density of θ goes as cos^(ν−1) θ."""
    edges = np.linspace(0, math.pi / 2, 100_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(level, mass / mass[-1], edges[1:]))


def compare(scores: Sequence[float], baseline: Sequence[float], measure: Measure, level: float) -> dict[str, Any]:
    differences = [a - b for a, b in zip(scores, baseline, strict=True)]
    if not all(map(math.isfinite, differences)):
        broken = measure.better and all(map(math.isfinite, baseline))
        return {"difference": None, "interval": None, "verdict": "worse" if broken else "not finite"}
    mean, count = fmean(differences), len(differences)
    if count < 2:
        return {"difference": mean, "interval": None, "verdict": TIE}
    half = t_quantile(level, count - 1) * stdev(differences) / math.sqrt(count)
    noise = _NOISE * max(1, abs(fmean(baseline)))
    verdict, differing = TIE, sum(abs(difference) > noise for difference in differences)
    if abs(mean) > max(half, noise) and differing >= FEWEST_DIFFERING:
        by_quality = "better" if mean * measure.better > 0 else "worse"
        verdict = by_quality if measure.better else "higher" if mean > 0 else "lower"
    return {
        "difference": mean,
        "interval": [mean - half, mean + half],
        "verdict": verdict,
        "units": count,
        "differing": differing,
    }


def sentence(name: str, against: str, verdicts: dict[str, str]) -> str:
    """`verdicts` holds the measures of quality, by label."""
    if not verdicts:
        return f"{name} against {against}: only diagnostics were measured, so there is no verdict."
    parts = [
        f"{kind} in {'; '.join(labels)}"
        for kind in ("better", "worse", "not finite")
        if (labels := [label for label, verdict in verdicts.items() if verdict == kind])
    ]
    ties = list(verdicts.values()).count(TIE)
    parts += [f"{TIE} in {'the other' if parts else 'any of'} {ties} measure{'s' * (ties > 1)}"] if ties else []
    return (
        f"{name} against {against}: " + ". ".join([parts[0], *(part[0].upper() + part[1:] for part in parts[1:])]) + "."
    )
