"""From a source of records to packed training and held-out sequences, with an account of every row."""

import hashlib
import json
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from diffattn.data.account import Account
from diffattn.data.distractors import DistractorPool
from diffattn.data.documents import Documents
from diffattn.data.encoding import Encoder, Example
from diffattn.data.excerpts import shortened
from diffattn.data.holding_out import HeldOutChoice, Keys
from diffattn.data.overlap import HASH_TYPE, Marks, TrainedOn, chat_marks, question_marks, text_marks
from diffattn.data.packing import Packs, PackWriter
from diffattn.data.records import Chat, Passage, Question, Record, Text, contains_answer
from diffattn.errors import DataError

logger = logging.getLogger(__name__)

PAGE_DISTRACTORS = 3
_PREVIEWS, _MOST_QUESTIONS = 3, 1000
_USUAL_CHARS, _MOST_CHARS = 3, 40  # of a token
_SHORTEST_EXCERPT = 20


@dataclass(frozen=True)
class CorpusSettings:
    seq_len: int
    prompt: str
    distractors: int
    pack: bool
    seed: int
    documents: Documents | None = None
    pack_len: int | None = None  # if examples are packed, and texts and pages are cut, to less than `seq_len`

    @property
    def usual_len(self) -> int:
        return self.pack_len or self.seq_len

    def passage_chars(self, tokens: int) -> int:
        """The length of a passage that leaves room for the prompt and a few distractors. More do not shorten it."""
        return max(_USUAL_CHARS * tokens - len(self.prompt), tokens) // (1 + min(self.distractors, PAGE_DISTRACTORS))


@dataclass
class DataReport:
    """What became of one source's rows."""

    source: str
    rows: int = 0
    examples: int = 0  # kept, held-out ones included; a long text gives several
    held_out: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    cut: int = 0  # lost distractors in order to fit
    too_long: int = 0  # dropped
    nothing_to_learn: int = 0  # dropped: no assistant turn with content
    first_dropped: str | None = None
    fingerprint: str = ""  # of the examples as tokens, so it ignores how the file was saved
    previews: list[list[tuple[str, bool]]] = field(default_factory=list)  # the first examples: (text, supervised)
    overlap: int = 0  # held-out examples that are in the training data too, and so are not scored
    questions: int = 0
    short_of_distractors: int = 0  # questions that got fewer than were asked for
    shortened: int = 0  # questions whose gold passages were cut to the part with the answer
    account: Account = field(default_factory=Account)  # all else that was not used as it stands
    has_turns: bool = False
    excerpt_chars: int = 0  # the most that a row kept of the passages that were cut
    needed_len: int = 0  # the least `seq_len` that gives these same examples

    @property
    def left_out(self) -> str:
        return "".join(f" {line}" for _, line in self.account.lines(self.source) if "left out" in line)

    def refuse_losing_most(self, seq_len: int) -> None:
        rows, faulty = self.rows + self.account.faulty, self.account.faulty
        if 2 * (self.too_long + self.nothing_to_learn + faulty) <= rows:
            return
        if faulty > max(self.too_long, self.nothing_to_learn):
            cure = f"Correct or remove the rows that are left out.{self.left_out}"
        elif self.too_long:
            cure = "Raise --seq-len if the model's context and the memory allow, or shorten the rows."
        else:
            cure = "Each chat needs an assistant turn that says something."
        first = f" (first at {self.first_dropped})" if self.first_dropped else ""
        raise DataError(
            f"Most of {self.source} would be lost. Of its {rows} rows, {self.too_long} are longer than {seq_len} "
            f"tokens and {self.nothing_to_learn + faulty} have nothing to learn from{first}. {cure}"
        )

    def log(self, settings: Any) -> None:
        """`settings` are those of a corpus, or a recipe."""
        seq_len = settings.seq_len
        logger.info(
            "%s: %s rows gave %s examples (%s held out) with %s tokens, %s of them supervised.",
            self.source,
            *(f"{n:,}" for n in (self.rows, self.examples, self.held_out, self.tokens, self.supervised_tokens)),
        )
        self.account.log(self.source)
        if self.overlap:
            logger.warning(
                "%s: %d held-out examples overlap the training data, and are left out of the held-out loss.",
                *(self.source, self.overlap),
            )
        if self.short_of_distractors:
            logger.warning(
                "%s: %d questions got fewer than %d distractors, because the other rows have too few passages to lend.",
                *(self.source, self.short_of_distractors, settings.distractors),
            )
        if self.shortened:
            logger.info(
                "%s: %d rows had their passages cut to the part with the answer, of up to %d characters.",
                *(self.source, self.shortened, self.excerpt_chars),
            )
        if self.cut:
            logger.warning("%s: %d rows lost distractors to fit %d tokens.", self.source, self.cut, seq_len)
        if self.first_dropped:
            logger.warning(
                "Dropped %d rows longer than %d tokens (see --seq-len) and %d with nothing to learn from. "
                "The first: %s.",
                *(self.too_long, seq_len, self.nothing_to_learn, self.first_dropped),
            )


@dataclass(frozen=True)
class Corpus:
    folder: Path
    settings: CorpusSettings
    report: DataReport
    questions: list[Question] = field(default_factory=list)  # the held-out ones, which `held_out` fills in

    @property
    def train(self) -> Packs:
        return Packs(self.folder / "train.tokens")

    @property
    def trained_on(self) -> TrainedOn:
        return TrainedOn([self.folder / "train.hashes"])

    def held_out(self, trained_on: TrainedOn) -> Packs:
        """Pack the held-out examples, and count those left out because they are in `trained_on`."""
        path, self.report.overlap = self.folder / "held_out.tokens", 0
        with (
            (self.folder / "held_out.jsonl").open(encoding="utf-8") as lines,
            PackWriter(path, self.settings.usual_len, self.settings.pack) as packs,
        ):
            examples = ((example, Marks(**marks)) for example, marks in map(json.loads, lines))
            for (example, question), is_trained_on in trained_on.sift(examples):
                self.report.overlap += is_trained_on
                if not is_trained_on:
                    packs.add(Example(**example))
                    if question and len(self.questions) < _MOST_QUESTIONS:
                        self.questions.append(_question(question))
        return Packs(path)


def build_corpus(
    name: str,
    records: Iterable[tuple[str, Record]],
    encoder: Encoder,
    settings: CorpusSettings,
    folder: Path,
    most_held_out: int,
    only_scored: bool = False,
    account: Account | None = None,
    most_tokens: float = math.inf,
) -> Corpus:
    """Read `records` once, and write their sequences into `folder`.

    Questions take distractors only from their own side of the split. With `only_scored`, none is for training.
    `account` is the one that the reader of `records` writes in. Reading stops once there are `most_tokens`.
    """
    folder.mkdir()
    builder = _Builder(DataReport(name, account=account or Account()), encoder, settings)
    with tempfile.TemporaryFile("w+", encoding="utf-8", dir=folder) as spool:
        choice, tokens = HeldOutChoice(most_held_out), 0
        for keys, unit, marks in builder.units(records):
            spool.write(json.dumps([[keys.group, keys.own], unit, vars(marks)]) + "\n")
            choice.add(keys)
            tokens += len(unit.get("example", unit).get("ids", ()))
            if tokens >= most_tokens:
                break
        held_out = choice.chosen()

        def replay() -> Iterator[tuple[bool, dict[str, Any], dict[str, Any]]]:
            spool.seek(0)
            return ((not held_out.isdisjoint(keys), unit, marks) for keys, unit, marks in map(json.loads, spool))

        pages = settings.documents if settings.distractors else None
        chars = settings.passage_chars(settings.usual_len)
        pools = [DistractorPool(settings.seed, pages.pieces(chars) if pages else ()) for _ in range(2)]
        for side, unit, _ in replay() if settings.distractors else ():
            if "question" in unit:
                pools[side].offer(_question(unit))
        corpus = Corpus(folder, settings, builder.report)
        with (
            PackWriter(corpus.train.path, settings.usual_len, settings.pack) as train,
            corpus.trained_on.files[0].open("wb") as hashes,
            (folder / "held_out.jsonl").open("w", encoding="utf-8") as rest,
        ):
            for side, unit, stored_marks in replay():
                example, question = builder.finish(unit, pools[side], side)
                if side or only_scored:
                    rest.write(json.dumps([[vars(example), question and asdict(question)], stored_marks]) + "\n")
                else:
                    train.add(example)
                    hashes.write(np.array(stored_marks["leaves"], HASH_TYPE).tobytes())
    builder.close()
    return corpus


def _question(unit: dict[str, Any]) -> Question:
    return Question(unit["question"], [Passage(**p) for p in unit["passages"]], unit["answers"], unit["system"])


def _key(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


class _Builder:
    def __init__(self, report: DataReport, encoder: Encoder, settings: CorpusSettings) -> None:
        self.report, self.encoder, self.settings = report, encoder, settings
        self._digest = hashlib.sha256()
        self._answered = 0

    def units(self, records: Iterable[tuple[str, Record]]) -> Iterator[tuple[Keys, dict[str, Any], Marks]]:
        """Encode texts and chats. Questions are passed on as they are, since they get distractors after the split."""
        report = self.report
        for where, given in tqdm(records, desc="Reading data", unit=" rows", disable=None, leave=False):
            report.rows += 1
            try:
                record, examples = self._encode(given)
            except (ValueError, DataError) as error:
                raise DataError(f"{where}: {str(error).removesuffix('.')}.") from error
            report.has_turns |= not isinstance(record, Text)
            if not any(any(example.supervised) for example in examples):
                report.nothing_to_learn += 1
                report.first_dropped = report.first_dropped or where
            elif any(len(example.ids) > self.settings.seq_len for example in examples):
                report.too_long += 1
                report.first_dropped = report.first_dropped or where
            elif isinstance(record, Question) and isinstance(given, Question):
                yield self._question_unit(given, record, examples[0])
            elif isinstance(record, Chat):
                key, marks = _key(examples[-1].ids), chat_marks(record)  # one key keeps a chat's answers on one side
                yield from ((Keys(key, key), vars(example), marks) for example in examples)
            else:
                for example in examples:
                    key = _key(example.ids)
                    yield Keys(key, key), vars(example), text_marks(self.encoder.decode(example.ids))

    def _question_unit(self, given: Question, row: Question, example: Example) -> tuple[Keys, dict[str, Any], Marks]:
        self.report.questions += 1
        self._answered += bool(row.answers)
        gold = [passage.text for passage in row.passages if passage.gold]
        is_final = len(gold) == len(row.passages) and not self.settings.distractors
        unit = asdict(row) | ({"example": vars(example)} if is_final else {})
        return Keys(_key(gold), _key([gold, row.question])), unit, question_marks(given, self.settings.prompt)

    def _encode(self, record: Record) -> tuple[Record, list[Example]]:
        if isinstance(record, Text):
            return record, list(self.encoder.text(record, self.settings.usual_len))
        if isinstance(record, Question):
            row, example = self._fit(record)
            return row, [example]
        examples: list[Example] = []
        for example in self.encoder.chat(record, self.report.account):  # from the last answer to the first
            examples.append(example)
            if len(example.ids) > self.settings.seq_len:
                break
        return record, examples[::-1]

    def _fit(self, row: Question) -> tuple[Question, Example]:
        """The row, with its gold passages cut if they are too long, and its example without distractors."""
        settings, report = self.settings, self.report
        limit = settings.usual_len if any(passage.page for passage in row.passages) else settings.seq_len

        def encode(row: Question) -> Example:
            gold = replace(row, passages=[passage for passage in row.passages if passage.gold])
            return self.encoder.question(gold, settings.prompt, limit, report.account)[0]

        size = sum(len(passage.text) for passage in row.passages if passage.gold)
        whole = encode(row) if size <= _MOST_CHARS * limit else None
        chars = min(settings.passage_chars(limit), size)
        while whole is None or len(whole.ids) > limit:
            if chars < _SHORTEST_EXCERPT or (cut := shortened(row, chars)) is None:
                break
            if len((example := encode(cut)).ids) <= limit:
                report.shortened += 1
                report.excerpt_chars = max(report.excerpt_chars, chars)
                report.needed_len = max(report.needed_len, limit)
                if row.answers and not any(contains_answer(passage.text, row.answers) for passage in cut.passages):
                    report.account.note("the answer is not in its long passage, which was cut by their common words")
                return cut, example
            chars = chars * 3 // 4
        return row, whole or encode(row)

    def finish(self, unit: dict[str, Any], pool: DistractorPool, held_out: bool) -> tuple[Example, Question | None]:
        report, settings = self.report, self.settings
        fitted: Question | None
        if "example" in unit:
            example, fitted = Example(**unit["example"]), _question(unit)
        elif "question" in unit:
            row = pool.add_to(_question(unit), settings.distractors) if settings.distractors else _question(unit)
            example, fitted = self.encoder.question(row, settings.prompt, settings.seq_len)
            report.cut += fitted != row
            report.short_of_distractors += len(row.passages) < len(unit["passages"]) + settings.distractors
        else:
            example, fitted = Example(**unit), None
        report.needed_len = max(report.needed_len, settings.seq_len if report.cut else len(example.ids))
        report.examples += 1
        report.held_out += held_out
        report.tokens += len(example.ids)
        report.supervised_tokens += sum(example.supervised)
        self._digest.update(json.dumps([held_out, example.ids, example.supervised]).encode())
        if len(report.previews) < _PREVIEWS:
            report.previews.append(self.encoder.decode_runs(example))
        return example, fitted

    def close(self) -> None:
        report = self.report
        if not report.rows:
            raise DataError(f"{report.source} has no rows{' to use' * bool(report.left_out)}.{report.left_out}")
        if not report.examples:
            report.refuse_losing_most(self.settings.seq_len)
        if report.questions and not self._answered:
            raise DataError(
                f"No question in {report.source} has an answer. Put the answers in a field named `answers`."
            )
        report.fingerprint = self._digest.hexdigest()
