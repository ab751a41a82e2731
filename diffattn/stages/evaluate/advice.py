"""The plain answer that opens a report, and which model to ship."""

import shlex
from dataclasses import dataclass
from typing import Any

from diffattn.stages.evaluate.comparison import TOO_FEW


@dataclass(frozen=True)
class Advice:
    answer: str
    next_step: str = ""
    command: str = ""
    lead: int | None = None  # the comparison that the answer rests on

    @property
    def in_words(self) -> str:
        return " ".join(filter(None, (self.answer, self.next_step))) + (f"\n  {self.command}" if self.command else "")


def advise(results: dict[str, Any], folders: dict[str, str]) -> Advice:
    """`folders` says where each model is, by its name in the results."""
    models = results["models"]
    pairs = [(number, c) for number, c in enumerate(results["comparisons"]) if c["model"] in models]
    if not pairs:
        return Advice("One model was measured, so there is nothing to compare it with.")

    def is_differential(name: str) -> bool:
        return bool(models[name]["variant"]) or models[name]["model_type"] == "diffllama"

    def has_control(pair: tuple[int, Any]) -> tuple[bool, bool]:
        sides = sorted((pair[1]["model"], pair[1]["against"]), key=is_differential)
        unlike = is_differential(sides[0]) != is_differential(sides[1])
        return unlike, unlike and models[sides[0]].get("tuned", False)

    lead, comparison = max(pairs, key=has_control)
    ours, other, verdicts = comparison["model"], comparison["against"], _verdicts(results, comparison)
    better, worse = "better" in verdicts.values(), "worse" in verdicts.values()
    if flipped := is_differential(other) and not is_differential(ours):
        ours, other, better, worse = other, ours, worse, better
    if not verdicts:
        return Advice("No measure of quality was taken, so there is no verdict.", lead=lead)
    if better and worse:
        answer = f"Partly. {ours} is better than {other} in some measures, and worse in others."
        wins = verdicts.get("held_out.loss") == ("worse" if flipped else "better")
    elif better or worse:
        answer, wins = f"{'Yes' if better else 'No'}. {ours} is {'better' if better else 'worse'} than {other}.", better
    elif set(verdicts.values()) == {TOO_FEW}:
        answer, wins = f"This run cannot tell. It has too few samples to compare {ours} with {other}.", False
    else:
        answer, wins = f"Not measurably. This run finds no difference between {ours} and {other}.", False
    if is_differential(ours) and not has_control((lead, comparison))[1]:
        answer += " No fine-tuned control was measured, so this does not show what the second map adds."
        wins |= better
    return Advice(answer, *_shipping(results, ours if wins else other, folders, wins), lead)


def _verdicts(results: dict[str, Any], comparison: dict[str, Any]) -> dict[str, str]:
    return {
        key: found["verdict"] for key, found in comparison["measures"].items() if results["measures"][key]["better"]
    }


def _shipping(results: dict[str, Any], name: str, folders: dict[str, str], won: bool) -> tuple[str, str]:
    variant, folder = results["models"][name]["variant"], folders[name]
    quoted = shlex.quote(f"./{folder}" if folder.startswith("-") else folder)
    if not variant and not results["models"][name].get("tuned"):
        return f"Keep {name}.", ""
    if not variant:
        why = "" if won else ", since nothing shows that the other is worth more"
        return f"Ship {name}{why}.", f"diffattn push {quoted} YOUR_NAME/model"
    collapse = next((c for c in results["comparisons"] if c["model"] == f"{name}, collapsed"), None)
    if collapse and not {"worse", "not finite"} & set(_verdicts(results, collapse).values()):
        words = f"Ship the collapse of {name}, which is not measurably worse and costs what a plain model does."
        return words, f"diffattn collapse {quoted} collapsed --data YOUR_DATA"
    return f"Ship {name} with both its maps.", f"diffattn push {quoted} YOUR_NAME/model"
