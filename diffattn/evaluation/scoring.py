"""From a plan and its models to the results: measure what has no stored score, one model at a time."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from diffattn.core.typed_json import from_json
from diffattn.devices.hardware import Hardware
from diffattn.evaluation.advice import advise, to_ship
from diffattn.evaluation.answers import answer_rows
from diffattn.evaluation.measuring import COLLAPSED, COSTS, OFF, Entrant, Scores, measure
from diffattn.evaluation.results import CollapseFacts, Facts, Results, finite_or_null
from diffattn.evaluation.settings import Outcome, Task
from diffattn.runs.plan import Comparison, Plan
from diffattn.weights.inference import precision_of
from diffattn.weights.loaded import Loaded
from diffattn.weights.loading import library_versions
from diffattn.weights.model import Checkpoint
from diffattn.weights.training_log import LOG_FILE, read_curves

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    results: Results
    entrants: list[Entrant]
    answers: list[dict[str, Any]]  # the user's rows, which stay out of the results


def evaluate_plan(plan: Plan, models: Mapping[str, Sequence[Checkpoint]], scores: Scores) -> Evaluation:
    """`models` has those of each arm by seed, and the baseline first. All ranks call this."""
    scores.run.keep_progress(scores.step)
    entrants = [entrant for arm, own in models.items() for entrant in _entrants(arm, own)]
    deciding = [task for task in scores.suite.tasks if task.name == str(plan.measure).partition(".")[0]]
    if deciding and len(scores.suite.tasks) > 1:
        first = replace(scores, suite=replace(scores.suite, tasks=deciding))
        early = advise(_measured(plan, entrants, [], first).results, {}).answer
        logger.info("The verdict: %s The diagnostics follow.", early)
    ablated = [one for one in entrants if one.name == one.arm and any(task.ablated for task in scores.suite.tasks)]
    pairs: list[Comparison] = []
    for one in ablated if plan.scored.ablation else ():
        if one.model.is_differential or one.model.is_diffllama:
            entrants.append(one.in_form(OFF))
            pairs.append(Comparison(entrants[-1].name, one.name))
    found = _measured(plan, entrants, pairs, scores)

    shipped = to_ship(found.results)[0] if plan.scored.ablation and found.results.headline else None
    can_collapse = [one for one in ablated if one.model.is_differential and not isinstance(one.model, Loaded)]
    can_collapse = [one for one in can_collapse if not one.model.is_classifier]
    collapsed = {
        one.name: one.in_form(COLLAPSED) for one in can_collapse if plan.scored.collapse or one.name == shipped
    }
    sources = [arm.name for arm in plan.arms if arm.role == "source"]
    pairs += [
        Comparison(one.name, other) for name, one in collapsed.items() for other in dict.fromkeys([name, *sources])
    ]
    return _measured(plan, [*entrants, *collapsed.values()], pairs, scores) if collapsed else found


def _entrants(arm: str, models: Sequence[Checkpoint]) -> list[Entrant]:
    """Models whose records do not tell their seeds apart are numbered."""
    seeds = [str((model.last_finetune or {}).get("recipe", {}).get("seed", "")) for model in models]
    if len(models) > 1 and len(set(seeds) - {""}) < len(models):
        seeds = list(map(str, range(len(models))))
    names = [arm, *(f"{arm}, seed {seed}" for seed in seeds[1:])]
    return [Entrant(name, model, arm, seed) for name, model, seed in zip(names, models, seeds, strict=True)]


def _measured(plan: Plan, entrants: list[Entrant], pairs: list[Comparison], scores: Scores) -> Evaluation:
    suite = scores.suite
    stored = measure(entrants, [*suite.tasks, None], scores)
    measured = finite_or_null(scores.run.ranks.first(lambda: _judged(stored, suite.tasks)))
    described = {one.name: measured[one.name].pop(COSTS) | _facts(one, scores) for one in entrants if one.form != OFF}
    replies = {
        task.name: {
            name: own[task.name]["details"].pop("answers", []) for name, own in measured.items() if task.name in own
        }
        for task in suite.tasks
    }
    seeds: dict[str, dict[str, str]] = {}
    for one in entrants:
        seeds.setdefault(one.arm, {})[one.seed] = one.name
    results = Results(
        plan=plan,
        measures=suite.measures,
        seeds=seeds,
        outcomes=from_json(dict[str, dict[str, Outcome]], measured),
        models={one.name: from_json(Facts, described[one.name]) for one in entrants if not one.form},
        collapsed={
            one.name: from_json(CollapseFacts, described[one.name]) for one in entrants if one.form == COLLAPSED
        },
        of_forms=list(pairs),
        overlap=suite.overlap,
        device=Hardware.detect().name,
        versions=library_versions(),
    )
    precisions = ", or in ".join(dict.fromkeys(model.precision for model in results.models.values()))
    results = replace(results, notes=[f"Scored in {precisions}.", *suite.notes])
    return Evaluation(results, entrants, answer_rows(results, suite.tasks, replies))


def _judged(stored: dict[str, dict[str, Any]], tasks: list[Task]) -> dict[str, dict[str, Any]]:
    return {
        name: own | {task.name: vars(task.judged(Outcome(**own[task.name]))) for task in tasks if task.name in own}
        for name, own in stored.items()
    }


def _facts(entrant: Entrant, scores: Scores) -> dict[str, Any]:
    model, curves = entrant.model, {}
    if LOG_FILE in model.origin.files and not entrant.form:
        model.origin.fetch([LOG_FILE])
        curves = finite_or_null(read_curves(model.origin.folder))
    return {
        "precision": precision_of(model, scores.dtype, scores.scoring.load_in_4bit),
        "tuned": model.last_finetune is not None,
        "curves": {key: curves[key] for key in ("loss", "eval_loss", "grad_norm", "lambda") if key in curves},
    }
