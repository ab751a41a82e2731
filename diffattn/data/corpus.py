"""From a source of records to packed training and held-out sequences, with an account of every row."""

import hashlib
import json
import math
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from diffattn.data.distractors import DistractorPool
from diffattn.data.encoding import Encoder, Example
from diffattn.data.forms import Chat, Passage, Question, Record, Text
from diffattn.data.packing import Packs, PackWriter
from diffattn.errors import DataError

HELD_OUT_SHARE = 0.05
_PREVIEWS = 3


@dataclass(frozen=True)
class CorpusSettings:
    seq_len: int
    prompt: str
    distractors: int
    pack: bool
    seed: int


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


@dataclass(frozen=True)
class Corpus:
    train: Packs
    held_out: Packs
    report: DataReport


def build_corpus(
    name: str,
    records: Iterable[tuple[str, Record]],
    encoder: Encoder,
    settings: CorpusSettings,
    folder: Path,
    most_held_out: int,
) -> Corpus:
    """Read `records` once, and write their sequences into `folder`.

    Examples are held out by a hash of their content, so that copies land on one side. Questions are hashed by their
    gold passage, and take distractors only from their own side.
    """
    folder.mkdir()
    builder = _Builder(DataReport(name), encoder, settings)
    with tempfile.TemporaryFile("w+", encoding="utf-8", dir=folder) as spool:
        smallest: Counter[str] = Counter()
        count = 0
        for key, unit in builder.units(records):
            spool.write(json.dumps([key, unit]) + "\n")
            smallest[key] += 1
            count += 1
            if len(smallest) > 2 * most_held_out + 2:
                smallest = Counter(dict(sorted(smallest.items())[: most_held_out + 1]))
        held_out = _first_keys(smallest, min(most_held_out, math.ceil(HELD_OUT_SHARE * count)))

        def replay() -> Iterator[tuple[bool, dict[str, Any]]]:
            spool.seek(0)
            return ((key in held_out, unit) for key, unit in map(json.loads, spool))

        pools = [DistractorPool(settings.seed), DistractorPool(settings.seed)]
        for side, unit in replay() if settings.distractors else ():
            if "question" in unit:
                pools[side].offer(_question(unit))
        paths = [folder / "train.tokens", folder / "held_out.tokens"]
        with (
            PackWriter(paths[0], settings.seq_len, settings.pack) as train,
            PackWriter(paths[1], settings.seq_len, settings.pack) as rest,
        ):
            for side, unit in replay():
                (rest if side else train).add(builder.finish(unit, pools[side], side))
    return Corpus(Packs(paths[0]), Packs(paths[1]), builder.close())


def _first_keys(counts: Counter[str], quota: int) -> set[str]:
    """As many as it takes to reach `quota` examples, and never all."""
    chosen = set()
    for key in sorted(counts)[:-1]:
        if quota > 0:
            chosen.add(key)
            quota -= counts[key]
    return chosen


def _question(unit: dict[str, Any]) -> Question:
    return replace(Question(**unit), passages=[Passage(**passage) for passage in unit["passages"]])


def _key(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


class _Builder:
    def __init__(self, report: DataReport, encoder: Encoder, settings: CorpusSettings) -> None:
        self.report, self.encoder, self.settings = report, encoder, settings
        self._digest = hashlib.sha256()
        self._questions = self._answered = 0

    def units(self, records: Iterable[tuple[str, Record]]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Texts and chats as finished examples. Questions as they are, since their distractors come after the split."""
        for where, record in tqdm(records, desc="Reading data", unit=" rows", disable=None, leave=False):
            self.report.rows += 1
            try:
                examples = self._encode(record)
            except ValueError as error:
                raise DataError(f"{where}: {error}") from error
            if not any(any(example.supervised) for example in examples):
                self.report.nothing_to_learn += 1
            elif len(examples[0].ids) > self.settings.seq_len:
                self.report.too_long += 1
            elif isinstance(record, Question):
                self._questions += 1
                self._answered += bool(record.answers)
                yield _key([passage.text for passage in record.passages if passage.gold]), asdict(record)
                continue
            else:
                yield from ((_key(example.ids), vars(example)) for example in examples)
                continue
            self.report.first_dropped = self.report.first_dropped or where

    def _encode(self, record: Record) -> list[Example]:
        if isinstance(record, Text):
            return self.encoder.text(record, self.settings.seq_len)
        if isinstance(record, Chat):
            return [self.encoder.chat(record)]
        shortest = replace(record, passages=[passage for passage in record.passages if passage.gold])
        return [self.encoder.question(shortest, self.settings.prompt, self.settings.seq_len)[0]]

    def finish(self, unit: dict[str, Any], pool: DistractorPool, held_out: bool) -> Example:
        report, settings = self.report, self.settings
        if "question" in unit:
            row = pool.add_to(_question(unit), settings.distractors) if settings.distractors else _question(unit)
            example, cut = self.encoder.question(row, settings.prompt, settings.seq_len)
            report.cut += cut
        else:
            example = Example(**unit)
        report.examples += 1
        report.held_out += held_out
        report.tokens += len(example.ids)
        report.supervised_tokens += sum(example.supervised)
        self._digest.update(json.dumps([held_out, example.ids, example.supervised]).encode())
        if len(report.previews) < _PREVIEWS:
            report.previews.append(self.encoder.decode_runs(example))
        return example

    def close(self) -> DataReport:
        report = self.report
        if not report.rows:
            raise DataError(f"{report.source} has no rows.")
        if not report.examples:
            cure = "Raise --seq-len." if report.too_long else "Each chat needs an assistant turn with content."
            raise DataError(
                f"No row of {report.source} is usable: {report.too_long} are longer than {self.settings.seq_len} "
                "tokens "
                f"and {report.nothing_to_learn} have nothing to learn from (first at {report.first_dropped}). {cure}"
            )
        if self._questions and not self._answered:
            raise DataError(
                f"No question in {report.source} has an answer. Put the answers in a field named `answers`."
            )
        report.fingerprint = self._digest.hexdigest()
        return report
