"""Streams rows from a file, a folder or a Hub data set. Each comes with its place, for error messages."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from diffattn.data.account import Account
from diffattn.data.files import Rows, data_files, format_of, lines_of, open_bytes, open_text
from diffattn.data.forms import Reading, records_of
from diffattn.data.json_rows import json_rows
from diffattn.data.records import Record
from diffattn.data.splits import Purpose, split_for
from diffattn.data.tables import table_rows, workbook_rows
from diffattn.errors import DataError, NoSuchData

_TEXT_BLOCK_CHARS = 1_000_000
_HUB_DATA_SET = re.compile(r"([\w.-]+/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")


@dataclass(frozen=True)
class InMemory:
    """A `Dataset`, a `DatasetDict` or any other iterable of rows."""

    name: str
    rows: Any

    def __str__(self) -> str:
        return self.name


def as_source(given: Any, name: str) -> str | InMemory:
    return os.fspath(given) if isinstance(given, str | os.PathLike) else InMemory(name, given)


def read_records(
    source: str | InMemory, purpose: Purpose = "train", reading: Reading | None = None, account: Account | None = None
) -> Iterator[tuple[str, Record]]:
    """`source` is a path, or a Hub data set as `owner/name[:config[:split]]`. `purpose` picks the split."""
    reading = reading or Reading()
    account = account or Account()
    for where, row in _rows(source, purpose, reading, account):
        try:
            for record in records_of(where, row, reading, account):
                yield account.where, record
        except ValueError as error:
            raise DataError(f"{account.where}: {str(error).removesuffix('.')}.") from None


def _rows(source: str | InMemory, purpose: Purpose, reading: Reading, account: Account) -> Rows:
    if isinstance(source, InMemory):
        return _memory_rows(source, purpose, account)
    path = Path(source).expanduser()
    if os.path.exists(path):
        files = files_of(path, purpose, reading, account)
        return chain.from_iterable(_file_rows(file, reading, account) for file in files)
    on_hub = hub_name(source)
    if not on_hub:
        raise NoSuchData(f"There is no file or folder {source}. Check the path.")
    name, config, split = on_hub.groups()
    account.is_arrow = True
    return _hub_rows(name, config or None, split, purpose)


def files_of(path: Path, purpose: Purpose, reading: Reading, account: Account) -> list[Path]:
    return data_files(path, purpose, account, reading.documents.holds if reading.documents else None)


def hub_name(source: str) -> re.Match[str] | None:
    """The name, config and split, if the source can only be a Hub data set."""
    is_path = os.path.exists(source) or format_of(Path(source)) or source.startswith(".")
    return None if is_path else _HUB_DATA_SET.fullmatch(source)


def _memory_rows(source: InMemory, purpose: Purpose, account: Account) -> Rows:
    rows = source.rows
    if isinstance(rows, Mapping):
        rows = rows[split_for(purpose, list(rows), source.name)]
    if hasattr(rows, "iloc") or not isinstance(rows, Iterable):  # a DataFrame would yield the names of its columns
        raise DataError(f"Cannot read rows from a {type(rows).__name__}. Give a Dataset or a list of dicts.")
    account.is_arrow = hasattr(rows, "with_format")
    rows = rows.with_format(None) if hasattr(rows, "with_format") else rows
    for number, row in enumerate(rows, 1):
        yield f"{source}, row {number}", row


def _file_rows(path: Path, reading: Reading, account: Account) -> Rows:
    kind = format_of(path)
    reading.opened.add(path)
    account.is_arrow = kind in ("parquet", "arrow")
    if account.is_arrow:
        yield from _arrow_rows(path, kind)
    elif kind == "workbook":
        yield from workbook_rows(path, reading, account)
    else:
        with open_text(path, reading.encoding, account) as stream:
            if kind == "table":
                yield from table_rows(stream, path, reading, account)
            elif kind == "json":
                yield from json_rows(stream, path)
            else:
                yield from _text_rows(stream, path)


def _text_rows(stream: TextIO, path: Path) -> Rows:
    """Read a text file as one document. A very long one is passed on in blocks of whole lines."""
    block = io.StringIO()
    start = 1
    for number, line in enumerate(lines_of(stream, path), 1):
        if block.tell() and block.tell() + len(line) > _TEXT_BLOCK_CHARS:
            yield f"{path}, line {start}", block.getvalue()
            block = io.StringIO()
            start = number
        block.write(line)
    yield f"{path}, line {start}", block.getvalue().rstrip("\x1a").rstrip().lstrip("\n")


def _arrow_rows(path: Path, kind: Any) -> Rows:
    import pyarrow.parquet

    try:
        with open_bytes(path) as stream:
            if kind == "parquet":
                batches = pyarrow.parquet.ParquetFile(stream, pre_buffer=False).iter_batches(batch_size=64)
            else:  # as `save_to_disk` writes it
                batches = pyarrow.ipc.open_stream(stream)
            for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
                yield f"{path}, row {number}", row
    except (ValueError, OverflowError, pyarrow.ArrowException) as error:
        raise DataError(f"Cannot read {path} as {kind.title()}: {error}") from error


def _hub_rows(name: str, config: str | None, split: str | None, purpose: Purpose) -> Rows:
    import datasets  # not at the top: files and generated examples work without it

    try:
        rows = datasets.load_dataset(name, config, split=split, streaming=True)
        if split is None:  # a data set that was uploaded without splits has the one that is called train
            rows = rows["train" if list(rows) == ["train"] else split_for(purpose, list(rows), name)]
        for number, row in enumerate(rows, 1):
            yield f"{name}, row {number}", row
    except DataError as error:
        raise DataError(f"{error} Name it as in {name}:{config or ''}:SPLIT.") from None
    except Exception as error:  # the network, the Hub and every format's reader raise their own
        raise NoSuchData(
            f"There is no file or folder {name}, and it could not be read as a Hub data set: "
            f"{' '.join(str(error).split())} "
            "Write a data set as owner/name[:config[:split]]; for a private one, log in with `hf auth login`."
        ) from error
