"""Brings the `results.json` of an evaluation of any release to today's format."""

from typing import Any


def upgraded_results(results: dict[str, Any]) -> dict[str, Any]:
    """Add what format 1 may lack. Releases wrote that number with different keys, so only the keys are looked at."""
    upgraded: dict[str, Any] = {"notes": [], "collapsed": {}, "advice": None} | results
    for group in ("models", "collapsed"):
        upgraded[group] = {name: {"tuned": False, "finite": True} | model for name, model in upgraded[group].items()}
    return upgraded
