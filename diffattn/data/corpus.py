"""From a source of records to packed training and held-out sequences."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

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
from diffattn.data.report import DataReport
from diffattn.data.spool import Spool
from diffattn.errors import DataError

PAGE_DISTRACTORS = 3
_PREVIEWS = 3
_MOST_QUESTIONS = 1000
_USUAL_CHARS_PER_TOKEN = 3
_MOST_CHARS_PER_TOKEN = 40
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
        room = max(_USUAL_CHARS_PER_TOKEN * tokens - len(self.prompt), tokens)
        return room // (1 + min(self.distractors, PAGE_DISTRACTORS))


@dataclass(frozen=True)
class Corpus:
    folder: Path
    settings: CorpusSettings
    report: DataReport
    questions: dict[tuple[int, ...], Question] = field(default_factory=dict)  # `held_out` fills these in

    @property
    def train(self) -> Packs:
        return Packs(self.folder / "train.tokens")

    @property
    def trained_on(self) -> TrainedOn:
        return TrainedOn([self.folder / "train.hashes"])

    def held_out(self, trained_on: TrainedOn) -> Packs:
        """Pack the held-out examples, and count those left out because they are in `trained_on`."""
        path = self.folder / "held_out.tokens"
        self.report.overlap = 0
        with (
            (self.folder / "held_out.jsonl").open(encoding="utf-8") as lines,
            PackWriter(path, self.settings.usual_len, self.settings.pack) as packs,
        ):
            marked = ((draft, Marks(**draft["marks"])) for draft in map(json.loads, lines))
            for draft, is_trained_on in trained_on.sift(marked):
                if is_trained_on:
                    self.report.overlap += 1
                    continue
                packs.add(Example(**draft["example"]))
                if draft["question"] and len(self.questions) < _MOST_QUESTIONS:
                    passages = [Passage(**passage) for passage in draft["question"].pop("passages")]
                    self.questions[tuple(draft["example"]["ids"])] = Question(passages=passages, **draft["question"])
        return Packs(path)


@dataclass(frozen=True)
class _Draft:
    """An example before the split. A question that may gain or lose distractors is encoded only after it."""

    keys: Keys
    marks: Marks
    example: Example | None
    question: Question | None = None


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

    With `only_scored`, none is for training. `account` is the one that the reader of `records` writes in. Reading stops
    once there are `most_tokens`.
    """
    folder.mkdir()
    corpus = Corpus(folder, settings, DataReport(name, account=account or Account()))
    builder = _Builder(corpus.report, encoder, settings)
    choice = HeldOutChoice(most_held_out)
    with (
        closing(Spool[_Draft](folder)) as drafts,
        PackWriter(corpus.train.path, settings.usual_len, settings.pack) as train,
        corpus.trained_on.files[0].open("wb") as hashes,
        (folder / "held_out.jsonl").open("w", encoding="utf-8") as scored,
    ):
        tokens = 0
        for draft in builder.drafts(records):
            drafts.append(draft)
            choice.add(draft.keys)
            tokens += len(draft.example.ids) if draft.example else 0
            if tokens >= most_tokens:
                break

        chosen = choice.chosen()
        pools = _distractor_pools(drafts, chosen, settings)
        for draft in drafts:
            is_held_out = draft.keys.are_in(chosen)
            example, question = builder.finish(draft, pools[is_held_out], is_held_out)
            if is_held_out or only_scored:
                line = {"example": vars(example), "question": question and asdict(question), "marks": vars(draft.marks)}
                scored.write(json.dumps(line) + "\n")
            else:
                train.add(example)
                hashes.write(np.array(draft.marks.leaves, HASH_TYPE).tobytes())
    builder.close()
    return corpus


def _distractor_pools(drafts: Spool[_Draft], chosen: set[str], settings: CorpusSettings) -> dict[bool, DistractorPool]:
    """By whether a question is held out, since it takes distractors only from its own side of the split."""
    if not settings.distractors:
        return dict.fromkeys((False, True), DistractorPool(settings.seed))
    chars = settings.passage_chars(settings.usual_len)
    pages = settings.documents
    pools = {side: DistractorPool(settings.seed, pages.pieces(chars) if pages else ()) for side in (False, True)}
    for draft in drafts:
        if draft.question:
            pools[draft.keys.are_in(chosen)].offer(draft.question)
    return pools


class _Builder:
    """Turns records into drafts and drafts into examples, and counts both in the report."""

    def __init__(self, report: DataReport, encoder: Encoder, settings: CorpusSettings) -> None:
        self.report = report
        self.encoder = encoder
        self.settings = settings
        self._digest = hashlib.sha256()
        self._has_answers = False

    def drafts(self, records: Iterable[tuple[str, Record]]) -> Iterator[_Draft]:
        for where, record in tqdm(records, desc="Reading data", unit=" rows", disable=None, leave=False):
            self.report.rows += 1
            self.report.has_turns |= not isinstance(record, Text)
            try:
                if isinstance(record, Text):
                    yield from self._text_drafts(where, record)
                elif isinstance(record, Chat):
                    yield from self._chat_drafts(where, record)
                else:
                    yield from self._question_drafts(where, record)
            except (ValueError, DataError) as error:
                raise DataError(f"{where}: {str(error).removesuffix('.')}.") from error

    def _keeps(self, where: str, examples: list[Example]) -> bool:
        """Whether a row's examples can be used. If not, the row is counted as dropped."""
        if not any(any(example.supervised) for example in examples):
            self.report.nothing_to_learn += 1
        elif any(len(example.ids) > self.settings.seq_len for example in examples):
            self.report.too_long += 1
        else:
            return True
        self.report.first_dropped = self.report.first_dropped or where
        return False

    def _text_drafts(self, where: str, text: Text) -> Iterator[_Draft]:
        examples = list(self.encoder.text(text, self.settings.usual_len))
        if self._keeps(where, examples):
            for example in examples:
                yield _Draft(Keys.of(example.ids), text_marks(self.encoder.decode(example.ids)), example)

    def _chat_drafts(self, where: str, chat: Chat) -> Iterator[_Draft]:
        examples = []
        for example in self.encoder.chat(chat, self.report.account):  # from the last answer to the first
            examples.append(example)
            if len(example.ids) > self.settings.seq_len:
                break
        if self._keeps(where, examples):
            keys = Keys.of(examples[0].ids)  # The same keys keep all of a chat's answers on one side.
            marks = chat_marks(chat)
            for example in reversed(examples):
                yield _Draft(keys, marks, example)

    def _question_drafts(self, where: str, given: Question) -> Iterator[_Draft]:
        row, example = self._fit(given)
        if self._keeps(where, [example]):
            self.report.questions += 1
            self._has_answers |= bool(row.answers)
            gold = [passage.text for passage in row.gold]
            keys = Keys.of([gold, row.question], group=gold)
            is_final = len(gold) == len(row.passages) and not self.settings.distractors
            yield _Draft(keys, question_marks(given, self.settings.prompt), example if is_final else None, row)

    def _fit(self, row: Question) -> tuple[Question, Example]:
        """The row, with its gold passages cut if they are too long, and its example without distractors."""
        settings, report = self.settings, self.report
        limit = settings.usual_len if any(passage.page for passage in row.passages) else settings.seq_len

        def encode(row: Question) -> Example:
            return self.encoder.question(replace(row, passages=row.gold), settings.prompt, limit, report.account)[0]

        size = sum(len(passage.text) for passage in row.gold)
        whole = encode(row) if size <= _MOST_CHARS_PER_TOKEN * limit else None
        if whole and len(whole.ids) <= limit:
            return row, whole
        chars = min(settings.passage_chars(limit), size)
        while chars >= _SHORTEST_EXCERPT and (cut := shortened(row, chars)):
            example = encode(cut)
            if len(example.ids) <= limit:
                report.shortened += 1
                report.excerpt_chars = max(report.excerpt_chars, chars)
                report.needed_len = max(report.needed_len, limit)
                if row.answers and not any(contains_answer(passage.text, row.answers) for passage in cut.passages):
                    report.account.note("the answer is not in its long passage, which was cut by their common words")
                return cut, example
            chars = chars * 3 // 4
        return row, whole or encode(row)

    def finish(self, draft: _Draft, pool: DistractorPool, is_held_out: bool) -> tuple[Example, Question | None]:
        settings, report = self.settings, self.report
        example, question = draft.example, draft.question
        if example is None:
            assert question is not None
            wanted = len(question.passages) + settings.distractors
            row = pool.add_to(question, settings.distractors) if settings.distractors else question
            example, question = self.encoder.question(row, settings.prompt, settings.seq_len)
            report.cut += question != row
            report.short_of_distractors += len(row.passages) < wanted
        report.needed_len = max(report.needed_len, settings.seq_len if report.cut else len(example.ids))
        report.examples += 1
        report.held_out += is_held_out
        report.tokens += len(example.ids)
        report.supervised_tokens += sum(example.supervised)
        self._digest.update(json.dumps([is_held_out, example.ids, example.supervised]).encode())
        if len(report.previews) < _PREVIEWS:
            report.previews.append(self.encoder.decode_runs(example))
        return example, question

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
