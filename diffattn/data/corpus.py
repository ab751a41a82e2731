"""From a source of records to packed training and held-out sequences. The number of workers changes nothing."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from diffattn.core.activity import doing
from diffattn.data.account import Account
from diffattn.data.distractors import DistractorPool
from diffattn.data.drafts import CorpusSettings, Draft, Drafted, draft_batch
from diffattn.data.encoding import Encoder
from diffattn.data.held_out import HeldRow, unseen
from diffattn.data.holding_out import HeldOutChoice
from diffattn.data.overlap import TrainedOn, text_marks
from diffattn.data.packing import (
    TOKEN_BYTES,
    Packs,
    PackWriter,
    example_of,
    flags_in_json,
    ids_in_json,
    stored,
    supervised_count,
)
from diffattn.data.parallel import in_order, using_workers
from diffattn.data.records import Passage, Question, Record, Records, Text, chars_in
from diffattn.data.report import DataReport
from diffattn.data.spool import Spool
from diffattn.errors import DataError

_PREVIEWS = 3
_ROW_CHARS = 100  # the work on any row is at least that on so many characters
_FEW_CHARS_PER_TOKEN = 2


@dataclass(frozen=True)
class Corpus:
    folder: Path
    settings: CorpusSettings
    report: DataReport

    @property
    def train(self) -> Packs:
        return Packs(self.folder / "train.tokens")

    @property
    def trained_on(self) -> TrainedOn:
        return TrainedOn([self.folder / "train.hashes"])

    def held_out(self, trained_on: TrainedOn, most: int | None = None) -> Iterator[HeldRow]:
        """Those that are in `trained_on` are left out, and counted. Of more than `most`, an even sample is taken."""
        count = self.report.held_out or self.report.examples
        most = min(most or count, count)
        with (self.folder / "held_out.jsonl").open(encoding="utf-8") as lines:
            sample = [line for number, line in enumerate(lines) if number * most % count < most]
        self.report.overlap = len(sample)
        for row in unseen(sample, trained_on):
            self.report.overlap -= 1
            yield row


def build_corpus(
    name: str,
    records: Records,
    encoder: Encoder,
    settings: CorpusSettings,
    folder: Path,
    most_held_out: int,
    only_scored: bool = False,
    account: Account | None = None,
    most_tokens: float = math.inf,
    workers: int = 1,
) -> Corpus:
    """Read `records` once, and write their sequences into `folder`.

    With `only_scored`, none is for training. `account` is the one that the reader of `records` writes in. Reading stops
    once there are `most_tokens`.
    """
    folder.mkdir()
    corpus = Corpus(folder, settings, DataReport(name, account=account or Account()))
    builder = _Builder(corpus.report, encoder, settings, workers)
    choice = HeldOutChoice(most_held_out)
    with (
        using_workers(),
        closing(Spool[Draft](folder)) as drafts,
        PackWriter(corpus.train.path, settings.usual_len, settings.pack) as train,
        corpus.trained_on.files[0].open("wb") as hashes,
        (folder / "held_out.jsonl").open("w", encoding="utf-8") as scored,
    ):
        for draft in builder.drafts(records, most_tokens):
            drafts.append(draft)
            choice.add(draft.keys)

        chosen = choice.chosen()
        for draft in builder.finished(drafts, chosen):
            is_held_out = draft.keys.are_in(chosen)
            builder.count(draft.tokens, is_held_out)
            if is_held_out or only_scored:
                example, (marks, record) = example_of(draft.tokens), draft.opened()
                scored.write(HeldRow(example, marks or text_marks(encoder.decode(example.ids)), record).line())
            else:
                train.add(draft.tokens)
                hashes.write(draft.leaves)
    builder.close()
    return corpus


class _Builder:
    """Has records turned into drafts and drafts into examples, and counts both in the report."""

    def __init__(self, report: DataReport, encoder: Encoder, settings: CorpusSettings, workers: int) -> None:
        self.report = report
        self.encoder = encoder
        self.settings = settings
        self.workers = workers
        self._digest = hashlib.sha256()
        self._has_answers = False
        self._is_final = True  # every draft has its tokens

    def drafts(self, records: Records, most_tokens: float) -> Iterator[Draft]:
        left = most_tokens
        all_drafted = in_order(
            partial(draft_batch, self.encoder, self.settings),
            records,
            lambda placed: _ROW_CHARS + chars_in(placed[1]),
            self.workers,
            lambda: _FEW_CHARS_PER_TOKEN * left,
        )
        with doing("reading the data", unit=" rows") as progress:
            for (where, record), drafted in all_drafted:
                self._note(where, record, drafted)
                progress.advance()
                for draft in drafted.drafts:
                    yield draft
                    self._is_final &= bool(draft.tokens)
                    left -= len(draft.tokens) // TOKEN_BYTES
                    if left <= 0:
                        return

    def _note(self, where: str, record: Record, drafted: Drafted) -> None:
        if drafted.fault:
            raise DataError(f"{where}: {drafted.fault.removesuffix('.')}.")
        report = self.report
        report.rows += 1
        report.has_turns |= not isinstance(record, Text)
        for what, minor in drafted.notes.items():
            report.account.count(what, where, minor)
        if drafted.excerpt:
            report.shortened += 1
            report.excerpt_chars = max(report.excerpt_chars, drafted.excerpt[0])
            report.needed_len = max(report.needed_len, drafted.excerpt[1])
        if not drafted.drafts:
            report.too_long += drafted.too_long
            report.nothing_to_learn += not drafted.too_long
            report.first_dropped = report.first_dropped or where
            return
        report.forms.add(record)
        if isinstance(record, Question):
            report.questions += 1
            self._has_answers |= bool(record.answers)

    def finished(self, drafts: Spool[Draft], chosen: set[str]) -> Iterator[Draft]:
        """The drafts, each with its tokens."""
        if self._is_final:
            yield from drafts
            return
        whole = self._with_distractors(drafts, chosen) if self.settings.distractors else drafts
        for _, (draft, is_cut) in in_order(lambda batch: list(map(self._encoded, batch)), whole, _size, self.workers):
            self.report.cut += is_cut
            yield draft

    def _encoded(self, draft: Draft) -> tuple[Draft, bool]:
        """It also tells whether the question lost distractors."""
        marks, row = draft.opened()
        if draft.tokens or not isinstance(row, Question):
            return draft, False
        example, fitted = self.encoder.question(row, self.settings.prompt, self.settings.seq_len)
        return Draft(draft.keys, stored(example), draft.leaves).with_details(marks, fitted), fitted != row

    def _with_distractors(self, drafts: Spool[Draft], chosen: set[str]) -> Iterator[Draft]:
        """A question takes them only from its own side of the split."""
        settings = self.settings
        chars = settings.passage_chars(settings.usual_len)
        pages = settings.documents
        pools = {side: DistractorPool(settings.seed, pages.pieces(chars) if pages else ()) for side in (False, True)}
        for draft in drafts:
            if isinstance(row := draft.opened()[1], Question):
                pools[draft.keys.are_in(chosen)].offer(row)

        def hardest(draft: Draft) -> list[Passage]:
            _, row = draft.opened()
            pool = pools[draft.keys.are_in(chosen)]
            return pool.hardest(row, settings.distractors) if isinstance(row, Question) else []

        for draft, found in in_order(lambda batch: list(map(hardest, batch)), drafts, _size, self.workers):
            marks, row = draft.opened()
            if isinstance(row, Question):
                self.report.short_of_distractors += len(found) < settings.distractors
                draft = draft.with_details(marks, pools[draft.keys.are_in(chosen)].add_to(row, found))
            yield draft

    def count(self, tokens: bytes, is_held_out: bool) -> None:
        report, length = self.report, len(tokens) // TOKEN_BYTES
        report.needed_len = max(report.needed_len, self.settings.seq_len if report.cut else length)
        report.examples += 1
        report.held_out += is_held_out
        report.tokens += length
        report.supervised_tokens += supervised_count(tokens)
        side = b"true" if is_held_out else b"false"
        self._digest.update(b"[%s, %s, %s]" % (side, ids_in_json(tokens), flags_in_json(tokens)))
        if len(report.previews) < _PREVIEWS:
            report.previews.append(self.encoder.decode_runs(example_of(tokens)))

    def close(self) -> None:
        report = self.report
        if not report.rows and report.left_out:
            raise DataError(f"{report.source} has no rows to use.{report.left_out}")
        if not report.rows:
            raise DataError(f"{report.source} has no rows.")
        if not report.examples:
            report.refuse_losing_most(self.settings.seq_len)
        if report.questions and not self._has_answers:
            raise DataError(
                f"No question in {report.source} has an answer. Put the answers in a field named `answers`."
            )
        report.fingerprint = self._digest.hexdigest()


def _size(draft: Draft) -> int:
    return len(draft.tokens) + len(draft.details)
