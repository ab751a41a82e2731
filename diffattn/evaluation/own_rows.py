"""The user's own rows for a verdict: those of `--test`, or those that a training holds out."""

import heapq
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from diffattn.data.account import REJECTED, Account
from diffattn.data.answer_forms import AnswerForms
from diffattn.data.encoding import Encoder, Example
from diffattn.data.excerpts import shortened
from diffattn.data.overlap import Marks, chat_marks, question_marks, text_marks
from diffattn.data.readers import read_records
from diffattn.data.records import Chat, Question, Text
from diffattn.data.sources import Source, Sources, short_name
from diffattn.errors import DataError
from diffattn.evaluation.settings import Settings

HELD_OUT_ROWS = "held out from the training data"
MOST_ROWS = 10_000


@dataclass(frozen=True)
class Row:
    where: str
    record: Chat | Question | Example  # the last for a piece of a text
    given: Any = None  # as its file has it


@dataclass(frozen=True)
class OwnRows:
    name: str
    rows: list[Row]
    forms: AnswerForms  # of all that they were drawn from
    overlap: int = 0
    notes: list[str] = field(default_factory=list)


def read_test(source: Source, settings: Settings, encoder: Encoder, uses_all_fields: bool) -> OwnRows:
    """Texts are cut to the longest of the lengths. Copies of a row are not independent, so only one is kept."""
    account, forms, rng = Account(), AnswerForms(), random.Random(settings.seed)
    seen: set[int] = set()
    copies = overlap = 0

    def distinct() -> Iterator[tuple[Row, Marks]]:
        nonlocal copies
        for where, record in read_records(source, "test", settings.reading, account):
            if (key := hash(repr([record, getattr(record, "rejected", None)]))) in seen:
                copies += 1
                continue
            seen.add(key)
            forms.add(record)
            for own, marks in _marked(record, settings, encoder):
                yield Row(where, own, account.row), marks

    def unseen() -> Iterator[Row]:
        nonlocal overlap
        for row, is_trained_on in settings.trained_on.sift(distinct()):
            overlap += is_trained_on
            if not is_trained_on:
                yield row

    sample = heapq.nsmallest(MOST_ROWS, enumerate(unseen()), key=lambda _: rng.random())
    if uses_all_fields:
        account.forget_unused()
    account.notes.pop(REJECTED, None)  # A test teaches nothing.
    account.log(str(source))
    if not sample:
        fault = "has only rows that overlap the training data" if overlap else "has no rows to score"
        raise DataError(f"{source} {fault}. Give --test other rows.")
    counts = {"overlap the training data": overlap, "repeat an earlier one": copies}
    notes = [f"{count:,} rows of the test {what}, and are left out." for what, count in counts.items() if count]
    notes += [f"A random sample of {MOST_ROWS:,} rows of the test is scored."] * (len(sample) == MOST_ROWS)
    return OwnRows(
        short_name(source), [row for _, row in sorted(sample, key=lambda pair: pair[0])], forms, overlap, notes
    )


def _marked(record: Text | Chat | Question, settings: Settings, encoder: Encoder) -> list[tuple[Any, Marks]]:
    if isinstance(record, Text):
        return [(piece, text_marks(encoder.decode(piece.ids))) for piece in encoder.text(record, max(settings.lengths))]
    if isinstance(record, Chat):
        return [(record, chat_marks(record))]
    cut = shortened(record, 2 * max(settings.lengths) // len(record.passages)) if record.passages[0].page else None
    return [(cut or record, question_marks(record, settings.prompt))]


def held_out_rows(records: Sequence[Chat | Question], forms: AnswerForms) -> OwnRows:
    return OwnRows(HELD_OUT_ROWS, [Row(f"held-out row {n}", record) for n, record in enumerate(records, 1)], forms)


def as_given(held_out: OwnRows, sources: Sources) -> OwnRows:
    """With the rows as their files have them. Prepared data does not keep those, so the files are read again."""

    def key(record: Any) -> str:
        if isinstance(record, Question):  # Its passages may have been cut, or added to.
            return repr([record.question, record.answers])
        return repr([(turn["role"], turn["content"]) for turn in getattr(record, "messages", ())])

    wanted = {key(row.record) for row in held_out.rows}
    found: dict[str, list[Row]] = {}
    for source, purpose in sources.with_purposes[-1:] if sources.held_out else sources.with_purposes:
        account = Account()
        for where, record in read_records(source, purpose, sources.reading, account):
            if not isinstance(record, Text) and key(record) in wanted:
                found.setdefault(key(record), []).append(Row(where, record, account.row))

    def origin(row: Row) -> Row:
        alike = found[key(row.record)]
        return next((other for other in alike if _has_passages_of(other.record, row.record)), alike[0])

    return replace(held_out, rows=[replace(origin(row), record=row.record) for row in held_out.rows])


def _has_passages_of(whole: Any, fitted: Any) -> bool:
    return all(any(own.text in other.text for other in whole.gold) for own in getattr(fitted, "gold", ()))
