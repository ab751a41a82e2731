"""A program written against a release keeps working. See tests/fixtures/README.md."""

import json
import re

import pytest

from tests.support.interface import describe
from tests.support.processes import ROOT, cli

RELEASES = sorted(ROOT.glob("tests/fixtures/interface-*.json"))


def released_in(path):
    """A result's fields are read by name, so their order is no part of the interface."""
    released = json.loads(path.read_text())
    for group in (released["functions"], released["commands"]):
        for arguments in group.values():  # the variant is still `split` for every model that the release converted
            for name in arguments.keys() & {"variant", "--variant"}:
                if arguments[name].get("default") == "'split'":
                    arguments[name]["default"] = "None"
    del released["functions"]["finetune"]["resume"], released["commands"]["diffattn finetune"]["--resume"]  # see 0.2.0
    released["settings"]["micro_batch_size"] = "None"  # it goes by the device now, which changes no result
    return released | {"results": {name: dict.fromkeys(fields, True) for name, fields in released["results"].items()}}


def breaks(released, now, place=()):
    """All that was released must be as it was, and nothing new may be required."""
    if not isinstance(released, dict) or not isinstance(now, dict):
        is_relaxed = place[-1:] == ("required",) and now is False
        return [] if released == now or is_relaxed else [f"{' / '.join(place)} was {released!r} and is {now!r}"]
    found = [fault for key in released for fault in breaks(released[key], now.get(key), (*place, key))]
    for key in now.keys() - released.keys():
        if isinstance(now[key], dict) and (now[key].get("required") is True or now[key].get("default") == "required"):
            found.append(f"{' / '.join((*place, key))} is new and required")
    return found


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_no_name_signature_or_flag_has_changed(release):
    assert breaks(released_in(release), describe()) == []


@pytest.mark.parametrize(
    "change",
    [
        lambda now: now["names"].pop("DiffLlamaForCausalLM"),
        lambda now: now["functions"]["convert"]["variant"].update(default="'shared'"),
        lambda now: now["functions"]["finetune"]["output"].update(position=0),
        lambda now: now["functions"]["push"].update(token={"kind": "KEYWORD_ONLY", "default": "required"}),
        lambda now: now["results"]["DataReport"].pop("rows"),
        lambda now: now["commands"]["diffattn retrofit"].pop("--no-verify"),
        lambda now: now["settings"].pop("lambda_lr"),
    ],
)
def test_a_break_would_be_noticed(change):
    change(now := describe())
    assert len(breaks(released_in(RELEASES[0]), now)) == 1


def test_the_help_of_retrofit_begins_with_the_few_flags_of_a_first_run():
    first, *others = re.split(
        r"─ (?:Conversion|Data|Evaluation|Training|Uploading|Other options) ─", cli("retrofit", "--help")
    )
    flags = set(re.findall(r"^│ (--[\w-]+)", first, re.MULTILINE))
    assert {"--data", "--control", "--test"} <= flags and len(flags) < 9 and len(others) == 6
