"""The results of earlier releases get today's keys. tests/runs renders the stored files."""

from diffattn.runs.old_results import upgraded_results


def test_only_what_is_missing_is_added():
    stored = {"models": {"a": {}, "b": {"tuned": True, "finite": False}}, "notes": ["A note."], "outcomes": {"a": {}}}
    upgraded = upgraded_results(stored)
    assert [(one["tuned"], one["finite"]) for one in upgraded["models"].values()] == [(False, True), (True, False)]
    assert (upgraded["notes"], upgraded["collapsed"], upgraded["headline"]) == (["A note."], {}, None)
    assert stored["models"]["a"] == {} and upgraded_results(upgraded) == upgraded
