"""The results of earlier releases get today's keys. tests/runs renders the stored files."""

from diffattn.runs.old_results import upgraded_results


def test_only_what_is_missing_is_added():
    stored = {"models": {"a": {}, "b": {"tuned": True, "finite": False}}, "notes": ["A note."]}
    upgraded = upgraded_results(stored)
    assert upgraded["models"] == {"a": {"tuned": False, "finite": True}, "b": {"tuned": True, "finite": False}}
    assert (upgraded["notes"], upgraded["collapsed"], upgraded["advice"]) == (["A note."], {}, None)
    assert stored["models"]["a"] == {} and upgraded_results(upgraded) == upgraded
