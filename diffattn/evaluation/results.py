"""Puts the outcomes together as the content of `results.json`."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any

from diffattn.evaluation.comparison import CONFIDENCE, compare, interval_level, sentence
from diffattn.evaluation.settings import Measure, Task
from diffattn.weights.model import Checkpoint

RESULTS_FORMAT = 3
OFF = "off"
COLLAPSED = "collapsed"
HELD_OUT = "held_out.loss"
TEXT = "perplexity.loss"

Results = dict[str, Any]  # the content of results.json
Pair = tuple[str, str]  # an arm, and the one that it is compared with


@dataclass(frozen=True)
class Arm:
    """A model as it is, with its second map off, or collapsed to one map."""

    name: str
    model: Checkpoint
    against: str | None = None
    form: str = ""  # or OFF or COLLAPSED
    repeats: str | None = None  # the arm of which it is a further seed

    @property
    def seed(self) -> str:
        """Of its latest training, if that is on record."""
        return str((self.model.last_finetune or {}).get("recipe", {}).get("seed", ""))

    def takes(self, task: Task) -> bool:
        measures_quality = any(measure.better for measure in task.measures.values())
        return task.ablated if self.form else (measures_quality or not self.repeats)

    def in_form(self, form: str) -> "Arm":
        name = f"{self.name}, {'second map off' if form == OFF else form}"
        return Arm(name, self.model, self.name, form)


def assemble(arms: Sequence[Arm], tasks: Sequence[Task], measured: Results, pairs: Sequence[Pair] = ()) -> Results:
    """Add the comparisons to what was `measured`: the `outcomes`, `models` and `settings`. `pairs` come first."""
    measures = {f"{task.name}.{key}": measure for task in tasks for key, measure in task.measures.items()}
    if TEXT in measures and not measured["settings"]["text"]:
        measures[TEXT] = replace(measures[TEXT], label="forgetting (loss on packaged text)")
    seeds: dict[str, dict[str, str]] = {}
    for arm in arms:
        seeds.setdefault(arm.repeats or arm.name, {})[arm.seed] = arm.name
    results = {"format": RESULTS_FORMAT, **measured, "seeds": seeds}
    results["measures"] = {key: asdict(measure) for key, measure in measures.items()}
    results["interval_level"] = interval_level(measures.values())
    scores = {name: {key: scores_of(results, name, key) for key in measures} for name in seeds}
    results["means"] = {
        name: {key: fmean(map(fmean, rows.values())) for key, rows in by_key.items() if rows}
        for name, by_key in scores.items()
    }
    pairs = list(dict.fromkeys([*pairs, *((arm.name, arm.against) for arm in arms if arm.against)]))
    results["headline"] = _headline(results, pairs)
    results["comparisons"] = []
    for name, against in pairs:
        shared = [key for key in results["means"][name] if key in results["means"][against]]
        found = {key: compared(results, name, against, key) for key in shared}
        quality = {measures[key].label: found[key]["verdict"] for key in found if measures[key].better}
        verdict = sentence(name, against, quality)
        results["comparisons"].append({"model": name, "against": against, "verdict": verdict, "measures": found})
    return results


def scores_of(results: Results, arm: str, key: str) -> dict[str, list[float]]:
    """By seed, for those on which the measure was taken."""
    task, measure = key.split(".")
    outcomes = {seed: results["outcomes"][model].get(task) for seed, model in results["seeds"][arm].items()}
    return {seed: found["scores"][measure] for seed, found in outcomes.items() if found and measure in found["scores"]}


def compared(results: Results, name: str, against: str, key: str, first_seed: bool = False) -> dict[str, Any]:
    """Seeds are paired. A source, which has one model, stands beside each seed."""
    headline = results["headline"] or {"measure": None, "has_control": False}
    ours, theirs = scores_of(results, name, key), scores_of(results, against, key)
    if len(theirs) > 1:
        ours, theirs = ({seed: side[seed] for seed in ours if seed in theirs} for side in (ours, theirs))
    elif headline["has_control"] and [name, against] in headline["pairs"]:  # its other seeds may have diverged
        first_seed = True
    sides = [list(side.values())[: 1 if first_seed else None] for side in (ours, theirs)]
    level = headline["level"] if key == headline["measure"] else results["interval_level"]
    return compare(sides[0], sides[1], Measure(**results["measures"][key]), level)


def own_measures(results: Results) -> list[str]:
    """Those that were taken on the user's data, with the most telling first."""
    is_own = {"qa.f1": results["settings"]["qa"], HELD_OUT: True, TEXT: results["settings"]["text"]}
    return [key for key in is_own if is_own[key] and key in results["measures"]]


def is_differential(results: Results, name: str) -> bool:
    model = results["models"][name]
    return bool(model["variant"]) or model["model_type"] == "diffllama"


def _headline(results: Results, pairs: Sequence[Pair]) -> dict[str, Any] | None:
    """The one measure and the comparisons that the answer rests on. No score has a part in choosing them."""
    stand_ins = [key for key in ("qa.f1", "needles.hard", "icl.accuracy", TEXT) if key in results["measures"]]
    keys = [*own_measures(results), *stand_ins]
    by_rank: dict[tuple[bool, bool], list[list[str]]] = {}
    for ours, other in (pair for pair in pairs if pair[0] in results["models"]):
        against_plain = is_differential(results, ours) != is_differential(results, other)
        if against_plain and is_differential(results, other):
            ours, other = other, ours
        against_control = against_plain and results["models"][other]["tuned"]
        by_rank.setdefault((against_control, against_plain), []).append([ours, other])
    if not (keys and by_rank):
        return None
    rank = max(by_rank)
    level = 1 - (1 - CONFIDENCE) / len(by_rank[rank])  # each variant is a further chance of a false claim
    return {"measure": keys[0], "pairs": by_rank[rank], "level": level, "has_control": rank[0]}


def finite_or_null(value: Any) -> Any:
    """Replace NaN and infinity with `None`, since JSON cannot hold them."""
    if isinstance(value, dict):
        return {key: finite_or_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
