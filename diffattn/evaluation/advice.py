"""The plain answer that opens a report, and which model to ship."""

import math
import shlex
from dataclasses import dataclass
from typing import Any

from diffattn.evaluation.comparison import TIE, TOO_FEW, compare
from diffattn.evaluation.settings import Measure

COLLAPSE_DATA_FILE = "collapse-data.jsonl"
_HELD_OUT = "held_out.loss"


@dataclass(frozen=True)
class Advice:
    answer: str
    next_step: str = ""
    command: str = ""
    lead: int | None = None  # the comparison that the answer rests on

    @property
    def in_words(self) -> str:
        return " ".join(filter(None, (self.answer, self.next_step))) + (f"\n  {self.command}" if self.command else "")


@dataclass(frozen=True)
class Standing:
    """How one model does against another, in each measure of quality."""

    verdicts: dict[str, str]
    deciding: str | None  # the verdict on the user's own data, if it shows a difference
    has_higher_loss: bool  # on the held-out data, whether measurably or not

    @property
    def is_better(self) -> bool:
        return "better" in self.verdicts.values()

    @property
    def is_worse(self) -> bool:
        return "worse" in self.verdicts.values()

    @property
    def wins(self) -> bool:
        return self.deciding == "better" or (self.is_better and not self.is_worse)

    @property
    def falls_short(self) -> bool:
        return self.deciding != "better" and (self.is_worse or self.has_higher_loss)


@dataclass(frozen=True)
class _Results:
    content: dict[str, Any]  # of results.json

    def is_differential(self, name: str) -> bool:
        model = self.content["models"][name]
        return bool(model["variant"]) or model["model_type"] == "diffllama"

    def is_tuned(self, name: str) -> bool:
        return self.content["models"][name].get("tuned", False)

    def is_finite(self, name: str) -> bool:
        model = (self.content["models"] | self.content.get("collapsed", {}))[name]
        means = self.content["means"][name]
        return model.get("finite", True) and all(means[key] is not None for key in self._scores(name))

    def sides(self, comparison: dict[str, Any]) -> tuple[str, str]:
        """Its two models, with a differential one first."""
        first, second = comparison["model"], comparison["against"]
        is_reversed = self.is_differential(second) and not self.is_differential(first)
        return (second, first) if is_reversed else (first, second)

    def relevance(self, comparison: dict[str, Any]) -> int:
        """2 for a differential model against a tuned plain one, 1 against an untuned plain one, and otherwise 0."""
        ours, other = self.sides(comparison)
        if self.is_differential(ours) == self.is_differential(other):
            return 0
        return 2 if self.is_tuned(other) else 1

    def standing(self, name: str, against: str) -> Standing:
        ours, theirs, settings = self._scores(name), self._scores(against), self.content["settings"]
        found = {
            key: compare(
                ours[key], theirs[key], Measure(**self.content["measures"][key]), self.content["interval_level"]
            )
            for key in ours.keys() & theirs.keys()
        }
        verdicts = {key: comparison["verdict"] for key, comparison in found.items()}
        is_users = {"qa.f1": settings["qa"], _HELD_OUT: True, "perplexity.loss": settings["text"]}
        own = [verdicts.get(key) for key in is_users if is_users[key]]
        deciding = next((verdict for verdict in own if verdict in ("better", "worse")), None)
        return Standing(verdicts, deciding, (found.get(_HELD_OUT, {}).get("difference") or 0) > 0)

    def _scores(self, name: str) -> dict[str, list[float]]:
        return {
            f"{task}.{key}": [math.nan if value is None else value for value in values]
            for task, outcome in self.content["outcomes"][name].items()
            for key, values in outcome["scores"].items()
            if self.content["measures"][f"{task}.{key}"]["better"]
        }


def advise(content: dict[str, Any], folders: dict[str, str], report_folder: str = ".") -> Advice:
    """`folders` says where each model is, by its name in the results. A loaded model has none."""
    results, comparisons = _Results(content), content["comparisons"]
    of_models = [number for number, comparison in enumerate(comparisons) if comparison["model"] in content["models"]]
    if not of_models:
        return Advice("One model was measured, so there is nothing to compare it with.")
    lead = max(of_models, key=lambda number: results.relevance(comparisons[number]))
    ours, other = results.sides(comparisons[lead])
    standing = results.standing(ours, other)
    if not standing.verdicts:
        return Advice("No measure of quality was taken, so there is no verdict.", lead=lead)

    if broken := [name for name in (ours, other) if not results.is_finite(name)]:
        answer = f"This run cannot tell. The output of {' and of '.join(broken)} is not finite."
    else:
        answer = _answer(standing, ours, other)
    if results.is_differential(ours) and results.relevance(comparisons[lead]) < 2:
        answer += " No fine-tuned control was measured, so this does not show what the second map adds."

    # The baseline counts as a source even if it was tuned, as in a second round.
    untuned = [name for name in content["models"] if not results.is_tuned(name)]
    sources = list(filter(results.is_finite, [*untuned, next(iter(content["models"]))]))
    reasons: list[str] = []
    for name in (ours, other) if standing.wins else (other, ours):
        if not (fault := _fault(results, name, sources)):
            step, command = _shipping(results, name, sources, folders.get(name), report_folder)
            return Advice(answer, " ".join([*reasons, step]), command, lead)
        reasons.append(fault)
    return Advice(answer, " ".join([*reasons, f"Keep {sources[0]}." if sources else "Ship neither."]), "", lead)


def _answer(standing: Standing, ours: str, other: str) -> str:
    if standing.is_better and standing.is_worse:
        return f"Partly. {ours} is better than {other} in some measures, and worse in others."
    if standing.is_better:
        return f"Yes. {ours} is better than {other}."
    if standing.is_worse:
        return f"No. {ours} is worse than {other}."
    if set(standing.verdicts.values()) == {TOO_FEW}:
        return f"This run cannot tell. It has too few samples to compare {ours} with {other}."
    return f"Not measurably. This run finds no difference between {ours} and {other}."


def _fault(results: _Results, name: str, sources: list[str]) -> str | None:
    """Why a model must not be shipped, if it must not."""
    if not results.is_finite(name):
        return f"Do not ship {name}, whose output is not finite."
    for source in sources if results.is_tuned(name) else ():
        if results.standing(name, source).falls_short:
            return f"Do not ship {name}, which did worse than {source}."
    return None


def _shipping(
    results: _Results, name: str, sources: list[str], folder: str | None, report_folder: str
) -> tuple[str, str]:
    if not results.is_tuned(name) and not results.content["models"][name]["variant"]:
        return f"Keep {name}.", ""
    if folder is None:
        return f"Save {name}, and ship it.", ""
    push = shlex.join(["diffattn", "push", _as_argument(folder), "YOUR_NAME/model"])
    if not results.content["models"][name]["variant"]:
        return f"Ship {name}, since nothing shows that two maps are worth their cost.", push
    collapsed = f"{name}, collapsed"
    if collapsed not in results.content.get("collapsed", {}) or not _is_as_good(results, collapsed, name, sources):
        return f"Ship {name} with both its maps.", push
    fit = results.content["collapsed"][collapsed]
    command = ["diffattn", "collapse", _as_argument(folder), "collapsed", "--all"]
    command += ["--tokens", str(fit["tokens"]), "--seq-len", str(fit["seq_len"])]
    if fit["has_data"]:
        command += ["--data", _as_argument(f"{report_folder}/{COLLAPSE_DATA_FILE}")]
    words = f"Ship the collapse of {name}, which is not measurably worse and costs what a plain model does."
    return words, shlex.join(command)


def _is_as_good(results: _Results, name: str, against: str, sources: list[str]) -> bool:
    """Too few samples are no tie."""
    if any(results.standing(name, source).falls_short for source in sources if source != against):
        return False
    verdicts = set(results.standing(name, against).verdicts.values())
    return results.is_finite(name) and bool(verdicts) and verdicts <= {TIE, "better"}


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
