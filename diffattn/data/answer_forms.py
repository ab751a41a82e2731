"""What the answers of a file look like, which decides the measure that suits it."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from diffattn.data.prompts import NO_ANSWER
from diffattn.data.records import Question, Record, Text, split_thought

MOST_LABELS = 100
_SHORT_CHARS = 60


def label_of(answer: str) -> str:
    """People type the same label in several ways."""
    return " ".join(unicodedata.normalize("NFC", answer).casefold().split()).removesuffix(".") or answer


def _short_answer(record: Record) -> str:
    """Empty unless the row teaches one plain, short answer, and nothing else."""
    if isinstance(record, Text):
        return ""
    if isinstance(record, Question):
        answer = record.answers[0] if record.answers else NO_ANSWER
    else:
        taught = [record.messages[turn] for turn in record.taught]
        if len(taught) != 1 or taught[0].get("tool_calls") or split_thought(taught[0])[0]:
            return ""
        answer = taught[0]["content"].strip()
    return answer if len(answer) <= _SHORT_CHARS else ""


@dataclass
class AnswerForms:
    """Counts of rows."""

    rows: int = 0
    pairs: int = 0
    with_choices: int = 0
    questions: int = 0
    short: int = 0  # or questions
    answers: dict[str, int] = field(default_factory=dict)  # the short ones, until they are too many to be labels

    def add(self, record: Record) -> None:
        answer, is_question = _short_answer(record), isinstance(record, Question)
        self.rows += 1
        self.pairs += bool(getattr(record, "rejected", None))
        self.with_choices += bool(getattr(record, "choices", None))
        self.questions += is_question
        self.short += bool(answer) or is_question
        if answer and len(self.answers) <= 4 * MOST_LABELS:
            self.answers[answer] = self.answers.get(answer, 0) + 1

    @classmethod
    def of_all(cls, parts: Iterable["AnswerForms"]) -> "AnswerForms":
        counts: Counter[str] = Counter()
        answers: Counter[str] = Counter()
        for part in parts:
            counts.update({name: count for name, count in vars(part).items() if name != "answers"})
            answers.update(part.answers)
        return cls(**counts, answers=dict(answers))

    def is_most(self, count: int) -> bool:
        """A few odd rows do not change what a file is."""
        return count > 0 and count >= 0.9 * self.rows

    @property
    def distinct(self) -> list[str]:
        """The answers in their commonest spellings, if there are few enough to choose among."""
        spellings: dict[str, str] = {}
        for answer, _ in Counter(self.answers).most_common():
            spellings.setdefault(label_of(answer), answer)
        are_few = 2 <= len(spellings) <= MOST_LABELS and self.is_most(sum(self.answers.values()))
        return sorted(spellings.values()) if are_few else []

    @property
    def has_labels(self) -> bool:
        return 0 < 2 * len(self.distinct) <= self.rows
