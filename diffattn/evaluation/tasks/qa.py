"""Questions over several passages, by the number of distractors."""

import heapq
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, product
from statistics import fmean
from typing import Any

from diffattn.data.account import Account
from diffattn.data.distractors import DistractorPool
from diffattn.data.encoding import Encoder
from diffattn.data.excerpts import shortened
from diffattn.data.forms import Reading
from diffattn.data.overlap import question_marks
from diffattn.data.prompts import NO_ANSWER, as_chat
from diffattn.data.readers import read_records
from diffattn.data.records import Passage, Question
from diffattn.errors import DataError
from diffattn.evaluation.grading import graded, is_within, words
from diffattn.evaluation.settings import Measure, Outcome, Settings, Task
from diffattn.inference.replies import Request, note_on, request_for
from diffattn.inference.subject import Subject

POSITIONS = {"first": 0.0, "middle": 0.5, "last": 1.0}
USUAL_DISTRACTORS = (3, 9)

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
        fleet = name()
        if fleet in fleets:
            continue
        fleets.add(fleet)
        for emblem in "Star Rose Wind Gull Crown Dawn Pearl Arrow Flame Lark".split():
            facts = {"port": name(), "captain": name(), "cargo": rng.choice(_CARGO), "crew": str(rng.randint(11, 99))}
            ship = f"{fleet} {emblem}"
            asked = rng.choice(list(_ASKED))
            passage = Passage(_SHIP.format(ship=ship, **facts), True)
            yield Question(_ASKED[asked].format(ship=ship), [passage], [facts[asked]])


def grade(prediction: str, row: Question) -> dict[str, float]:
    right = row.answers or [NO_ANSWER]
    is_claim = words(prediction) not in ([], words(NO_ANSWER))
    return graded(prediction, right) | {
        "contains": float(any(is_within(answer, prediction) for answer in right)),
        "unsupported": float(is_claim and not any(is_within(prediction, passage.text) for passage in row.passages)),
    }


def request_of(row: Question, prompt: str, encoder: Encoder) -> Request:
    return request_for(encoder.prompt(as_chat(row, prompt).messages[:-1]), row.answers, encoder)


@dataclass(frozen=True)
class Asked:  # Stored fingerprints hash its repr, with this name.
    number: int  # of the question
    position: str
    row: Question


class QA(Task):
    name = "qa"
    measures: Mapping[str, Measure] = {
        "exact_match": Measure("answers, exact match", 1, says="answers {} rightly", unit="questions"),
        "f1": Measure("answers, F1", 1, says="has an F1 of {}", unit="questions"),
        "contains": Measure("answers that contain the right one", 1),
        "unsupported": Measure("answers found nowhere in the context", -1),
    }
    ablated = True
    writes = True
    revision = 1

    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        self.prompt = settings.prompt
        self.notes: list[str] = []
        is_own = bool(settings.qa or settings.questions)
        documents = settings.reading.documents if is_own else None
        # Pages are cut as in the training, or else so that the passages fill about the longest length, at three
        # characters a token. More than the usual distractors make a longer context, and not shorter passages.
        filling = 3 * max(settings.lengths) // (min(max(settings.distractors), max(USUAL_DISTRACTORS)) + 2)
        self._chars = max((len(p.text) for row in settings.questions for p in row.passages), default=filling)
        self._cut = self._uncuttable = 0
        self._rng = random.Random(settings.seed)
        self._pool = DistractorPool(settings.seed, documents.pieces(self._chars) if documents else ())
        wanted = settings.most_questions if is_own else len(POSITIONS) * settings.samples
        rows = self._unseen(settings, wanted)
        if settings.as_is:
            chosen = list(islice(rows, wanted))
            self.examples = [Asked(number, _place_of_gold(row), row) for number, row in enumerate(chosen)]
            left = sum(1 for _ in rows)
            if left:
                self.notes.append(f"Only the first {wanted:,} questions are asked, and {left:,} are left out.")
        else:
            chosen = heapq.nsmallest(wanted, rows, key=lambda row: self._rng.random())
            self.examples = self._in_cells(chosen, settings)
        if not any(row.answers for row in chosen) and not self.overlap:
            raise DataError(f"{settings.qa} has no questions with answers. Put them in a field named `answers`.")
        counts = {
            "questions overlap the training data, and are left out.": self.overlap,
            f"questions had their pages cut to {self._chars} characters. Raise --lengths to keep more.": self._cut,
            "questions are left out, because nothing shows which part of a long page they need.": self._uncuttable,
        }
        self.notes += [f"{count} {what}" for what, count in counts.items() if count]

    def _in_cells(self, chosen: list[Question], settings: Settings) -> list[Asked]:
        """Each question with each number of distractors. Its gold passage keeps its place among them."""
        examples: dict[tuple[int, int], Asked] = {}
        shortfalls: dict[int, list[int]] = {}
        for count, number in product(settings.distractors, range(len(chosen))):
            position = list(POSITIONS)[number * len(POSITIONS) // len(chosen)]
            row = self._with_distractors(chosen[number], count, position)
            given = _distractors(row)
            if given < count:
                shortfalls.setdefault(count, []).append(given)
            examples.setdefault((number, given), Asked(number, position, row))
        self.notes += [
            f"{count} distractors were asked for, and {len(given)} contexts got fewer, down to {min(given)}: "
            "the other questions have too few passages without the answer."
            for count, given in shortfalls.items()
        ]
        return list(examples.values())

    def keep_within(self, context: int, encoder: Encoder) -> None:
        """Leave out the numbers of distractors with which a question is too long, since its passages stay whole."""
        counts = [_distractors(example.row) for example in self.examples]
        too_many = [count for count, size in zip(counts, self.sizes(encoder), strict=True) if size > context]
        if too_many and min(too_many) > min(counts):
            self.examples = [example for example in self.examples if _distractors(example.row) < min(too_many)]
            self.notes.append(f"With {min(too_many)} distractors, some questions do not fit the model's context.")

    def listed(self) -> list[dict[str, Any]]:
        return [
            {
                "number": example.number,
                "question": example.row.question,
                "answers": example.row.answers or [NO_ANSWER],
                "passages": [[passage.text, passage.gold] for passage in example.row.passages],
                "distractors": _distractors(example.row),
            }
            for example in self.examples
        ]

    def _distinct(self, settings: Settings, wanted: int) -> Iterator[tuple[Question, Question]]:
        """Each question as it was given, and with its pages cut."""
        enough = min(max(2 * wanted, 4 * max(settings.distractors), 100), 20_000)
        rows = _read(settings.qa, settings.reading) if settings.qa else settings.questions
        seen = set()
        for whole in rows or generated_ships(enough, self._rng):
            row = shortened(whole, self._chars) if settings.qa and whole.passages[0].page else whole
            if row is None:
                self._uncuttable += 1
                continue
            self._pool.offer(row)
            key = hash(repr(row))
            if key not in seen:
                seen.add(key)
                self._cut += row != whole
                yield whole, row

    def _unseen(self, settings: Settings, wanted: int) -> Iterator[Question]:
        """The distinct questions that no model was trained on. The others still lend their passages as distractors."""
        distinct = self._distinct(settings, wanted)
        if not (settings.qa and settings.trained_on.files):
            yield from (row for _, row in distinct)
            return
        marked = ((row, question_marks(whole, self.prompt)) for whole, row in distinct)
        for row, is_trained_on in settings.trained_on.sift(marked):
            if is_trained_on:
                self.overlap += 1
            else:
                yield row

    def _with_distractors(self, row: Question, count: int, position: str) -> Question:
        others = [passage for passage in row.passages if not passage.gold][:count]
        others += self._pool.hardest(row, count - len(others))
        self._rng.shuffle(others)
        at = round(POSITIONS[position] * len(others))
        gold = [passage for passage in row.passages if passage.gold]
        return replace(row, passages=others[:at] + gold + others[at:])

    def sizes(self, encoder: Encoder) -> list[int]:
        return [request_of(example.row, self.prompt, encoder).size(encoder) for example in self.examples]

    def run(self, subject: Subject) -> Outcome:
        replies = subject.complete([request_of(example.row, self.prompt, subject.encoder) for example in self.examples])
        by_question: dict[int, list[dict[str, float]]] = {}
        by_distractors: dict[int, list[dict[str, float]]] = {}
        answers = []
        for example, reply in zip(self.examples, replies, strict=True):
            grades = grade(reply.text, example.row)
            by_question.setdefault(example.number, []).append(grades)
            by_distractors.setdefault(_distractors(example.row), []).append(grades)
            answers.append({"prediction": reply.text, "scores": grades})
        scores = {key: [fmean(g[key] for g in group) for group in by_question.values()] for key in self.measures}
        cells = [
            {"distractors": count, "questions": len(group)}
            | {key: fmean(g[key] for g in group) for key in self.measures}
            for count, group in sorted(by_distractors.items())
        ]
        return Outcome(scores, {"cells": cells, "answers": answers}, note_on(replies))


def _place_of_gold(row: Question) -> str:
    is_gold = [passage.gold for passage in row.passages]
    if is_gold[0]:
        return "first"
    return "last" if all(is_gold[is_gold.index(True) :]) else "middle"


def _distractors(row: Question) -> int:
    return sum(not passage.gold for passage in row.passages)


def _read(source: str, reading: Reading) -> Iterator[Question]:
    account = reading.documents.account if reading.documents else Account()
    for where, record in read_records(source, "test", reading, account):
        if not isinstance(record, Question):
            raise DataError(f"{where}: --qa takes rows with a question, passages and answers. See --columns.")
        yield record
    account.log(source)
