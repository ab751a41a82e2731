"""Streams rows from a file, a folder or a Hub data set. Each comes with its place, for error messages."""

import csv
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from diffattn.data.files import MAX_ROW_CHARS, data_files, format_of, lines_of, open_text, too_large
from diffattn.data.forms import EXPECTED_FIELDS, Record, form_of, normal_key, records_of
from diffattn.data.json_rows import json_rows
from diffattn.data.splits import Purpose, split_for
from diffattn.errors import DataError
from diffattn.limits import check_nesting

Rows = Iterator[tuple[str, Any]]

_TEXT_BLOCK_CHARS = 1_000_000
_LINES_ABOVE_HEADER = 50
_HUB_DATA_SET = re.compile(r"([\w.-]+/[\w.-]+)(?::([\w.-]*))?(?::([\w.-]+))?")


@dataclass(frozen=True)
class InMemory:
    """A `Dataset`, a `DatasetDict` or any other iterable of rows."""

    name: str
    rows: Any

    def __str__(self) -> str:
        return self.name


def read_records(source: str | InMemory, purpose: Purpose | None = None) -> Iterator[tuple[str, Record]]:
    """`source` is a path, or a Hub data set as `owner/name[:config[:split]]`. `purpose` picks a folder's split."""
    if isinstance(source, InMemory):
        rows = chain(_memory_rows(source, purpose))
    elif os.path.exists(path := Path(source).expanduser()):
        rows = chain.from_iterable(_file_rows(file) for file in data_files(path, purpose))
    elif format_of(path) is None and not source.startswith(".") and (hub := _HUB_DATA_SET.fullmatch(source)):
        rows = chain(_hub_rows(hub[1], hub[2] or None, hub[3] or "train"))
    else:
        raise DataError(f"There is no file or folder {source}. Check the path.")
    for where, row in rows:
        try:
            check_nesting(row)
            for record in records_of(row):
                yield where, record
        except ValueError as error:
            raise DataError(f"{where}: {str(error).removesuffix('.')}.") from None


def _memory_rows(source: InMemory, purpose: Purpose | None) -> Rows:
    rows = source.rows
    if isinstance(rows, Mapping):
        rows = rows[split_for(purpose or "train", list(rows), source.name)]
    if hasattr(rows, "iloc") or not isinstance(rows, Iterable):  # a DataFrame would yield the names of its columns
        raise DataError(f"Cannot read rows from a {type(rows).__name__}. Give a Dataset or a list of dicts.")
    rows = rows.with_format(None) if hasattr(rows, "with_format") else rows
    for number, row in enumerate(rows, 1):
        yield f"{source}, row {number}", row


def _file_rows(path: Path) -> Rows:
    kind = format_of(path)
    if kind == "parquet":
        yield from _parquet_rows(path)
        return
    with open_text(path) as stream:
        yield from {"text": _text_rows, "json": json_rows, "table": _table_rows}[str(kind)](stream, path)


def _text_rows(stream: TextIO, path: Path) -> Rows:
    """Read a text file as one document. A very long one is passed on in blocks of whole lines."""
    block: list[str] = []
    size, start = 0, 1
    for number, line in enumerate(lines_of(stream, path), 1):
        if size + len(line) > _TEXT_BLOCK_CHARS and block:
            yield f"{path}, line {start}", {"text": "".join(block)}
            block, size, start = [], 0, number
        block.append(line)
        size += len(line)
    yield f"{path}, line {start}", {"text": "".join(block).rstrip("\x1a").rstrip().lstrip("\n")}


def _table_rows(stream: TextIO, path: Path) -> Rows:
    lines = lines_of(stream, path)
    top = list(islice(lines, _LINES_ABOVE_HEADER))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    skipped, delimiter, header = _find_header(top, path)
    reader = csv.reader(chain(top[skipped:], lines), delimiter=delimiter, strict=True)
    start = skipped + 1
    try:
        for cells in reader:
            where, start = f"{path}, line {start}", skipped + reader.line_num + 1
            if not any(cell.strip(" \t\x1a") for cell in cells) or [normal_key(cell) for cell in cells] == header:
                continue  # an empty row, or the header again where files were joined
            if any(cell.strip() for cell in cells[len(header) :]) or any(header[len(cells) :]):
                raise DataError(
                    f"{where}: {len(cells)} cells under {len(header)} columns. "
                    f"Quote each cell that holds {delimiter!r} "
                    "or a line break."
                )
            yield where, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        where = f"{path}, line {start}"
        if "field limit" in str(error):
            raise too_large(where) from None
        raise DataError(
            f'{where}: broken quoting ({error}). Quote the whole cell, and write each " in it as "".'
        ) from None


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """The first line that names known columns under some separator. Titles may stand above it."""
    usual = "," if ".csv" in path.name.lower() else "\t"
    for number, line in enumerate(lines, 1):
        splits = {d: [normal_key(cell) for cell in next(csv.reader([line], delimiter=d))] for d in usual + ",\t;|"}
        known = [delimiter for delimiter, names in splits.items() if form_of(names)]
        if known:
            delimiter = max(known, key=lambda d: len(splits[d]))
            header = splits[delimiter]
            if twice := next((name for name, count in Counter(header).items() if name and count > 1), None):
                raise DataError(f"{path}, line {number}: two columns are named {twice!r}. Remove or rename one.")
            return number, delimiter, header
    raise DataError(f"{path}, line 1: found no header that names the columns. {EXPECTED_FIELDS}")


def _parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path, pre_buffer=False).iter_batches(batch_size=64)
        for number, row in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"{path}, row {number}", row
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise DataError(f"Cannot read {path} as Parquet: {error}") from error


def _hub_rows(name: str, config: str | None, split: str) -> Rows:
    import datasets  # not at the top: files and generated examples work without it

    try:
        for number, row in enumerate(datasets.load_dataset(name, config, split=split, streaming=True), 1):
            yield f"{name}, row {number}", row
    except Exception as error:  # the network, the Hub and every format's reader raise their own
        raise DataError(
            f"There is no file or folder {name}, and it could not be read as a Hub data set: "
            f"{' '.join(str(error).split())} "
            "Write a data set as owner/name[:config[:split]]; for a private one, log in with `hf auth login`."
        ) from error
