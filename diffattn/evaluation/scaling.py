"""How much larger a plain model must be to reach a differential one's loss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from diffattn.evaluation.comparison import CONFIDENCE, t_quantile
from diffattn.evaluation.results import Results, mean_of
from diffattn.evaluation.settings import HELD_OUT
from diffattn.evaluation.tables import short_number
from diffattn.runs.plan import Arm, Comparison

_LEAST_SPREAD = 1.2  # of the largest size over the smallest


@dataclass(frozen=True)
class Scaling:
    arm: str
    verdict: str
    ratio: float | None
    interval: list[float] | None = None
    parameters: float | None = None  # at which the ratio holds


def series_of(arm: Arm) -> str:
    """Its name at any size."""
    return arm.name.removeprefix(f"{arm.size}-")


def scaling_of(results: Results) -> list[Scaling]:
    """For each arm that has controls of several sizes."""
    plan = results.plan
    by_series: dict[str, list[Comparison]] = {}
    for comparison in plan.deciding if plan.has_control else ():
        by_series.setdefault(series_of(plan.arm(comparison.arm)), []).append(comparison)
    found = []
    for name, pairs in by_series.items():
        if len({plan.arm(pair.arm).size for pair in pairs}) < 2:
            continue
        arms = [*(pair.arm for pair in pairs), *(pair.against for pair in pairs)]
        by_seed = [results.scores(arm, HELD_OUT) for arm in arms]
        seeds = [seed for seed in by_seed[0] if all(seed in others for others in by_seed)]
        losses = np.array([[mean_of(scores[seed]) for seed in seeds] for scores in by_seed], float)
        sizes, count = [results.costs[arm].parameters for arm in arms], len(pairs)
        found.append(Scaling(name, **worth(name, sizes[:count], losses[:count], sizes[count:], losses[count:])))
    return found


def worth(name: str, sizes: Sequence[int], losses: Any, plain: Sequence[int], plain_losses: Any) -> dict[str, Any]:
    cannot = f"The data cannot tell what size {name} is worth"
    if max(sizes) < _LEAST_SPREAD * min(sizes) or min(losses.min(), plain_losses.min()) <= 0:
        return {"ratio": None, "verdict": f"{cannot}: no curve can be fitted to these sizes."}
    found = size_ratio(sizes, losses, plain, plain_losses)
    if losses.shape[1] < 2:
        return found | {"verdict": f"{cannot}: that takes at least two seeds."}
    if found["ratio"] is None:
        return found | {"verdict": f"{cannot}: the control's loss does not clearly fall with size."}
    low, high = found["interval"]
    verdict = (
        f"To reach the loss of {name} at {short_number(found['parameters'])} parameters, plain attention needs "
        f"{found['ratio']:.2f} times as many ({low:.2f} to {high:.2f})."
    )
    if low <= 1 <= high:
        verdict += " The data cannot tell that from 1."
    if not min(plain) <= found["parameters"] * found["ratio"] <= max(plain):
        verdict += " That size is outside those that were trained."
    return found | {"verdict": verdict}


def size_ratio(ours: Sequence[int], our_losses: Any, plain: Sequence[int], plain_losses: Any) -> dict[str, Any]:
    """The parameters that the control needs for our loss, as a multiple of ours, at the middle of the sizes.

    The losses are [sizes, seeds]. Each seed gets a power law for each arm, which is a line in log loss against log
    size. The log of the ratio is the gap between the lines over the control's slope, and its interval is Fieller's.
    There is none if the slope may be flat, since any ratio would then fit.
    """
    middle = float(np.log(ours).mean())
    _, our_heights = np.polyfit(np.log(ours) - middle, np.log(our_losses), 1)
    slopes, heights = np.polyfit(np.log(plain) - middle, np.log(plain_losses), 1)
    gaps = our_heights - heights
    gap, slope = gaps.mean(), slopes.mean()
    found = {"parameters": math.exp(middle), "ratio": None, "interval": None}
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
