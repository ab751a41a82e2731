"""Brings the `results.json` of an evaluation of any release to today's format."""

from typing import Any


def upgraded_results(results: dict[str, Any]) -> dict[str, Any]:
    """Add what formats 1 and 2 lack. Releases wrote one number with different keys, so only the keys are looked at."""
    seeds = {name: {"": name} for name in results["outcomes"]}
    upgraded: dict[str, Any] = {"notes": [], "collapsed": {}, "headline": None, "seeds": seeds} | results
    upgraded["advice"] = results.get("advice") or {"answer": "See the comparisons.", "next_step": "", "command": ""}
    for group in ("models", "collapsed"):
        upgraded[group] = dict(upgraded[group])
        for name, model in upgraded[group].items():
            lambdas = [(entry["step"], entry["mean"]) for entry in model.get("lambda_over_training", [])]
            upgraded[group][name] = {"tuned": False, "finite": True, "curves": {"lambda": lambdas}} | model
    return upgraded
