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
        words = f"{self.answer} {self.next_step}".rstrip()
        return f"{words}\n  {self.command}" if self.command else words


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
class _Comparison:
    number: int  # among the comparisons of the results
    ours: str  # the differential model, if only one of the two is
    other: str
    against_plain: bool  # a differential model against a plain one
    against_control: bool  # and the plain one was fine-tuned


@dataclass(frozen=True)
class _Results:
    content: dict[str, Any]  # of results.json

    def is_differential(self, name: str) -> bool:
        model = self.content["models"][name]
        return bool(model["variant"]) or model["model_type"] == "diffllama"

    def is_tuned(self, name: str) -> bool:
        return self.content["models"][name]["tuned"]

    def is_finite(self, name: str) -> bool:
        model = (self.content["models"] | self.content["collapsed"])[name]
        means = self.content["means"][name]
        return model["finite"] and all(means[key] is not None for key in self._scores(name))

    def main_comparison(self) -> _Comparison | None:
        """The first of those that say most about what the second map adds."""
        comparisons = []
        for number, comparison in enumerate(self.content["comparisons"]):
            ours, other = comparison["model"], comparison["against"]
            if ours not in self.content["models"]:
                continue
            against_plain = self.is_differential(ours) != self.is_differential(other)
            if against_plain and self.is_differential(other):
                ours, other = other, ours
            comparisons.append(_Comparison(number, ours, other, against_plain, against_plain and self.is_tuned(other)))
        return max(comparisons, key=lambda found: (found.against_control, found.against_plain), default=None)

    def sources(self) -> list[str]:
        """The models that a tuned one has to beat. The baseline is one even if it was tuned, as in a second round."""
        names = list(self.content["models"])
        untuned = [name for name in names if not self.is_tuned(name)]
        return [name for name in [*untuned, names[0]] if self.is_finite(name)]

    def standing(self, name: str, against: str) -> Standing:
        ours, theirs = self._scores(name), self._scores(against)
        verdicts = {}
        has_higher_loss = False
        for key in ours.keys() & theirs.keys():
            measure = Measure(**self.content["measures"][key])
            found = compare(ours[key], theirs[key], measure, self.content["interval_level"])
            verdicts[key] = found["verdict"]
            if key == _HELD_OUT and found["difference"] is not None:
                has_higher_loss = found["difference"] > 0
        return Standing(verdicts, self._deciding(verdicts), has_higher_loss)

    def _deciding(self, verdicts: dict[str, str]) -> str | None:
        settings = self.content["settings"]
        for key, is_own_data in (("qa.f1", settings["qa"]), (_HELD_OUT, True), ("perplexity.loss", settings["text"])):
            if is_own_data and verdicts.get(key) in ("better", "worse"):
                return verdicts[key]
        return None

    def _scores(self, name: str) -> dict[str, list[float]]:
        return {
            f"{task}.{key}": [math.nan if value is None else value for value in values]
            for task, outcome in self.content["outcomes"][name].items()
            for key, values in outcome["scores"].items()
            if self.content["measures"][f"{task}.{key}"]["better"]
        }


def advise(content: dict[str, Any], folders: dict[str, str], report_folder: str = ".") -> Advice:
    """`folders` says where each model is, by its name in the results. A loaded model has none."""
    results = _Results(content)
    comparison = results.main_comparison()
    if comparison is None:
        return Advice("One model was measured, so there is nothing to compare it with.")
    ours, other = comparison.ours, comparison.other
    standing = results.standing(ours, other)
    if not standing.verdicts:
        return Advice("No measure of quality was taken, so there is no verdict.", lead=comparison.number)

    answer = _answer(results, standing, ours, other)
    if results.is_differential(ours) and not comparison.against_control:
        answer += " No fine-tuned control was measured, so this does not show what the second map adds."

    faults: list[str] = []
    candidates = (ours, other) if standing.wins else (other, ours)
    for name in candidates:
        fault = _fault(results, name)
        if fault is None:
            step, command = _shipping(results, name, folders.get(name), report_folder)
            return Advice(answer, " ".join([*faults, step]), command, comparison.number)
        faults.append(fault)
    sources = results.sources()
    step = f"Keep {sources[0]}." if sources else "Ship neither."
    return Advice(answer, " ".join([*faults, step]), lead=comparison.number)


def _answer(results: _Results, standing: Standing, ours: str, other: str) -> str:
    broken = [name for name in (ours, other) if not results.is_finite(name)]
    if broken:
        return f"This run cannot tell. The output of {' and of '.join(broken)} is not finite."
    if standing.is_better and standing.is_worse:
        return f"Partly. {ours} is better than {other} in some measures, and worse in others."
    if standing.is_better:
        return f"Yes. {ours} is better than {other}."
    if standing.is_worse:
        return f"No. {ours} is worse than {other}."
    if set(standing.verdicts.values()) == {TOO_FEW}:
        return f"This run cannot tell. It has too few samples to compare {ours} with {other}."
    return f"Not measurably. This run finds no difference between {ours} and {other}."


def _fault(results: _Results, name: str) -> str | None:
    """Why a model must not be shipped, if it must not."""
    if not results.is_finite(name):
        return f"Do not ship {name}, whose output is not finite."
    for source in results.sources():
        if results.is_tuned(name) and results.standing(name, source).falls_short:
            return f"Do not ship {name}, which did worse than {source}."
    return None


def _shipping(results: _Results, name: str, folder: str | None, report_folder: str) -> tuple[str, str]:
    """What to do with the model, in words and as a command."""
    variant = results.content["models"][name]["variant"]
    if not results.is_tuned(name) and not variant:
        return f"Keep {name}.", ""
    if folder is None:
        return f"Save {name}, and ship it.", ""
    push = shlex.join(["diffattn", "push", _as_argument(folder), "YOUR_NAME/model"])
    if not variant:
        return f"Ship {name}, since nothing shows that two maps are worth their cost.", push
    collapsed = f"{name}, collapsed"
    if collapsed not in results.content["collapsed"] or not _is_as_good(results, collapsed, name):
        return f"Ship {name} with both its maps.", push
    fit = results.content["collapsed"][collapsed]
    command = ["diffattn", "collapse", _as_argument(folder), "collapsed", "--all"]
    command += ["--tokens", str(fit["tokens"]), "--seq-len", str(fit["seq_len"])]
    if fit["has_data"]:
        command += ["--data", _as_argument(f"{report_folder}/{COLLAPSE_DATA_FILE}")]
    words = f"Ship the collapse of {name}, which is not measurably worse and costs what a plain model does."
    return words, shlex.join(command)


def _is_as_good(results: _Results, name: str, against: str) -> bool:
    """Too few samples are no tie."""
    if any(results.standing(name, source).falls_short for source in results.sources() if source != against):
        return False
    verdicts = set(results.standing(name, against).verdicts.values())
    return results.is_finite(name) and bool(verdicts) and verdicts <= {TIE, "better"}


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
