"""Multiple-choice rows."""

import re
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_uppercase
from typing import Any

from diffattn.data.forms import names
from diffattn.data.forms.cells import required
from diffattn.data.forms.fields import Faulty, Fields, as_list, as_text

_COLUMN = re.compile(r"(?:option|choice|answer|op|ans)_?([a-j]|\d)")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_KEY = ("answerkey", "answer_key", *names.ANSWERS, *names.REPLY, "answer_index", "answer_idx", "label", "correct")


def _bare_letters(row: Fields) -> dict[str, str]:
    """Columns from `a` to `d` are choices. Fewer may hold anything, so the row's answer must pick one of them."""
    letters = list(takewhile(row.values.__contains__, "abcdefghij"))
    if not letters:
        return {}
    answer = str(row.peek(*_KEY)).strip().casefold()
    texts = [str(row.peek(letter)).strip().casefold() for letter in letters]
    letter = re.split(r"[.)]", answer.lstrip("("))[0]
    is_picked = letter in letters or (answer in texts and not _NUMBER.fullmatch(answer))
    if len(letters) == 3 and not is_picked:
        raise ValueError(
            "the columns a, b, c may be choices, but the answer does not clearly pick one. If they are, name them "
            "option_a, option_b and option_c. If not, add --columns a="
        )
    return {letter: letter for letter in letters if is_picked or len(letters) > 3}


def _in_columns(row: Fields) -> list[tuple[str, Any]]:
    """The labels and choices of a row that has a column for each."""
    columns = {found[0]: found[1] for found in map(_COLUMN.fullmatch, row.values) if found} or _bare_letters(row)
    labels = set(columns.values())
    is_lettered = {"a", "b"} <= labels and not row.has("completion", "output")
    is_numbered = {"1", "2"} <= labels and not any(key.startswith("ans") for key in columns)
    return [(label, row.text(key)) for key, label in columns.items() if is_lettered or is_numbered]


def _in_field(row: Fields, name: str) -> list[tuple[str, Any]]:
    """The labels and choices that one field lists."""
    given = required(row.peek(name), name)
    if name == "options" and isinstance(given, dict) and any(len(key) > 2 for key in given.keys() - {"text", "label"}):
        return []  # These are settings, such as those that a reply was sampled with.
    row.take(name)
    if isinstance(given, dict) and not any(isinstance(value, list) for value in given.values()):
        return list(given.items())
    pairs: list[tuple[str, Any]] = []
    for item in as_list(given, name):
        if isinstance(item, dict):
            choice = row.inner(item, name)
            pairs.append((choice.text("label", "key"), choice.text("text", "value")))
        else:
            pairs.append(("", item))
    return pairs


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    labels: list[str]  # as the row names them, if it does

    @classmethod
    def of(cls, row: Fields) -> "Choices | None":
        name = row.key(*names.CHOICES)
        given = _in_field(row, name) if name else _in_columns(row)
        pairs = [(str(label).upper(), as_text(choice, "choices").strip()) for label, choice in given]
        texts = [text for _, text in pairs if text]
        if len(texts) > len(ascii_uppercase):
            raise ValueError(f"a question may have at most {len(ascii_uppercase)} choices.")
        return cls(texts, [label for label, text in pairs if label and text]) if texts else None

    @property
    def lines(self) -> list[str]:
        return [f"{label}. {text}" for label, text in zip(self.labels or ascii_uppercase, self.texts, strict=False)]

    def after(self, question: str) -> str:
        is_listed = all(line in question for line in self.lines)
        return question if is_listed else "\n".join([question, *self.lines])

    def spelled_as(self, answers: list[str]) -> list[str]:
        """All the choices, in the form of the answer that is taught. One in the row's own words has none."""
        return next((own for own in (self.lines, self.texts) if answers and answers[0] in own), [])

    def answers(self, row: Fields) -> list[str]:
        """The right choice with its label, and without. A row that gives the choice's own text teaches just that."""
        given = row.take(*_KEY)
        if isinstance(given, list) and len(given) == 1:
            given = given[0]
        answer = as_text(given, "answer").strip()
        if not answer:
            raise Faulty("it has choices and no answer")
        labels = self.labels or list(ascii_uppercase[: len(self.texts)])
        label = answer.strip("().").upper()
        is_number = label.isdecimal() and len(label) < 4 and not any(map(str.isdecimal, labels))
        is_index = is_number and int(label) < len(labels)
        if answer in self.texts and (isinstance(given, str) or not is_index):
            if is_index and self.texts[int(label)] != answer:
                raise ValueError(f"the answer {answer} may be a choice or the number of one. Give its letter.")
            if label not in labels:
                return [answer, self.lines[self.texts.index(answer)]]
        if is_index:
            row.account.note("an answer that is a number counts the choices from 0")
            index = int(label)
        elif is_number:
            raise ValueError(f"the answer is {answer}, but choices are counted from 0. Give its letter.")
        elif label in labels:
            index = labels.index(label)
        else:
            return [answer]  # a reply in the row's own words
        return [self.lines[index], self.texts[index]]
