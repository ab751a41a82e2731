"""The rows of JSON Lines and of JSON documents."""

import json
from pathlib import Path
from typing import Any, TextIO

from diffattn.core.limits import TOO_DEEP
from diffattn.data.files import MAX_ROW_CHARS, Rows, lines_of, require_text
from diffattn.data.forms import is_turn
from diffattn.data.large_json import LargeDocument, rows_of_columns
from diffattn.errors import DataError

_PADDING = " \t\n\ufeff\x1a"  # Byte-order marks come from joined files, and 0x1a from old Windows tools.


def json_rows(stream: TextIO, path: Path) -> Rows:
    """Either suffix is used for either kind of file. One whose first line is complete has a row on each line."""
    is_json_lines = _first_line_is_complete(stream)
    stream.seek(0)
    return _line_rows(stream, path) if is_json_lines else _document_rows(stream, path)


def _first_line_is_complete(stream: TextIO) -> bool:
    line = stream.readline(MAX_ROW_CHARS)
    while line and not line.strip(_PADDING):
        line = stream.readline(MAX_ROW_CHARS)
    try:
        json.loads(line.strip(_PADDING) or "null")
    except (ValueError, RecursionError):
        return False
    return True


def _line_rows(stream: TextIO, path: Path) -> Rows:
    for number, line in enumerate(lines_of(stream, path), 1):
        if line.strip(_PADDING):
            yield from _rows_of(f"{path}, line {number}", _parse(line.strip(_PADDING), path, number))


def _document_rows(stream: TextIO, path: Path) -> Rows:
    text = stream.read(MAX_ROW_CHARS + 1)
    if len(text) > MAX_ROW_CHARS:
        stream.seek(0)
        return LargeDocument(stream, path, is_squad='"qas"' in text).rows()
    text = require_text(text, path, 1).rstrip(_PADDING)
    # Python writes NaN for an empty cell.
    document = _parse(text, path, 1, parse_constant=lambda word: None if word == "NaN" else float(word))
    return _rows_of(str(path), document)


def _parse(text: str, path: Path, first_line: int, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        reason = "it ends inside a value" if error.pos == len(text) else error.msg.removesuffix(" at")
        raise DataError(
            f"{path}, line {first_line + error.lineno - 1}: this is not valid JSON ({reason}). "
            "A file holds one list of rows, or one whole row on each line."
        ) from None
    except RecursionError:
        raise DataError(f"{path}, line {first_line}: {TOO_DEEP}.") from None
    except ValueError:
        raise DataError(f"{path}, line {first_line}: this JSON holds too long a number.") from None


def _rows_of(where: str, value: Any) -> Rows:
    """A value at the top is a row, a list of rows, or a table by columns."""
    if isinstance(value, list) and not (value and is_turn(value[0])):
        for number, row in enumerate(value, 1):
            yield f"{where}, item {number}", row
    elif isinstance(value, dict) and value and all(map(_is_column, value.values())):
        yield from rows_of_columns(where, {name: column.items() for name, column in value.items()})
    else:
        yield where, value


def _is_column(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value))
