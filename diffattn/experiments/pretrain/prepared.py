"""The tokenizer and the tokens that all the runs share. They are kept, so that a rerun need not read the data."""

import hashlib
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from diffattn.data.account import Account
from diffattn.data.files import data_files
from diffattn.data.forms import Reading
from diffattn.data.overlap import TrainedOn
from diffattn.data.packing import Packs
from diffattn.data.readers import read_records
from diffattn.data.records import Record
from diffattn.data.report import DataReport
from diffattn.data.splits import Purpose
from diffattn.errors import DataError, NoSuchData
from diffattn.experiments.experiment import write_halves
from diffattn.finetuning.inputs import Inputs, Source, split_weights
from diffattn.finetuning.planning import data_names, data_of
from diffattn.runs.fingerprints import digest_of
from diffattn.weights.json_files import read_object, write_object
from diffattn.weights.location import locate
from diffattn.weights.recipe import Recipe
from diffattn.weights.record import read_record
from diffattn.weights.side_files import TRAINED_ON_FILE, load_tokenizer
from diffattn_settings.commands import Training

logger = logging.getLogger(__name__)

_INDEX = "data.json"
_REPORTED = ("rows", "examples", "held_out", "tokens", "supervised_tokens", "fingerprint", "overlap", "questions")
_ROWS_COMPARED = 1000
_CHARS_COMPARED = 1_000_000


def records_of(source: Source, options: Training, purpose: Purpose = "train") -> Iterator[Record]:
    return (record for _, record in read_records(source, purpose, Reading.of(options)))


def glance(options: Training, prepared: Path) -> list[Any]:
    """Tells one run's data from another's without reading it all: by each source's first rows, and its size on disk.

    Data that is not on this machine is taken to be as it was, if it has been prepared under the same names.
    """
    given, held_out = data_of(options)
    sources, weights = split_weights(given)
    try:
        found = [_glance_at(source, "train", options) for source in sources]
        if held_out is not None:
            found.append(_glance_at(held_out, "validation", options))
    except NoSuchData as error:
        record = read_record(prepared)
        if "data" not in record.get("inputs", {}):
            raise
        if record.get("names", names_digest(options)) != names_digest(options):
            raise NoSuchData(f"{error} To go on from {prepared}, name the data as you did to prepare it.") from None
        logger.info("The raw data is not here, so the run goes on from %s.", prepared)
        return record["inputs"]["data"][:2]
    return [found, weights]


def names_digest(options: Training) -> str:
    return digest_of(data_names(options))


def _glance_at(source: Source, purpose: Purpose, options: Training) -> list[Any]:
    digest = hashlib.sha256()
    chars = 0
    for text in map(ascii, islice(records_of(source, options, purpose), _ROWS_COMPARED)):
        digest.update(text.encode())
        chars += len(text)
        if chars > _CHARS_COMPARED:
            break
    path = Path(str(source)).expanduser()
    files = data_files(path, purpose, Account(), None) if isinstance(source, str) and os.path.exists(path) else []
    return [digest.hexdigest(), sum(file.stat().st_size for file in files)]


@dataclass(frozen=True)
class Prepared:
    folder: Path

    @cached_property
    def _index(self) -> dict[str, Any]:
        return read_object(self.folder / _INDEX)

    def require_whole(self) -> None:
        """A copy to another machine may have been cut short."""
        all_packs = [*self.inputs.train, *self.inputs.held_out, self.test]
        damaged = [packs.path.name for packs in all_packs if not packs.is_whole()]
        damaged += [name for name in read_record(self.folder)["files"] if not (self.folder / name).is_file()]
        hashes = self.folder / TRAINED_ON_FILE
        if hashes.is_file() and self._index.get("hashed_bytes") not in (None, hashes.stat().st_size):
            damaged.append(hashes.name)
        if damaged:
            raise DataError(
                f"{self.folder / damaged[0]} is incomplete. Copy the folder {self.folder.name} again, "
                "or delete it to have the data prepared again."
            )

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(locate(self.folder), PreTrainedConfig())

    @cached_property
    def inputs(self) -> Inputs:
        """With the validation half as the held-out data."""
        index = self._index
        train = [Packs(self.folder / f"train-{number}.tokens") for number in range(index["sources"])]
        reports = [DataReport(f"source {number}", **report) for number, report in enumerate(index["reports"], 1)]
        validation = Packs(self.folder / "validation.tokens")
        hashes = TrainedOn([self.folder / TRAINED_ON_FILE])
        return Inputs(train, index["weights"], [validation], reports, hashes, index["validation"], index["end"], {})

    @property
    def test(self) -> Packs:
        return Packs(self.folder / "test.tokens")

    def passes(self, sequences: int) -> float:
        """How often a run of this length goes through the source that it repeats most."""
        train, shares = self.inputs.train, self.inputs.shares
        return max(sequences * share / sum(shares) / len(packs) for share, packs in zip(shares, train, strict=True))


def write_prepared(inputs: Inputs, tokenizer: Any, recipe: Recipe, folder: Path) -> None:
    """The files of `inputs` are moved."""
    validation, _ = write_halves(inputs.held_out_examples(), recipe, folder)
    for number, packs in enumerate(inputs.train):
        for suffix in (".tokens", ".ends"):
            packs.path.with_suffix(suffix).rename(folder / f"train-{number}{suffix}")
    inputs.trained_on.save(folder / TRAINED_ON_FILE)
    tokenizer.save_pretrained(folder)
    reports = [{key: getattr(report, key) for key in _REPORTED} for report in inputs.reports]
    counts = {"sources": len(inputs.train), "validation": sum(1 for _ in validation.examples())}
    counts["hashed_bytes"] = (folder / TRAINED_ON_FILE).stat().st_size
    write_object(folder / _INDEX, {**counts, "weights": inputs.weights, "end": inputs.end_token, "reports": reports})
