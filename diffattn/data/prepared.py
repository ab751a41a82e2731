"""A folder of tokens, which is a step of a run. Its index says what they were made from."""

import shutil
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from diffattn.core.stamps import file_digest
from diffattn.core.typed_json import from_json, to_json
from diffattn.data.answer_forms import AnswerForms
from diffattn.data.held_out import HeldOutData, unseen
from diffattn.data.overlap import TrainedOn
from diffattn.data.packing import Packs
from diffattn.data.report import DataReport
from diffattn.data.sources import GENERATED, Version
from diffattn.errors import CheckpointError
from diffattn.runs.disk import link, replace_object
from diffattn.runs.store import Run, Step
from diffattn.weights.json_files import read_object, write_object
from diffattn.weights.side_files import TRAINED_ON_FILE

INDEX_FILE = "data.json"


@dataclass(frozen=True)
class DataSettings:
    """Those that decide the tokens."""

    seq_len: int  # the most that an example may have
    pack_len: int
    pack: bool
    prompt: str
    distractors: int
    seed: int
    max_rows: int | None
    held_out_examples: int
    tokens: int | None = None  # if a run needs no more than these
    vocab_size: int | None = None  # of a tokenizer that is made from the data
    generated: int | None = None  # the sequences that a run without data takes


@dataclass(frozen=True)
class Index:
    settings: DataSettings
    tokenizer: str | None  # a hash of its files, unless it was made from the data
    manner: str  # see `Sources`
    names: str  # a hash of the sources' names
    versions: list[list[Version] | None]  # for each source, and last for the pages of `--documents`
    chars: int  # at the start of the data, by which `pack_len` is fitted
    sources: int  # for training. One more report is that of `--eval-data`.
    weights: list[float] | None
    end_token: int | None  # which ends the assistant's turn, if the data has turns
    reports: list[DataReport]
    files: dict[str, str]  # the others in the folder, with their hashes
    stops: list[int] | None = None  # the tokens after which each source was left, if not as `settings` say


@dataclass(frozen=True)
class Prepared:
    folder: Path
    index: Index

    @classmethod
    def at(cls, folder: Path) -> "Prepared | None":
        try:
            return cls(folder, from_json(Index, read_object(folder / INDEX_FILE)))
        except (CheckpointError, AttributeError, TypeError):
            return None

    def damaged(self) -> list[Path]:
        """A copy to another machine may have been cut short, and a disk may have failed."""
        paths = {self.folder / name: digest for name, digest in self.index.files.items()}
        return [path for path, digest in paths.items() if not path.is_file() or file_digest(path) != digest]

    def keep(self, run: Run, step: Step) -> "Prepared":
        """Make it the result of its step."""
        folder, is_done = run.folder(step), run.is_done(step)

        def store() -> None:
            there = Prepared.at(folder) if is_done else None
            if there and there.index.files == self.index.files and (self.folder == folder or not there.damaged()):
                return replace_object(folder / INDEX_FILE, to_json(self.index), run.scratch)  # its stamps may be new
            with run.writing(step, {}) as staged:
                for name in self.index.files:
                    link(self.folder / name, staged / name)
                write_object(staged / INDEX_FILE, to_json(self.index))
            if self.folder.is_relative_to(run.scratch):
                shutil.rmtree(self.folder)

        run.ranks.first(store)
        return replace(self, folder=folder)

    @property
    def reports(self) -> list[DataReport]:
        return self.index.reports

    @property
    def train(self) -> list[Packs]:
        return [Packs(self.folder / f"train-{number}.tokens") for number in range(self.index.sources)]

    @property
    def trained_on(self) -> TrainedOn:
        return TrainedOn([self.folder / TRAINED_ON_FILE])

    @property
    def has_eval_data(self) -> bool:
        return len(self.reports) > self.index.sources

    @property
    def held_out_forms(self) -> AnswerForms:
        """Of all the rows from which the held-out ones were drawn."""
        reports = self.reports[-1:] if self.has_eval_data else self.reports
        return AnswerForms.of_all(report.forms for report in reports if report.source != GENERATED)

    @property
    def is_generated(self) -> bool:
        return self.reports[0].source == GENERATED

    @property
    def sequences(self) -> int:
        return sum(map(len, self.train))

    @property
    def _shares(self) -> list[float]:
        return self.index.weights or [len(packs) for packs in self.train]

    @property
    def tokens_per_sequence(self) -> float:
        return fmean([packs.lengths.mean() for packs in self.train], self._shares)

    @property
    def tokens_per_example(self) -> float:
        reports = self.reports[: self.index.sources]
        return sum(report.tokens for report in reports) / sum(report.examples for report in reports)

    def passes(self, sequences: int) -> float:
        """How often a run of this length goes through the source that it repeats most."""
        shares = self._shares
        return max(sequences * own / sum(shares) / len(packs) for own, packs in zip(shares, self.train, strict=True))

    def some_texts(self, tokenizer: Any, most: int) -> list[str]:
        examples = chain.from_iterable(islice(packs.examples(), most // self.index.sources) for packs in self.train)
        return [tokenizer.decode(example.ids, clean_up_tokenization_spaces=False) for example in examples]

    def held_out(self, also_trained_on: TrainedOn, scratch: Path) -> HeldOutData:
        """Packed in `scratch`, without those that a model has seen, or will see, in other data."""
        settings, found, overlaps = self.index.settings, HeldOutData(), []
        for number, report in enumerate(self.reports):
            lines = (self.folder / f"held_out-{number}.jsonl").read_text("utf-8").splitlines()
            rows, before = unseen(lines, also_trained_on), found.count
            found = found.with_rows(rows, scratch / f"{number}.tokens", settings.pack_len, settings.pack)
            overlaps.append(report.overlap + len(lines) - (found.count - before))
        return replace(found, overlaps=overlaps)
