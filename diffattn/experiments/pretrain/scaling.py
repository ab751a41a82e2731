"""Intervals over seeds, and how much larger a plain model must be to reach a differential one's loss."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from diffattn.evaluation.comparison import CONFIDENCE, t_quantile


def over_seeds(values: Sequence[float]) -> dict[str, Any]:
    """The mean, with Student's interval if there are two values or more."""
    mean = fmean(values)
    count = len(values)
    if count < 2:
        return {"mean": mean, "interval": None}
    half = t_quantile(CONFIDENCE, count - 1) * stdev(values) / math.sqrt(count)
    return {"mean": mean, "interval": [mean - half, mean + half]}


def size_ratio(ours: Sequence[int], our_losses: Any, plain: Sequence[int], plain_losses: Any) -> dict[str, Any]:
    """The parameters that the control needs for our loss, as a multiple of ours, at the middle of the sizes.

    The losses are [sizes, seeds]. Each seed gets a power law for each arm, which is a line in log loss against log
    size. The log of the ratio is the gap between the lines over the control's slope, and its interval is Fieller's.
    There is none if the slope may be flat, since any ratio would then fit.
    """
    middle = float(np.log(ours).mean())
    our_slopes, our_heights = np.polyfit(np.log(ours) - middle, np.log(our_losses), 1)
    slopes, heights = np.polyfit(np.log(plain) - middle, np.log(plain_losses), 1)
    gaps = our_heights - heights
    gap, slope = gaps.mean(), slopes.mean()
    fit = {"loss": math.exp(our_heights.mean()), "exponent": float(our_slopes.mean())}
    control_fit = {"loss": math.exp(heights.mean()), "exponent": float(slope)}
    found = {"parameters": math.exp(middle), "ratio": None, "interval": None, "fit": fit, "control_fit": control_fit}
    seeds = len(slopes)
    if seeds < 2 or slope >= 0:
        return found
    (of_gap, shared), (_, of_slope) = np.cov(gaps, slopes) * t_quantile(CONFIDENCE, seeds - 1) ** 2 / seeds
    # The ends of the interval are the roots of a·x² − 2b·x + c.
    a = slope**2 - of_slope
    b = gap * slope - shared
    c = gap**2 - of_gap
    if a <= 0:
        return found
    root = math.sqrt(max(b * b - a * c, 0))
    low, high = (b - root) / a, (b + root) / a
    if max(-low, high) > math.log(1000):
        return found
    return found | {"ratio": math.exp(gap / slope), "interval": [math.exp(low), math.exp(high)]}
