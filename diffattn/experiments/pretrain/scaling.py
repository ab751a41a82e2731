"""Intervals over seeds, and how much larger a plain model must be to reach a differential one's loss."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from diffattn.evaluation.comparison import CONFIDENCE, t_quantile


def over_seeds(values: Sequence[float]) -> dict[str, Any]:
    """The mean, with Student's interval if there are two values or more."""
    mean, count = fmean(values), len(values)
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
    gaps, seeds = our_heights - heights, len(slopes)
    gap, slope = gaps.mean(), slopes.mean()
    fits = {
        side: {"loss": math.exp(height.mean()), "exponent": float(exponent.mean())}
        for side, height, exponent in (("fit", our_heights, our_slopes), ("control_fit", heights, slopes))
    }
    found = {"parameters": math.exp(middle), "ratio": None, "interval": None, **fits}
    if seeds < 2 or slope >= 0:
        return found
    (of_gap, shared), (_, of_slope) = np.cov(gaps, slopes) * t_quantile(CONFIDENCE, seeds - 1) ** 2 / seeds
    a, b, c = slope**2 - of_slope, gap * slope - shared, gap**2 - of_gap
    if a <= 0:
        return found
    low, high = ((b + sign * math.sqrt(max(b * b - a * c, 0))) / a for sign in (-1, 1))
    if max(-low, high) > math.log(1000):
        return found
    return found | {"ratio": math.exp(gap / slope), "interval": [math.exp(low), math.exp(high)]}
