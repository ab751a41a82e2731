"""The content of `results.json`, which is also the `results` of what a command returns."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from diffattn.core.typed_json import to_json
from diffattn.evaluation.advice import Advice
from diffattn.evaluation.results import Choice, Cost, Difference, Results, finite_or_null
from diffattn.evaluation.scaling import scaling_of
from diffattn.runs.plan import Plan

RESULTS_FORMAT = 4
_ALWAYS = ("difference", "interval", "verdict")


def content_of(results: Results, advice: Advice) -> dict[str, Any]:
    plan = results.plan
    headline = {
        "measure": plan.measure,
        "reason": plan.reason,
        "pairs": [[comparison.arm, comparison.against] for comparison in plan.deciding],
        "level": results.headline_level,
        "has_control": plan.has_control,
    }
    as_they_are = ("overlap", "notes", "device", "versions", "models", "collapsed", "outcomes", "seeds", "measures")
    content = {
        "format": RESULTS_FORMAT,
        "settings": plan.scored.settings(),
        "examples": plan.scored.examples,
        **{name: to_json(getattr(results, name)) for name in as_they_are},
        "interval_level": results.interval_level,
        "means": results.means,
        "headline": headline if plan.measure else None,
        "comparisons": [
            vars(found) | {"measures": {key: _difference(one) for key, one in found.measures.items()}}
            for found in results.findings
        ],
        "advice": asdict(advice),
        "plan": to_json(plan),
    }
    if plan.trained_arms:
        content["arms"] = described_arms(plan, results.costs, results.choices)
        content["scaling"] = to_json(scaling_of(results))
        content["experiment"] = experiment_of(plan)
    return finite_or_null(content)


def described_arms(plan: Plan, costs: Mapping[str, Cost], choices: Mapping[str, Choice]) -> list[dict[str, Any]]:
    """Before the training there are no `choices`."""
    described = []
    for arm in plan.trained_arms:
        own: dict[str, Any] = {"name": arm.name, "arm": arm.kind, "role": arm.role} | (
            {"size": arm.size} if arm.size else {}
        )
        own |= asdict(costs[arm.name]) | {"planned_runs": arm.trained.runs}
        if choice := choices.get(arm.name):
            runs = [{"seed": seed, "folder": folder} for seed, folder in choice.folders.items()]
            own |= {"lr": choice.lr, "validation_loss_by_lr": to_json(choice.validation_loss_by_lr), "runs": runs}
        described.append(own)
    return described


def experiment_of(plan: Plan) -> dict[str, Any]:
    training = plan.trained_arms[0].trained
    return {
        "model": ", ".join(dict.fromkeys(arm.origins[0].name for arm in plan.arms)),
        "context_length": plan.context_length,
        "command": plan.command,
        "data": plan.data_names,
        "steps": training.recipe.max_steps,
        "seeds": len(training.seeds),
    }


def _difference(found: Difference) -> dict[str, Any]:
    return {key: value for key, value in vars(found).items() if value is not None or key in _ALWAYS}
