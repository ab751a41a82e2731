"""The rows of JSON Lines, and those of a JSON document of any size."""

import json
import tempfile
from collections.abc import Generator, Iterator
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from diffattn.core.limits import MAX_NESTING, TOO_DEEP
from diffattn.data.files import MAX_ROW_CHARS, lines_of, require_text, too_large
from diffattn.data.forms import is_turn, may_hold_rows
from diffattn.errors import DataError

Row = tuple[str, Any]

_BETWEEN_ROWS = " \t\n,\ufeff\x1a"  # marks come from joined files, 0x1a from old Windows tools
_PIECE = 1 << 16
_DECODER = json.JSONDecoder()
# Python writes NaN for an empty cell, and JSON has no such word. This number stands in for it while ijson parses.
_NAN = "-0.0e-7071"


def json_rows(stream: TextIO, path: Path) -> Iterator[Row]:
    """Either suffix is used for either kind of file. One whose first line is complete has a row on each line."""
    first = next((line for line in iter(lambda: stream.readline(MAX_ROW_CHARS), "") if line.strip(_BETWEEN_ROWS)), "")
    stream.seek(0)
    try:
        _DECODER.raw_decode(first.strip(_BETWEEN_ROWS))
    except (ValueError, RecursionError):
        return _Document(stream, path).rows() if first else iter(())
    return _line_rows(stream, path)


def _line_rows(stream: TextIO, path: Path) -> Iterator[Row]:
    for number, line in enumerate(lines_of(stream, path), 1):
        where, end = f"{path}, line {number}", 0
        while line := line[end:].strip(_BETWEEN_ROWS):
            try:
                value, end = _DECODER.raw_decode(line)
            except RecursionError:
                raise DataError(f"{where}: {TOO_DEEP}.") from None
            except ValueError as error:
                reason = getattr(error, "msg", "too long a number").removesuffix(" at")
                raise DataError(f"{where}: this row is not valid JSON ({reason}).") from None
            yield from _rows_of(where, value)


def _rows_of(where: str, value: Any) -> Iterator[Row]:
    """A value at the top is a row, a list of rows, or a table by columns, as pandas writes it and MS MARCO comes."""
    if isinstance(value, list) and not (value and is_turn(value[0])):
        yield from ((f"{where}, item {number}", row) for number, row in enumerate(value, 1))
    elif isinstance(value, dict) and value and all(map(_is_column, value.values())):
        try:
            for cells in zip(*(column.items() for column in value.values()), strict=True):
                (key,) = {key for key, _ in cells}
                yield f"{where}, row {key}", {name: cell for name, (_, cell) in zip(value, cells, strict=True)}
        except ValueError:
            raise DataError(f"{where}: the columns of this table do not list the same rows.") from None
    else:
        yield where, value


def _is_column(value: Any) -> bool:
    return isinstance(value, _Column) or (isinstance(value, dict) and bool(value) and all(map(str.isdecimal, value)))


class _Column:
    """A column that is too large for memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115

    def take_from(self, cells: dict[str, Any]) -> None:
        self._file.writelines(json.dumps(cell) + "\n" for cell in cells.items())
        cells.clear()

    def items(self) -> Iterator[Any]:
        with self._file:
            self._file.seek(0)
            yield from map(json.loads, self._file)


class _Document:
    """Builds values from ijson's events. A list too large to be part of a row is passed on as rows, item by item."""

    def __init__(self, stream: TextIO, path: Path) -> None:
        self._stream, self._path, self._events = stream, path, self._parse()
        self._line, self._read, self._passed_on = 1, 0, 0  # the last two count characters

    def rows(self) -> Iterator[Row]:
        for event in self._events:
            where = self._where
            if event[0] != "start_array":
                yield from _rows_of(where, (yield from self._value(event, "", 0)))
                continue
            turns: list[Any] = []  # a list of those is one chat
            for number, first in enumerate(self._until("end_array"), 1):
                place = f"{self._where}, item {number}"
                row = yield from self._value(first, "", 1)
                if turns or (number == 1 and is_turn(row)):
                    turns.append(row)
                else:
                    yield place, row
            yield from [(where, turns)] if turns else ()

    @property
    def _where(self) -> str:
        return f"{self._path}, line {self._line}"

    @property
    def _held(self) -> int:
        return self._read - self._passed_on

    def _until(self, last: str) -> Iterator[Any]:
        return iter(self._events.__next__, (last, None))

    def _value(self, event: tuple[str, Any], key: str, depth: int) -> Generator[Row, None, Any]:
        (kind, value), where, start = event, self._where, self._held
        if depth > MAX_NESTING:
            raise DataError(f"{where}: {TOO_DEEP}.")
        if kind == "start_array":
            items, count = [], 0
            for first in self._until("end_array"):
                items.append((yield from self._value(first, "", depth + 1)))
                if count or (self._held - start > MAX_ROW_CHARS // 2 and may_hold_rows(key, items[0])):
                    yield from ((f"{where}, item {count + n} of `{key}`", row) for n, row in enumerate(items, 1))
                    items, count, self._passed_on = [], count + len(items), self._read - start
                elif self._held - start > MAX_ROW_CHARS:
                    raise too_large(where)
            return [None] if count else items  # an empty row stands for those that were passed on
        if kind == "start_map":
            fields, column = dict[str, Any](), None
            for _, spelled in self._until("end_map"):
                name = spelled.replace(_NAN, "NaN")
                fields[name] = yield from self._value(next(self._events), name, depth + 1)
                if column or (depth == 1 and name.isdecimal() and self._held - start > _PIECE):
                    (column := column or _Column()).take_from(fields)
                    self._passed_on = self._read - start
                elif self._held - start > MAX_ROW_CHARS:
                    raise too_large(where)
            return column or fields
        if isinstance(value, Decimal):
            return None if str(value) == str(Decimal(_NAN)) else float(value)
        return value.replace(_NAN, "NaN") if kind == "string" else value

    def _parse(self) -> Iterator[tuple[str, Any]]:
        import ijson

        # Its C backend would turn half of a surrogate pair into a question mark.
        events, last_event = ijson.sendable_list(), 0
        parser = ijson.get_backend("python").basic_parse_coro(events, multiple_values=True)
        try:
            for piece in iter(lambda: self._stream.readline(_PIECE), ""):
                piece += self._stream.read(2) if piece.endswith(("N", "Na")) else ""
                parser.send(
                    require_text(piece, self._path, self._line).replace("NaN", _NAN).strip("\x1a").encode() or b" "
                )
                self._read += len(piece)
                last_event = self._read if events else last_event
                if self._read - last_event > MAX_ROW_CHARS:
                    raise too_large(self._where)
                yield from events
                events.clear()
                self._line += piece.count("\n")
            parser.close()
        except ijson.IncompleteJSONError:
            raise DataError(f"{self._where}: the file ends inside a value, so it was cut short.") from None
        except (ijson.JSONError, ValueError) as error:
            raise DataError(
                f"{self._where}: this is not valid JSON ({str(error).rpartition(' at ')[0]:.80})."
            ) from None
        finally:
            with suppress(ijson.JSONError):  # it would complain of the rest of a file that is not read to its end
                parser.close()
        yield from events
