"""What a row can be: a text, a chat, or a question about passages."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

# A letter or a digit, but not of the scripts in which words touch: Thai, Lao, Tibetan, Burmese, Khmer, Chinese,
# Japanese and Korean.
_SPACED_LETTER = re.compile(r"[^\W\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af]")
_JUDGEMENTS = ("yes", "no", "true", "false")
_MARKER_CHARS = 30  # about what a template writes around a turn


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    first_supervised: int = 0  # assistant turns before this one belong to the prompt
    marked_bad: frozenset[int] = frozenset()  # these turns stay in the chat, and are not taught
    # What a test needs to judge a reply to the last turn. None of it is taught.
    answers: list[str] = field(default_factory=list, compare=False, repr=False)  # all that are right, if several are
    choices: list[str] = field(default_factory=list, compare=False, repr=False)  # spelled as the right one is taught
    rejected: list[dict[str, Any]] = field(default_factory=list, compare=False, repr=False)  # the other side of a pair

    @property
    def taught(self) -> list[int]:
        answers = (index for index, turn in enumerate(self.messages) if turn["role"] == "assistant")
        return [index for index in answers if index >= self.first_supervised and index not in self.marked_bad]


@dataclass(frozen=True)
class Passage:
    text: str
    gold: bool  # needed for the answer, so never dropped
    # The page of `--documents` that it is from. Stored fingerprints hash the repr without it.
    page: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Question:
    question: str
    passages: list[Passage]
    answers: list[str]  # none: the passages do not answer it
    system: str = ""
    choices: list[str] = field(default_factory=list, compare=False, repr=False)  # as in a `Chat`

    @property
    def gold(self) -> list[Passage]:
        return [passage for passage in self.passages if passage.gold]


Record = Text | Chat | Question
Records = Iterable[tuple[str, Record]]  # each with its place, for messages


def chars_in(record: Record) -> int:
    if isinstance(record, Text):
        return len(record.text)
    if isinstance(record, Chat):
        values = [*(value for turn in record.messages for value in turn.values()), *(record.tools or ())]
        return sum(len(str(value)) for value in values) + _MARKER_CHARS * len(record.messages)
    return sum(map(len, [record.question, *record.answers, *(passage.text for passage in record.passages)]))


def split_thought(turn: dict[str, Any]) -> tuple[str, str]:
    """A turn's thought, which may stand in its content or beside it, and the rest of its content."""
    if turn["role"] != "assistant":
        return "", turn["content"]
    inline, closed, content = turn["content"].rpartition("</think>")
    thought = turn.get("reasoning_content", "") + inline.replace("<think>", "")
    return thought.strip(), content.lstrip("\n") if closed else content


def places_of_answer(text: str, answer: str, flags: int = 0) -> Iterator[tuple[int, int]]:
    """Where it stands, however it is spaced, but not inside a longer word.

    The letters beside it are checked apart, since their class takes milliseconds to compile into each pattern.
    """
    pattern = re.compile(r"\s+".join(map(re.escape, answer.split())), flags)
    at = 0
    while at <= len(text) and (found := pattern.search(text, at)):
        start, end = found.span()
        edges = ((answer[:1], text[max(start - 1, 0) : start]), (answer[-1:], text[end : end + 1]))
        at = start + 1
        if not any(_SPACED_LETTER.match(own) and _SPACED_LETTER.match(beside) for own, beside in edges):
            at = max(at, end)
            yield start, end


def contains_answer(text: str, answers: list[str]) -> bool:
    """A yes or a no is a judgement, which the same word in a passage does not give."""
    text = text.casefold()
    quoted = (answer for answer in map(str.casefold, answers) if answer.rstrip(".!") not in _JUDGEMENTS)
    # Looking for the words first is much quicker than the pattern alone.
    likely = (answer for answer in quoted if all(word in text for word in answer.split()))
    return any(any(places_of_answer(text, answer)) for answer in likely)
