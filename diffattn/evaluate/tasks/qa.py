"""Questions over several passages, by the number of distractors and the place of the gold passage."""

import heapq
import random
import re
import string
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from statistics import fmean
from typing import ClassVar

from diffattn.data.distractors import DistractorPool
from diffattn.data.encoding import Encoder
from diffattn.data.forms import Passage, Question
from diffattn.data.prompts import NO_ANSWER, as_chat
from diffattn.data.readers import read_records
from diffattn.errors import DataError
from diffattn.evaluate.settings import Measure, Outcome, Settings, Task
from diffattn.evaluate.subject import Subject

POSITIONS = {"first": 0.0, "middle": 0.5, "last": 1.0}
ANSWER_TOKENS = 24

_SYLLABLES = "bel cor dun fal gar hol kir lam mor nes pol ros tav ven wick zan".split()
_CARGO = "timber salt wool copper barley glass marble olives paper tea coal silk".split()
_SHIP = (
    "The {ship} is a schooner out of {port}. Her captain is {captain}, and she carries {cargo}. "
    "She has a crew of {crew}."
)
_ASKED = {
    "port": "What is the home port of the {ship}?",
    "captain": "Who commands the {ship}?",
    "cargo": "What cargo does the {ship} carry?",
    "crew": "How large is the crew of the {ship}?",
}


def generated_ships(count: int, rng: random.Random) -> Iterator[Question]:
    """Ships come in fleets whose names differ in one word, and so make hard distractors for each other."""

    def name() -> str:
        return "".join(rng.sample(_SYLLABLES, 3)).capitalize()

    fleets: set[str] = set()
    while 10 * len(fleets) < count:
        if (fleet := name()) in fleets:
            continue
        fleets.add(fleet)
        for emblem in "Star Rose Wind Gull Crown Dawn Pearl Arrow Flame Lark".split():
            facts = {"port": name(), "captain": name(), "cargo": rng.choice(_CARGO), "crew": str(rng.randint(11, 99))}
            asked, ship = rng.choice(list(_ASKED)), f"{fleet} {emblem}"
            yield Question(
                _ASKED[asked].format(ship=ship), [Passage(_SHIP.format(ship=ship, **facts), True)], [facts[asked]]
            )


def words(text: str) -> list[str]:
    """As SQuAD compares answers: without case, punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()


def grade(prediction: str, row: Question) -> dict[str, float]:
    said, right = words(prediction), [words(answer) for answer in row.answers or [NO_ANSWER]]

    def f1(answer: list[str]) -> float:
        shared = sum((Counter(said) & Counter(answer)).values())
        return 2 * shared / (len(said) + len(answer)) if said or answer else 1.0

    def within(part: list[str], whole: list[str]) -> bool:
        return f" {' '.join(part)} " in f" {' '.join(whole)} "

    in_context = any(within(said, words(passage.text)) for passage in row.passages)
    return {
        "exact_match": float(said in right),
        "f1": max(map(f1, right)),
        "contains": float(any(within(answer, said) for answer in right)),
        "unsupported": float(bool(said) and said != words(NO_ANSWER) and not in_context),
    }


@dataclass(frozen=True)
class Asked:
    number: int  # of the question, which a small file lends to several cells
    position: str
    row: Question


class QA(Task):
    name = "qa"
    measures: ClassVar = {
        "exact_match": Measure("answers, exact match", 1),
        "f1": Measure("answers, F1", 1),
        "contains": Measure("answers that contain the right one", 1),
        "unsupported": Measure("answers found nowhere in the context", -1),
    }
    ablated = True

    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        self.prompt = settings.prompt
        rng, pool = random.Random(settings.seed), DistractorPool(settings.seed)
        cells = list(product(settings.distractors, POSITIONS, range(settings.samples)))

        def rows() -> Iterator[Question]:
            enough = min(max(2 * len(cells), 4 * max(settings.distractors), 100), 20_000)
            for row in _read(settings.qa) if settings.qa else generated_ships(enough, rng):
                pool.offer(row)
                yield row

        chosen = heapq.nsmallest(len(cells), rows(), key=lambda row: rng.random())
        if not any(row.answers for row in chosen):
            raise DataError(f"{settings.qa} has no questions with answers. Put them in a field named `answers`.")
        self.examples = []
        for index, (count, position, _) in enumerate(cells):
            row = chosen[index % len(chosen)]
            others = [passage for passage in row.passages if not passage.gold][:count]
            others += pool.hardest(row, count - len(others))
            rng.shuffle(others)
            at = round(POSITIONS[position] * len(others))
            passages = [*others[:at], *(passage for passage in row.passages if passage.gold), *others[at:]]
            self.examples.append(Asked(index % len(chosen), position, replace(row, passages=passages)))

    def _prompts(self, encoder: Encoder) -> list[list[int]]:
        return [encoder.prompt(as_chat(example.row, self.prompt).messages[:-1]) for example in self.examples]

    def longest(self, encoder: Encoder) -> int:
        return max(map(len, self._prompts(encoder))) + ANSWER_TOKENS

    def run(self, subject: Subject) -> Outcome:
        replies = subject.complete(self._prompts(subject.encoder), ANSWER_TOKENS)
        by_question: dict[int, list[dict[str, float]]] = {}
        by_cell: dict[tuple[int, str], list[dict[str, float]]] = {}
        answers = []
        for example, reply in zip(self.examples, replies, strict=True):
            prediction = reply.strip().partition("\n")[0]
            grades = grade(prediction, example.row)
            distractors = sum(not passage.gold for passage in example.row.passages)
            by_question.setdefault(example.number, []).append(grades)
            by_cell.setdefault((distractors, example.position), []).append(grades)
            answers.append({"question": example.row.question, "answers": example.row.answers, "prediction": prediction})
        scores = {key: [fmean(g[key] for g in group) for group in by_question.values()] for key in self.measures}
        cells = [
            {"distractors": count, "position": position} | {key: fmean(g[key] for g in group) for key in self.measures}
            for (count, position), group in by_cell.items()
        ]
        return Outcome(scores, {"cells": cells, "answers": answers})


def _read(source: str) -> Iterator[Question]:
    for where, record in read_records(source):
        if not isinstance(record, Question):
            raise DataError(f"{where}: --qa takes SQuAD JSON, or rows with question, context and answers.")
        yield record
