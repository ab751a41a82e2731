"""The examples that no model of a run is trained on."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from diffattn.core.typed_json import from_json, to_json
from diffattn.data.encoding import Encoder, Example
from diffattn.data.overlap import Marks, TrainedOn, as_stored, chat_marks, question_marks, text_leaves
from diffattn.data.packing import Packs, PackWriter, stored
from diffattn.data.records import Chat, Question

_MOST_RECORDS = 1000


@dataclass(frozen=True)
class HeldRow:
    example: Example
    marks: Marks
    record: Question | Chat | None = None  # unless it is a text, or an earlier answer of a chat

    def line(self) -> str:
        kind = "chat" if isinstance(self.record, Chat) else "question"
        row = {"example": vars(self.example), "marks": vars(self.marks), kind: to_json(self.record)}
        return json.dumps(row, default=str) + "\n"  # A table's cell may be a date.

    @classmethod
    def of(cls, line: str) -> "HeldRow":
        row = json.loads(line)
        record = from_json(Chat, row["chat"]) if "chat" in row else from_json(Question | None, row["question"])
        return cls(Example(**row["example"]), Marks(**row["marks"]), record)


def unseen(lines: Iterable[str], trained_on: TrainedOn) -> Iterator[HeldRow]:
    marked = ((row, row.marks) for row in map(HeldRow.of, lines))
    return (row for row, is_trained_on in trained_on.sift(marked) if not is_trained_on)


@dataclass(frozen=True)
class HeldOutData:
    packs: list[Packs] = field(default_factory=list)
    count: int = 0
    overlaps: list[int] = field(default_factory=list)  # by source, those left out because they were trained on
    records: dict[tuple[int, ...], Question | Chat] = field(default_factory=dict)  # the user's own, by their tokens

    def examples(self) -> Iterator[Example]:
        return chain.from_iterable(packs.examples() for packs in self.packs)

    def distinct(self) -> list[int]:
        """A hash of each, in their order."""
        return list(dict.fromkeys(hash(tuple(example.ids)) for example in self.examples()))

    def with_rows(self, rows: Iterable[HeldRow], path: Path, pack_len: int, pack: bool) -> "HeldOutData":
        count, records = 0, dict(self.records)
        with PackWriter(path, pack_len, pack) as writer:
            for row in rows:
                count += 1
                writer.add(stored(row.example))
                if row.record and len(records) < _MOST_RECORDS:
                    records[tuple(row.example.ids)] = row.record
        packs = [*self.packs, Packs(path)] if count else self.packs
        return replace(self, packs=packs, count=self.count + count, records=records)

    def as_trained_on(self, prompt: str, encoder: Encoder, path: Path) -> TrainedOn:
        """The hashes that they would leave, so that they can be kept out of a test."""
        with path.open("wb") as hashes:
            for example in self.examples():
                record = self.records.get(tuple(example.ids))
                if record is None:
                    hashes.write(text_leaves(encoder.decode(example.ids)))
                else:
                    marks = chat_marks(record) if isinstance(record, Chat) else question_marks(record, prompt)
                    hashes.write(as_stored(marks.leaves))
        return TrainedOn([path])

    def part(self, hashes: set[int], path: Path, pack_len: int, pack: bool) -> "HeldOutData":
        """Those whose hashes are given. So the copies of an example are all in one part."""
        own = (example for example in self.examples() if hash(tuple(example.ids)) in hashes)
        rows = (HeldRow(example, Marks([], []), self.records.get(tuple(example.ids))) for example in own)
        return HeldOutData(overlaps=self.overlaps).with_rows(rows, path, pack_len, pack)
