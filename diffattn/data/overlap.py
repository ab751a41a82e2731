"""Finds examples that a model was trained on, so that they can be left out of its scores.

Examples are compared by 64-bit hashes of their text, without regard to case or spacing, and so under any tokenizer.
"""

import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from diffattn.data.prompts import as_chat
from diffattn.data.records import Chat, Question
from diffattn.runs.disk import link
from diffattn.weights.model import Checkpoint
from diffattn.weights.side_files import TRAINED_ON_FILE

T = TypeVar("T")

HASH_TYPE = np.dtype("<u8")
# Two files seldom cut a text at the same places, so texts are compared by runs of 64 characters. Of every 64
# neighbouring runs only the lowest hash is kept, and both sides keep the same ones. This is known as winnowing.
_DOUBLINGS = (1, 2, 4, 8, 16, 32)
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64)
_SHORT_ROW_CHARS = 256
_SHARE = 0.2
# What this many training examples have in common, such as a fixed instruction, says nothing about any one of them.
_BOILERPLATE = 5
_HASHES_AT_ONCE = 1 << 19
_EXAMPLES_AT_ONCE = 4096
_as_json = json.JSONEncoder(sort_keys=True, default=str).encode


@dataclass(frozen=True)
class Marks:
    """The hashes that an example leaves when it is trained on, and those to look for when it is scored."""

    leaves: list[int]  # what training on it leaves behind; for a text, see `text_leaves`
    decisive: list[int]  # it was trained on if one of these was left behind
    runs: list[int] = field(default_factory=list)  # or enough of these
    # Or enough of its paragraphs, which stand in for runs where training rows are short. Each has its length, its hash
    # as a whole row, and its hash as a part of one.
    paragraphs: list[tuple[int, int, int]] = field(default_factory=list)

    def wanted(self) -> list[int]:
        return [*self.decisive, *self.runs, *(mark for _, *marks in self.paragraphs for mark in marks)]

    def are_in(self, found: Counter[int]) -> bool:
        def is_rare(mark: int) -> bool:
            return 0 < found[mark] < _BOILERPLATE

        known = sum(length for length, row, part in self.paragraphs if found[row] or is_rare(part))
        return (
            any(found[mark] for mark in self.decisive)
            or sum(map(is_rare, self.runs)) > _SHARE * len(self.runs)
            or known > _SHARE * sum(length for length, _, _ in self.paragraphs)
        )


def _normal(text: str) -> str:
    text = text.casefold().replace("\n", " ")
    if not text.isprintable():  # it may have other white space
        return " ".join(text.split())
    while "  " in text:  # which is quicker than making a string of every word
        text = text.replace("  ", " ")
    return text.strip()


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(_as_json(parts).encode()).digest()[:8], "little")


def _paragraphs(text: str) -> list[str]:
    return list(filter(None, map(_normal, text.split("\n\n"))))


def _runs(normal: str) -> np.ndarray:
    runs = np.frombuffer(normal.encode("utf-32-le"), "<u4").astype(np.uint64)
    for width in _DOUBLINGS:  # two neighbours make a run twice as long
        runs = (runs[:-width] * _MIXERS[0] + runs[width:]) * _MIXERS[1]
        runs ^= runs >> 32
    for width in _DOUBLINGS:
        runs = np.minimum(runs[:-width], runs[width:])
    return _distinct(np.sort(_distinct(runs)))


def _distinct(values: np.ndarray) -> np.ndarray:
    """Without those that repeat their neighbour."""
    return np.concatenate([values[:1], values[1:][values[1:] != values[:-1]]])


def text_leaves(text: str) -> bytes:
    """What training on a text leaves behind. Most texts are never scored, and need no `text_marks`."""
    normal = _normal(text)
    short_parts = [_hash("part", part) for part in _paragraphs(text)] if len(normal) < _SHORT_ROW_CHARS else []
    return as_stored([_hash(normal)]) + as_stored(_runs(normal)) + as_stored(short_parts)


def as_stored(hashes: Any) -> bytes:
    return np.asarray(hashes, HASH_TYPE).tobytes()


def text_marks(text: str) -> Marks:
    normal = _normal(text)
    paragraphs = [(len(part), _hash(part), _hash("part", part)) for part in _paragraphs(text)]
    return Marks([], [_hash(normal)], _runs(normal).tolist(), paragraphs)


def chat_marks(chat: Chat) -> Marks:
    """A chat was trained on if it equals a training chat, or the start of one."""
    taught = set(chat.taught)
    so_far = 0
    answers = []
    for index, turn in enumerate(chat.messages):
        so_far = _hash(so_far, turn["role"], _normal(turn["content"]), turn.get("tool_calls"))
        if index in taught:
            answers.append(so_far)
    return Marks(answers, answers[-1:])


def question_marks(row: Question, prompt: str) -> Marks:
    """A question was trained on if it was with one of its gold passages or pages, or as a chat that ends in its answer.

    `row` must have its passages whole, since where they are cut depends on the settings.
    """
    question = _hash(_normal(row.question))
    own = [_hash(question, _normal(passage.text)) for passage in row.gold]
    own += [_hash(question, "page", passage.page) for passage in row.gold if passage.page]
    own += chat_marks(as_chat(row, prompt)).leaves
    closed_book = []
    for answer in row.answers:
        chat = Chat([{"role": "user", "content": row.question}, {"role": "assistant", "content": answer}])
        closed_book += chat_marks(chat).decisive
    return Marks(own, own + closed_book)


def has_all_hashes(model: Checkpoint) -> bool:
    """Whether each fine-tuning in the model's history left its hashes. A model from the Hub has none."""
    run = model.last_finetune
    return run is None or bool(run.get("all_data_hashed") and TrainedOn.by([model]).files)


def knows_its_pages(model: Checkpoint) -> bool:
    """Whether each question in the model's history was hashed with its page, and not only with an excerpt."""
    return all(entry.get("pages_hashed") for entry in model.history if entry.get("asked") == "questions")


@dataclass(frozen=True)
class TrainedOn:
    """Files of the hashes that training left behind. They are read in pieces, so they may be of any size."""

    files: Sequence[Path] = ()

    @classmethod
    def by(cls, models: Iterable[Checkpoint]) -> "TrainedOn":
        paths = [model.location.folder / TRAINED_ON_FILE for model in models]
        return cls([path for path in paths if path.is_file()])

    def __add__(self, other: "TrainedOn") -> "TrainedOn":
        return TrainedOn([*self.files, *other.files])

    def save(self, path: Path) -> None:
        if len(self.files) == 1:  # All the models of a pretraining share one file, which can be gigabytes.
            return link(self.files[0].resolve(), path)
        with path.open("wb") as target:
            for file in self.files:
                with file.open("rb") as source:
                    shutil.copyfileobj(source, target)

    def sift(self, examples: Iterable[tuple[T, Marks]]) -> Iterator[tuple[T, bool]]:
        """Pair each example with whether it was trained on."""
        remaining = iter(examples)
        while batch := list(islice(remaining, _EXAMPLES_AT_ONCE)):
            wanted = [mark for _, marks in batch for mark in marks.wanted()]
            found = self._among(np.unique(np.array(wanted, HASH_TYPE)))
            yield from ((example, marks.are_in(found)) for example, marks in batch)

    def _among(self, wanted: np.ndarray) -> Counter[int]:
        found: Counter[int] = Counter()
        if not len(wanted):
            return found
        for path in self.files:
            with path.open("rb") as stream:
                while len(hashes := np.fromfile(stream, HASH_TYPE, _HASHES_AT_ONCE)):
                    nearest = wanted[np.minimum(wanted.searchsorted(hashes), len(wanted) - 1)]
                    found.update(hashes[nearest == hashes].tolist())
        return found
