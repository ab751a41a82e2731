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
    answer = str(row.peek(*_KEY)).strip().casefold()
    texts = [str(row.peek(letter)).strip().casefold() for letter in letters]
    is_picked = re.split(r"[.)]", answer.lstrip("("))[0] in letters or (
        answer in texts and not _NUMBER.fullmatch(answer)
    )
    if len(letters) == 3 and not is_picked:
        raise ValueError(
            "the columns a, b, c may be choices, but the answer does not clearly pick one. If they are, name them "
            "option_a, option_b and option_c. If not, add --columns a="
        )
    return {letter: letter for letter in letters if is_picked or len(letters) > 3}


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    labels: list[str]  # as the row names them, if it does

    @classmethod
    def of(cls, row: Fields) -> "Choices | None":
        if name := row.key(*names.CHOICES):
            given = required(row.peek(name), name)
            if (
                name == "options"
                and isinstance(given, dict)
                and any(len(key) > 2 for key in given.keys() - {"text", "label"})
            ):
                return None  # settings, such as those that a reply was sampled with
            row.take(name)
            if isinstance(given, dict) and not any(isinstance(value, list) for value in given.values()):
                pairs = list(given.items())
            else:
                items = [row.inner(item, name) if isinstance(item, dict) else item for item in as_list(given, name)]
                pairs = [
                    (i.text("label", "key"), i.text("text", "value")) if isinstance(i, Fields) else ("", i)
                    for i in items
                ]
        else:
            columns = {key: found[1] for key in row.values if (found := _COLUMN.fullmatch(key))} or _bare_letters(row)
            is_lettered = {"a", "b"} <= set(columns.values()) and row.values.keys().isdisjoint(("completion", "output"))
            is_numbered = {"1", "2"} <= set(columns.values()) and not any(key.startswith("ans") for key in columns)
            pairs = [(columns[key], row.text(key)) for key in columns] if is_lettered or is_numbered else []
        pairs = [(str(label).upper(), text) for label, choice in pairs if (text := as_text(choice, "choices").strip())]
        if len(pairs) > len(ascii_uppercase):
            raise ValueError(f"a question may have at most {len(ascii_uppercase)} choices.")
        return cls([text for _, text in pairs], [label for label, _ in pairs if label]) if pairs else None

    @property
    def lines(self) -> list[str]:
        return [f"{label}. {text}" for label, text in zip(self.labels or ascii_uppercase, self.texts, strict=False)]

    def after(self, question: str) -> str:
        is_listed = all(line in question for line in self.lines)
        return question if is_listed else "\n".join([question, *self.lines])

    def answers(self, row: Fields) -> list[str]:
        """The right choice with its label, and without. A row that gives the choice's own text teaches just that."""
        given: Any = row.take(*_KEY)
        given = given[0] if isinstance(given, list) and len(given) == 1 else given
        if not (answer := as_text(given, "answer").strip()):
            raise Faulty("it has choices and no answer")
        labels, label = self.labels or list(ascii_uppercase[: len(self.texts)]), answer.strip("().").upper()
        is_index = label.isdecimal() and len(label) < 4 and not any(map(str.isdecimal, labels))
        if answer in self.texts and (isinstance(given, str) or int(label if is_index else 99) >= len(labels)):
            if is_index and int(label) < len(labels) and self.texts[int(label)] != answer:
                raise ValueError(f"the answer {answer} may be a choice or the number of one. Give its letter.")
            if label not in labels:
                return [answer, self.lines[self.texts.index(answer)]]
        if is_index:
            if int(label) >= len(labels):
                raise ValueError(f"the answer is {answer}, but choices are counted from 0. Give its letter.")
            row.account.note("an answer that is a number counts the choices from 0")
        elif label not in labels:
            return [answer]  # a reply in the row's own words
        index = int(label) if is_index else labels.index(label)
        return [self.lines[index], self.texts[index]]
