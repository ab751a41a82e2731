"""The plain answer that opens a report, and which model to ship."""

import shlex

from diffattn.evaluation.comparison import TIE, TOO_FEW
from diffattn.evaluation.results import HELD_OUT, TEXT, Results, compared, is_differential, own_measures
from diffattn.evaluation.tables import difference_in_words

COLLAPSE_DATA_FILE = "collapse-data.jsonl"


def advise(results: Results, folders: dict[str, str], report_folder: str = ".") -> dict[str, str]:
    """`folders` says where each model is, by its name in the results. A loaded model has none."""
    if not results["headline"]:
        reason = "No measure of quality was taken" if len(results["models"]) > 1 else "One model was measured"
        return {"answer": f"{reason}, so there is no verdict.", "next_step": "", "command": ""}
    name, faults = to_ship(results)
    step, command = _shipping(results, name, folders.get(name), report_folder) if name else ("Ship neither.", "")
    return {"answer": _answer(results), "next_step": " ".join([*faults, step]), "command": command}


def _lead(results: Results) -> tuple[str, str, dict]:
    """The headline's pair in which the first model does best, with their comparison."""
    key = results["headline"]["measure"]
    sign = results["measures"][key]["better"]
    pairs = [(ours, other, compared(results, ours, other, key)) for ours, other in results["headline"]["pairs"]]
    finite = [pair for pair in pairs if pair[2]["difference"] is not None]
    return max(finite or pairs, key=lambda pair: (pair[2]["verdict"] == "better", sign * (pair[2]["difference"] or 0)))


def _answer(results: Results) -> str:
    headline = results["headline"]
    ours, other, found = _lead(results)
    broken = [name for name in (ours, other) if not _is_finite(results, name)]
    if broken:
        return f"This run cannot tell. The output of {' and of '.join(broken)} is not finite."
    measure = results["measures"][headline["measure"]]
    verdict = found["verdict"]
    is_one_seed = headline["has_control"] and found["seeds"] == 1
    openings = {"better": "Yes.", "worse": "No.", TIE: "Not measurably.", TOO_FEW: "This run cannot tell."}
    if is_one_seed:
        openings |= {"better": "Perhaps.", "worse": "Perhaps not."}
    difference = difference_in_words(found, measure["style"])
    parts = [openings[verdict], f"In {measure['label']}, {ours} minus {other} is {difference}."]
    if verdict == TOO_FEW:
        needs = [f"{found['needed_seeds']} seeds"] if found.get("needed_seeds", 0) > found["seeds"] else []
        if found["needed"] > found["units"]:
            units = "questions" if headline["measure"].startswith("qa.") else "samples"
            needs.append(f"{found['needed']:,} {units} in place of {found['units']:,}")
        parts.append(f"To tell would take about {' and '.join(needs)}.")
    if is_one_seed:
        parts.append("That is one seed, and a second could reverse it.")
    if headline["measure"] == TEXT and not results["settings"]["text"]:
        parts.append("None of your data was scored, so this is only a check for forgetting.")
    if is_differential(results, ours) and not headline["has_control"]:
        parts.append("No fine-tuned control was measured, so this does not show what the second map adds.")
    return " ".join(parts)


def to_ship(results: Results) -> tuple[str | None, list[str]]:
    """A model, if any will do, and why those before it will not."""
    ours, other, found = _lead(results)
    faults = []
    for name in (ours, other) if found["verdict"] == "better" else (other, ours):
        beaten_by = [source for source in _sources(results) if _falls_short(results, name, source)]
        if not _is_finite(results, name):
            faults.append(f"Do not ship {name}, whose output is not finite.")
        elif beaten_by and results["models"][name]["tuned"]:
            faults.append(f"Do not ship {name}, which did worse than {beaten_by[0]}.")
        else:
            return name, faults
    return next(iter(_sources(results)), None), faults


def _quality(results: Results, name: str) -> list[str]:
    return [key for key in results["means"][name] if results["measures"][key]["better"]]


def _is_finite(results: Results, name: str) -> bool:
    model = (results["models"] | results["collapsed"])[name]
    return model["finite"] and all(results["means"][name][key] is not None for key in _quality(results, name))


def _sources(results: Results) -> list[str]:
    """The models that a tuned one has to beat. The baseline is one even if it was tuned, as in a second round."""
    untuned = [name for name, model in results["models"].items() if not model["tuned"]]
    return [name for name in [*untuned, next(iter(results["models"]))] if _is_finite(results, name)]


def _standing(results: Results, name: str, against: str) -> dict[str, dict]:
    """Of the first seed, since that is the one to be shipped."""
    return {key: compared(results, name, against, key, first_seed=True) for key in _quality(results, name)}


def _falls_short(results: Results, name: str, source: str) -> bool:
    """Where the measures disagree, the first difference on the user's own data decides."""
    found = _standing(results, name, source)
    for key in own_measures(results):
        if found[key]["verdict"] in ("better", "worse"):
            return found[key]["verdict"] == "worse"
    has_higher_loss = HELD_OUT in found and found[HELD_OUT]["difference"] > 0  # whether measurably or not
    return has_higher_loss or any(one["verdict"] == "worse" for one in found.values())


def _shipping(results: Results, name: str, folder: str | None, report_folder: str) -> tuple[str, str]:
    """What to do with the model, in words and as a command."""
    model = results["models"][name]
    is_source = name == next(iter(results["models"])) and name not in _lead(results)[:2]
    if is_source or not (model["tuned"] or model["variant"]):
        return f"Keep {name}.", ""
    if folder is None:
        return f"Save {name}, and ship it.", ""
    push = shlex.join(["diffattn", "push", _as_argument(folder), "YOUR_NAME/model"])
    if not model["variant"]:
        return f"Ship {name}, since nothing shows that two maps are worth their cost.", push
    collapsed = f"{name}, collapsed"
    if collapsed not in results["collapsed"] or not _is_as_good(results, collapsed, name):
        return f"Ship {name} with both its maps.", push
    fit = results["collapsed"][collapsed]
    command = ["diffattn", "collapse", _as_argument(folder), "collapsed", "--all"]
    command += ["--tokens", str(fit["tokens"]), "--seq-len", str(fit["seq_len"])]
    if fit["has_data"]:
        command += ["--data", _as_argument(f"{report_folder}/{COLLAPSE_DATA_FILE}")]
    words = f"Ship the collapse of {name}, which is not measurably worse and costs what a plain model does."
    return words, shlex.join(command)


def _is_as_good(results: Results, name: str, against: str) -> bool:
    """In the headline's measure, too few samples are no tie."""
    if any(_falls_short(results, name, source) for source in _sources(results) if source != against):
        return False
    verdicts = {key: found["verdict"] for key, found in _standing(results, name, against).items()}
    is_level = verdicts.get(results["headline"]["measure"]) in (TIE, "better")
    return _is_finite(results, name) and is_level and "worse" not in verdicts.values()


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
