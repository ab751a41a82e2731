"""What a row can be: a text, a chat, or a question about passages."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    first_supervised: int = 0  # assistant turns before this one belong to the prompt
    marked_bad: frozenset[int] = frozenset()  # these turns stay in the chat, and are not taught

    @property
    def taught(self) -> list[int]:
        answers = (index for index, turn in enumerate(self.messages) if turn["role"] == "assistant")
        return [index for index in answers if index >= self.first_supervised and index not in self.marked_bad]


@dataclass(frozen=True)
class Passage:
    text: str
    gold: bool  # needed for the answer, so never dropped
    page: str | None = field(default=None, repr=False)  # the page of `--documents` that it is from


@dataclass(frozen=True)
class Question:
    question: str
    passages: list[Passage]
    answers: list[str]  # none: the passages do not answer it
    system: str = ""


Record = Text | Chat | Question


def contains_answer(text: str, answers: list[str]) -> bool:
    text = text.casefold()
    return any(answer.casefold() in text for answer in answers)
