"""Puts the runs together as the content of `results.json`, with a sentence for each comparison."""

from collections.abc import Sequence
from typing import Any

from diffattn.evaluation.results import short_number
from diffattn.experiments.pretrain.arms import CONTROL
from diffattn.experiments.pretrain.scaling import over_seeds, size_ratio

RESULTS_FORMAT = 1
_LEAST_SPREAD = 1.2  # of the largest size over the smallest


def assemble(arms: list[dict[str, Any]]) -> dict[str, Any]:
    """`arms` has an entry for each arm of each size. A seed whose run diverged is not among its `runs`."""
    controls = {arm["size"]: arm for arm in arms if arm["arm"] == CONTROL}
    comparisons = [_compare(arm, controls[arm["size"]]) for arm in arms if controls and arm["arm"] != CONTROL]
    scaling = []
    if len(controls) > 1:
        for name in dict.fromkeys(comparison["arm"] for comparison in comparisons):
            scaling.append(_scaling(name, [arm for arm in arms if arm["arm"] == name], list(controls.values())))
    for arm in arms:
        arm |= {key: over_seeds([run[key] for run in arm["runs"]]) for key in ("test_loss", "test_accuracy")}
    return {"format": RESULTS_FORMAT, "arms": arms, "comparisons": comparisons, "scaling": scaling}


def in_words(found: dict[str, Any], style: str) -> str:
    if not found["interval"]:
        return f"{found['mean']:{style}}"
    low, high = found["interval"]
    return f"{found['mean']:{style}} ({low:{style}} to {high:{style}})"


def _by_seed(arms: Sequence[dict[str, Any]], key: str) -> list[list[float]]:
    """For each arm, its values in the seeds that all of them finished."""
    seeds = set.intersection(*({run["seed"] for run in arm["runs"]} for arm in arms))
    return [[run[key] for run in arm["runs"] if run["seed"] in seeds] for arm in arms]


def _compare(arm: dict[str, Any], control: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for key in ("test_loss", "test_accuracy"):
        ours, theirs = _by_seed([arm, control], key)
        found[key] = over_seeds([a - b for a, b in zip(ours, theirs, strict=True)])
    interval = found["test_loss"]["interval"]
    if interval is None:
        outcome, words = "one seed", "One seed cannot tell whether that is chance."
    elif interval[0] <= 0 <= interval[1]:
        outcome, words = "no measurable difference", "That is no measurable difference."
    else:
        outcome = "better" if interval[1] < 0 else "worse"
        words = f"It is {outcome}."
    difference = in_words(found["test_loss"], "+.4f")
    verdict = f"At {arm['size']}, the test loss of {arm['arm']} minus the control's is {difference}. {words}"
    return {"size": arm["size"], "arm": arm["arm"], **found, "outcome": outcome, "verdict": verdict}


def _scaling(name: str, ours: list[dict[str, Any]], controls: list[dict[str, Any]]) -> dict[str, Any]:
    sizes = [arm["parameters"] for arm in ours]
    plain = [arm["parameters"] for arm in controls]
    losses = _by_seed(ours + controls, "test_loss")
    cannot = f"The data cannot tell what size {name} is worth"
    if max(sizes) < _LEAST_SPREAD * min(sizes) or min(map(min, losses)) <= 0:
        return {"arm": name, "ratio": None, "verdict": f"{cannot}: no curve can be fitted to these sizes."}
    found = size_ratio(sizes, losses[: len(ours)], plain, losses[len(ours) :])
    if len(losses[0]) < 2:
        return {"arm": name, **found, "verdict": f"{cannot}: that takes at least two seeds."}
    if found["ratio"] is None:
        return {"arm": name, **found, "verdict": f"{cannot}: the control's loss does not clearly fall with size."}
    low, high = found["interval"]
    verdict = (
        f"To reach the loss of {name} at {short_number(found['parameters'])} parameters, plain attention needs "
        f"{found['ratio']:.2f} times as many ({low:.2f} to {high:.2f})."
    )
    if low <= 1 <= high:
        verdict += " The data cannot tell that from 1."
    if not min(plain) <= found["parameters"] * found["ratio"] <= max(plain):
        verdict += " That size is outside those that were trained."
    return {"arm": name, **found, "verdict": verdict}
