"""The examples that no model of a run is trained on."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from diffattn.core.typed_json import from_json, to_json
from diffattn.data.encoding import Example
from diffattn.data.overlap import Marks, TrainedOn
from diffattn.data.packing import Packs, PackWriter, stored
from diffattn.data.records import Question

_MOST_QUESTIONS = 1000


@dataclass(frozen=True)
class HeldRow:
    example: Example
    marks: Marks
    question: Question | None = None  # if it is one

    def line(self) -> str:
        row = {"example": vars(self.example), "marks": vars(self.marks), "question": to_json(self.question)}
        return json.dumps(row) + "\n"

    @classmethod
    def of(cls, line: str) -> "HeldRow":
        row = json.loads(line)
        return cls(Example(**row["example"]), Marks(**row["marks"]), from_json(Question | None, row["question"]))


def unseen(lines: Iterable[str], trained_on: TrainedOn) -> Iterator[HeldRow]:
    marked = ((row, row.marks) for row in map(HeldRow.of, lines))
    return (row for row, is_trained_on in trained_on.sift(marked) if not is_trained_on)


@dataclass(frozen=True)
class HeldOutData:
    packs: list[Packs] = field(default_factory=list)
    count: int = 0
    overlaps: list[int] = field(default_factory=list)  # by source, those left out because they were trained on
    questions: dict[tuple[int, ...], Question] = field(default_factory=dict)  # the user's own, by their tokens

    def examples(self) -> Iterator[Example]:
        return chain.from_iterable(packs.examples() for packs in self.packs)

    def distinct(self) -> list[int]:
        """A hash of each, in their order."""
        return list(dict.fromkeys(hash(tuple(example.ids)) for example in self.examples()))

    def with_rows(self, rows: Iterable[HeldRow], path: Path, pack_len: int, pack: bool) -> "HeldOutData":
        count, questions = 0, dict(self.questions)
        with PackWriter(path, pack_len, pack) as writer:
            for row in rows:
                count += 1
                writer.add(stored(row.example))
                if row.question and len(questions) < _MOST_QUESTIONS:
                    questions[tuple(row.example.ids)] = row.question
        packs = [*self.packs, Packs(path)] if count else self.packs
        return replace(self, packs=packs, count=self.count + count, questions=questions)

    def part(self, hashes: set[int], path: Path, pack_len: int, pack: bool) -> "HeldOutData":
        """Those whose hashes are given. So the copies of an example are all in one part."""
        own = (example for example in self.examples() if hash(tuple(example.ids)) in hashes)
        rows = (HeldRow(example, Marks([], []), self.questions.get(tuple(example.ids))) for example in own)
        return HeldOutData(overlaps=self.overlaps).with_rows(rows, path, pack_len, pack)
