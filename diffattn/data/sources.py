"""The data that a command was given, and whether it is still what an earlier run has read."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from diffattn.core.stamps import file_digest, stamp_of
from diffattn.data.account import Account
from diffattn.data.forms import Reading
from diffattn.data.readers import InMemory, as_source, files_of, hub_name
from diffattn.data.splits import Purpose
from diffattn.errors import DataError, NoSuchData, SettingsError
from diffattn.runs.fingerprints import digest_of
from diffattn_settings.commands import Training

Source = str | InMemory
GENERATED = "generated retrieval examples"


@dataclass(frozen=True)
class Version:
    """Of a file, or of a Hub data set, whose commit is both its stamp and its digest."""

    name: str
    stamp: str | None
    digest: str | None = None  # A run that needs only the start of a corpus neither opens nor hashes the other files.


Found = list[tuple[Path | None, Version]] | None  # of one source. `None` if nothing short of reading it would tell.


@dataclass(frozen=True)
class Sources:
    options: Training

    @cached_property
    def _given(self) -> list[Source]:
        """A list of dicts is one source."""
        data = [] if self.options.data is None else self.options.data
        if isinstance(data, list | tuple | set) and not any(map(_is_row, data)):
            return [as_source(given, f"data[{index}]") for index, given in enumerate(data)]
        return [as_source(data, "data")]

    @property
    def training(self) -> list[Source]:
        return split_weights(self._given)[0]

    @property
    def weights(self) -> list[float] | None:
        return split_weights(self._given)[1]

    @property
    def held_out(self) -> Source | None:
        return None if self.options.eval_data is None else as_source(self.options.eval_data, "eval_data")

    @property
    def with_purposes(self) -> list[tuple[Source, Purpose]]:
        held_out: list[tuple[Source, Purpose]] = [(self.held_out, "validation")] if self.held_out else []
        return [*((source, "train") for source in self.training), *held_out]

    @cached_property
    def reading(self) -> Reading:
        return Reading.of(self.options)

    @property
    def names(self) -> tuple[list[str], str | None]:
        """As they were given. Rows that were given in Python have a name that no file has."""
        return list(map(str, self._given)), None if self.held_out is None else str(self.held_out)

    @property
    def short_names(self) -> list[str]:
        return list(map(short_name, self.training)) or [GENERATED]

    @property
    def manner(self) -> str:
        """A hash of how they are read and mixed."""
        options = self.options
        purposes = [purpose for _, purpose in self.with_purposes]
        columns = Reading.columns_of(options)
        return digest_of([purposes, self.weights, columns, options.encoding, options.documents is not None])

    def look(self) -> list[Found]:
        """For each source, and last for the pages of `--documents`. No data file is opened."""
        try:
            pages = self.reading.documents
        except NoSuchData:
            return [None] * (len(self.with_purposes) + 1)
        of_pages = _stamped(pages.files if pages else [], pages.folder if pages else Path())
        return [*(self._look_at(*given) for given in self.with_purposes), of_pages]

    def _look_at(self, source: Source, purpose: Purpose) -> Found:
        if isinstance(source, InMemory):
            return None
        if on_hub := hub_name(source):
            try:
                commit = HfApi().dataset_info(on_hub[1], timeout=10).sha
            except Exception:  # reading it will name the fault
                return None
            return [(None, Version(source, commit, commit))]
        path = Path(source).expanduser()
        files = files_of(path, purpose, self.reading, Account()) if os.path.exists(path) else []
        is_lasting = files and all(map(os.path.isfile, files))  # not a pipe
        return _stamped(files, path if path.is_dir() else path.parent) if is_lasting else None

    def as_read(self, before: Sequence[Found]) -> list[list[Version] | None]:
        """The versions that have just been read, given what `look` found beforehand."""
        opened = self.reading.opened.union(self.reading.documents.files if self.reading.documents else ())
        versions = [None if found is None else list(_with_digests(found, opened)) for found in before]
        names = [*(str(source) for source, _ in self.with_purposes), str(self.options.documents)]
        for name, then, now in zip(names, before, self.look(), strict=True):
            if then is not None and now != then and (now or not hub_name(name)):
                raise DataError(f"The data in {name} changed while it was read. Run the command again.")
        return versions


def short_name(source: Source) -> str:
    """Without its folder, since results get shared."""
    return str(source) if hub_name(str(source)) else Path(str(source)).name


def still_same(saved: list[Version] | None, found: Found) -> list[Version] | None:
    """The versions with today's stamps, or `None` if they differ. Only a file that was touched is read."""
    if saved is None or found is None or [one.name for one in saved] != [one.name for _, one in found]:
        return None
    for then, (path, now) in zip(saved, found, strict=True):
        if then.stamp != now.stamp and then.digest and then.digest != (_digest(path) if path else now.digest):
            return None
    return [replace(then, stamp=now.stamp) for then, (_, now) in zip(saved, found, strict=True)]


def _stamped(files: list[Path], folder: Path) -> Found:
    return [(file, Version(file.relative_to(folder).as_posix(), stamp_of(file))) for file in files]


def _with_digests(found: list[tuple[Path | None, Version]], opened: set[Path]) -> Iterator[Version]:
    for path, version in found:
        yield replace(version, digest=_digest(path)) if path and path in opened else version


def _digest(path: Path) -> str:
    try:
        return file_digest(path)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error


def _is_row(item: Any) -> bool:
    return isinstance(item, Mapping) and not hasattr(item, "with_format")  # a `DatasetDict` has that


def split_weights(data: Sequence[Source]) -> tuple[list[Source], list[float] | None]:
    """Parse each `SOURCE=WEIGHT`. If only some sources have a weight, the others get 1."""
    sources = []
    weights = []
    for entry in data:
        source, _, text = str(entry).rpartition("=")
        try:
            weight = None if os.path.exists(str(entry)) or not source else float(text)
        except ValueError:
            weight = None
        if weight is not None and not 0 < weight < math.inf:
            raise SettingsError(f"The weight in --data {entry} must be a number above 0.")
        sources.append(entry if weight is None else source)
        weights.append(weight)
    if not any(weights):
        return sources, None
    return sources, [weight or 1.0 for weight in weights]
