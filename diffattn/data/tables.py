"""The rows of CSV and TSV files, and of workbooks."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from diffattn.data.account import Account
from diffattn.data.files import MAX_ROW_CHARS, Rows, lines_of, too_large
from diffattn.data.forms import EXPECTED_FIELDS, Reading
from diffattn.data.forms.cells import Cell
from diffattn.data.forms.fields import normal_key
from diffattn.data.workbooks import read_sheets
from diffattn.errors import DataError

_LINES_ABOVE_HEADER = 50
_ABOVE_HEADER = "what stands above the header is not used"


def table_rows(stream: TextIO, path: Path, reading: Reading, account: Account) -> Rows:
    lines = lines_of(stream, path)
    top = list(islice(lines, _LINES_ABOVE_HEADER))
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    skipped, delimiter = _find_header(top, path, reading)
    if any(line.strip(f"\n {delimiter}") and not line.startswith("sep=") for line in top[:skipped]):
        account.enter(f"{path}, line 1")
        account.note(_ABOVE_HEADER, minor=True)
    records = _records(chain(top[skipped:], lines), delimiter, path, skipped, account)
    yield from _under_header(records, delimiter)


def _find_header(lines: list[str], path: Path, reading: Reading) -> tuple[int, str]:
    """The first line that names known columns under some separator, and that separator. Titles may stand above it."""
    usual = "," if ".csv" in path.name.lower() else "\t"
    for number, line in enumerate(lines):
        splits = {delimiter: next(csv.reader([line], delimiter=delimiter)) for delimiter in usual + ",\t;|"}
        known = [delimiter for delimiter, names in splits.items() if reading.is_header(names)]
        if known:
            return number, max(known, key=lambda delimiter: len(splits[delimiter]))
    first = "".join(lines).lstrip().partition("\n")[0].strip()
    raise DataError(f"{path}, line 1: found no header that names the columns in {first!r:.200}. {EXPECTED_FIELDS}")


def _records(lines: Iterable[str], delimiter: str, path: Path, skipped: int, account: Account) -> Rows:
    own: list[str] = []  # the lines of the current record

    def remembered() -> Iterator[str]:
        for line in lines:
            own.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=delimiter, strict=True)
    where = f"{path}, line {skipped + 1}"
    try:
        for cells in reader:
            if len(own) > 1 and len(cells) > 1 and all(_is_row(line, delimiter, len(cells)) for line in own):
                _leave_out_swallowed(where, len(own), account)
            else:
                yield where, cells
            own.clear()
            where = f"{path}, line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(where) from None
        raise DataError(
            f'{where}: broken quoting ({error}). Quote the whole cell, and write each " in it as "".'
        ) from None


def _leave_out_swallowed(where: str, lines: int, account: Account) -> None:
    """A stray quote makes one cell of the rows that follow it. A cell of two lines can look so by chance."""
    cure = 'If its " is a stray one, write it as "". If not, save the file as a workbook or as JSONL'
    if lines > 2:
        raise DataError(f"{where}: a quoted cell holds {lines} lines that look like rows. {cure}.")
    account.enter(where)
    account.note(f"a row is left out, because a quoted cell holds two lines that look like rows. {cure}")


def _is_row(line: str, delimiter: str, width: int) -> bool:
    """In prose, a comma is followed by a space."""
    return not line.strip() or sum(not cell.startswith(" ") for cell in line.split(delimiter)) == width


def _under_header(records: Rows, delimiter: str | None) -> Rows:
    where, cells = next(records)
    header = [normal_key(cell) for cell in cells]
    for name, count in Counter(header).items():
        if name and count > 1:
            raise DataError(f"{where}: two columns are named {name!r}. Remove or rename one.")
    names = [name or f"unnamed_{number}" for number, name in enumerate(header, 1)]
    for where, cells in records:
        if not any(cell.strip(" \t\x1a") for cell in cells) or [normal_key(cell[:200]) for cell in cells] == header:
            continue  # an empty row, or the header again where files were joined
        if any(cell.strip() for cell in cells[len(header) :]) or any(header[len(cells) :]):
            raise DataError(
                f"{where}: {len(cells)} cells under {len(header)} columns. "
                f"Quote each cell that holds {delimiter!r} or a line break."
            )
        yield where, dict(zip(names, map(Cell, cells), strict=False))


def workbook_rows(path: Path, reading: Reading, account: Account) -> Rows:
    """The rows of each visible sheet that has a header."""
    found = False
    for sheet in read_sheets(path):
        name = f"{path}, sheet {sheet.name}"
        headers = [index for index, cells in enumerate(sheet.rows[:_LINES_ABOVE_HEADER]) if reading.is_header(cells)]
        if not (sheet.is_visible and headers):
            if any(map(any, sheet.rows)):
                account.leave_out(name, "it is hidden, or no header names its columns")
            continue
        found = True
        start = headers[0]
        if any(map(any, sheet.rows[:start])):
            account.enter(f"{name}, row 1")
            account.note(_ABOVE_HEADER, minor=True)
        width = max(map(len, sheet.rows))
        padded = (row + [""] * (width - len(row)) for row in sheet.rows[start:])
        records = ((f"{name}, row {number}", row) for number, row in enumerate(padded, start + 1))
        yield from _under_header(records, None)
    if not found:
        raise DataError(f"{path}: no sheet has a header that names the columns. {EXPECTED_FIELDS}")
