"""The plain answer that opens a report, and which model to ship. It rests only on comparisons that the report shows."""

import shlex
from dataclasses import dataclass, field

from diffattn.evaluation.comparison import TIE
from diffattn.evaluation.plain_words import other_differences, verdict_in_words
from diffattn.evaluation.results import Difference, Results
from diffattn.evaluation.settings import HELD_OUT, TEXT

COLLAPSE_DATA_FILE = "collapse-data.jsonl"


@dataclass(frozen=True)
class Advice:
    answer: str
    next_step: str = ""
    command: str = ""
    also: list[str] = field(default_factory=list)  # the differences in other measures


def advise(results: Results, folders: dict[str, str], report_folder: str = ".") -> Advice:
    """`folders` says where each model is, by its name in the results. A loaded model has none."""
    if not results.headline:
        reason = "No measure of quality was taken" if len(results.arms) > 1 else "One model was measured"
        return Advice(f"{reason}, so there is no verdict.")
    name, faults = to_ship(results)
    action, command = _shipping(results, name, folders.get(name), report_folder) if name else ("Ship neither.", "")
    also = other_differences(results, *_lead(results)[:2])
    return Advice(_answer(results), " ".join([*faults, action]), command, also)


def _lead(results: Results) -> tuple[str, str, Difference]:
    """The arm that does best against its rival, that rival, and their difference."""
    ours, (other, found) = max(results.headline.items(), key=lambda pair: results.lead_in(pair[1][1]))
    return ours, other, found


def _answer(results: Results) -> str:
    plan = results.plan
    ours, other, found = _lead(results)
    broken = [name for name in (ours, other) if not _is_finite(results, name)]
    if broken:
        return f"This run cannot tell. The output of {' and of '.join(broken)} is not finite."
    parts = [verdict_in_words(results, ours, other, found)]
    if plan.measure == TEXT and TEXT not in plan.own_measures:
        parts.append("None of your data was scored, so this is only a check for forgetting.")
    if plan.arm(ours).role == "retrofit" and not plan.has_control:
        parts.append("No fine-tuned control was measured, so this does not show what the second map adds.")
        if not plan.trained_arms and any(results.models[name].tuned for name in results.arms if name != ours):
            parts.append("If one of these models is its control, say so with --arm control=MODEL.")
    return " ".join(parts)


def to_ship(results: Results) -> tuple[str | None, list[str]]:
    """A model, if any will do, and why those before it will not."""
    ours, other, found = _lead(results)
    faults = []
    for name in (ours, other) if found.verdict == "better" else (other, ours):
        if not _is_finite(results, name):
            faults.append(f"Do not ship {name}, whose output is not finite.")
        elif results.models[name].tuned and (fault := _shortfall(results, name)):
            faults.append(fault)
        else:
            return name, faults
    return next(iter(_sources(results)), None), faults


def _is_finite(results: Results, name: str) -> bool:
    quality = (mean for key, mean in results.means[name].items() if results.measures[key].better)
    return (results.models.get(name) or results.collapsed[name]).finite and None not in quality


def _sources(results: Results) -> list[str]:
    return [arm.name for arm in results.plan.arms if arm.role == "source" and _is_finite(results, arm.name)]


def _quality(results: Results, name: str, against: str) -> dict[str, Difference]:
    found = results.finding(name, against)
    return {key: one for key, one in found.measures.items() if results.measures[key].better} if found else {}


def _shortfall(results: Results, name: str) -> str | None:
    """How a model falls short of a source. Where the measures disagree, the first on the user's own data decides."""
    for source in _sources(results):
        found = _quality(results, name, source)
        own = [found[key].verdict for key in results.plan.own_measures if key in found]
        verdicts = [verdict for verdict in own if verdict in ("better", "worse")][:1]
        if "worse" in (verdicts or [one.verdict for one in found.values()]):
            return f"Do not ship {name}, which did worse than {source}."
        if not verdicts and HELD_OUT in found and (found[HELD_OUT].difference or 0) > 0:
            return f"The held-out loss of {name} is above that of {source}, though that may be chance."
    return None


def _shipping(results: Results, name: str, folder: str | None, report_folder: str) -> tuple[str, str]:
    """What to do with the model, in words and as a command."""
    model = results.models[name]
    if results.plan.arm(name).role == "source" or not (model.tuned or model.variant or _is_control(results, name)):
        return f"Keep {name}.", ""
    if folder is None:
        return f"Save {name}, and ship it.", ""
    push = shlex.join(["diffattn", "push", _as_argument(folder), "YOUR_NAME/model"])
    if not model.variant:
        return f"Ship {name}, since nothing shows that two maps are worth their cost.", push
    collapsed = f"{name}, collapsed"
    if collapsed not in results.collapsed or not _is_as_good(results, collapsed, name):
        return f"Ship {name} with both its maps.", push
    fit = results.collapsed[collapsed]
    command = ["diffattn", "collapse", _as_argument(folder), "collapsed", "--all"]
    command += ["--tokens", str(fit.tokens), "--seq-len", str(fit.seq_len)]
    if fit.has_data:
        command += ["--data", _as_argument(f"{report_folder}/{COLLAPSE_DATA_FILE}")]
    words = f"Ship the collapse of {name}, which is not measurably worse and costs what a plain model does."
    return words, shlex.join(command)


def _is_control(results: Results, name: str) -> bool:
    return results.plan.arm(name).role == "control"


def _is_as_good(results: Results, name: str, against: str) -> bool:
    """In the measure that decides, too few samples are no tie."""
    verdicts = {key: found.verdict for key, found in _quality(results, name, against).items()}
    is_level = verdicts.get(str(results.plan.measure)) in (TIE, "better") and "worse" not in verdicts.values()
    return is_level and _is_finite(results, name) and not _shortfall(results, name)


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
