"""Streams a JSON document that is too large to be a row: a list of rows, an object that wraps one, or a table."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from diffattn.core.limits import MAX_NESTING, TOO_DEEP
from diffattn.data.files import MAX_ROW_CHARS, Rows, require_text, too_large
from diffattn.data.forms import STREAMED, is_turn, may_hold_rows
from diffattn.data.spool import Spool
from diffattn.errors import DataError

Event = tuple[str, Any]

_PIECE_CHARS = 1 << 16
_DEPTH_CHANGE = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def rows_of_columns(where: str, columns: Mapping[str, Iterable[tuple[str, Any]]]) -> Rows:
    """A table as pandas writes it and MS MARCO comes. Each column pairs the rows' keys with its cells."""
    try:
        for pairs in zip(*columns.values(), strict=True):
            (key,) = {key for key, _ in pairs}
            yield f"{where}, row {key}", {name: cell for name, (_, cell) in zip(columns, pairs, strict=True)}
    except ValueError:
        raise DataError(f"{where}: the columns of this table do not list the same rows.") from None


class LargeDocument:
    def __init__(self, stream: TextIO, path: Path, is_squad: bool) -> None:
        self._path = path
        self._is_squad = is_squad
        self._events = self._parse(stream)
        self._spools = ExitStack()
        self._line = 1
        self._held_chars = 0  # read since the last row or cell was passed on

    def rows(self) -> Rows:
        with self._spools:
            for kind, _ in self._events:
                if kind == "start_array":
                    yield from self._list_rows(str(self._path), map(self._value, self._until("end_array")))
                elif kind == "start_map":
                    yield from self._object_rows(str(self._path))

    def _list_rows(self, where: str, items: Iterable[Any]) -> Rows:
        for number, row in enumerate(items, 1):
            if number == 1 and is_turn(row):  # The whole list is one chat.
                raise too_large(where)
            self._held_chars = 0
            yield f"{where}, item {number}", row

    def _object_rows(self, where: str) -> Rows:
        """The rows in an object, and then the rest of it, so that its other fields are accounted for."""
        rest: dict[str, Any] = {}
        for key, (kind, value) in self._fields():
            if kind == "start_array" and key == "data" and self._is_squad:
                for number, event in enumerate(self._until("end_array"), 1):
                    yield from self._article_rows(f"{where}, item {number}", event)
                rest[key] = STREAMED
            elif kind == "start_array":
                rest[key] = yield from self._wrapped_list(where, key)
            elif kind == "start_map":
                rest[key] = self._column_or_object()
            else:
                rest[key] = value
        if rest and all(isinstance(value, Spool) for value in rest.values()):
            yield from rows_of_columns(where, rest)
        else:
            yield where, rest

    def _article_rows(self, where: str, first: Event) -> Rows:
        """Some files in SQuAD's layout have all their paragraphs in one article."""
        if first[0] == "start_map":
            rest = {}
            for key, event in self._fields():
                if key == "paragraphs" and event[0] == "start_array":
                    rest[key] = yield from self._wrapped_list(where, key)
                else:
                    rest[key] = self._value(event)
        else:
            rest = self._value(first)
        self._held_chars = 0
        yield where, rest

    def _wrapped_list(self, where: str, key: str) -> Generator[tuple[str, Any], None, list[Any]]:
        """Yields the items if they are rows, and returns what is left of the list."""
        items = map(self._value, self._until("end_array"))
        first = list(islice(items, 1))
        if not (first and may_hold_rows(key, first[0])):
            return [*first, *items]
        yield from self._list_rows(f"{where}, `{key}`", chain(first, items))
        return STREAMED

    def _column_or_object(self) -> Any:
        pairs = ((key, self._value(event)) for key, event in self._fields())
        first = dict(islice(pairs, 1))
        if not any(map(str.isdecimal, first)):
            return first | dict(pairs)
        column = self._spools.enter_context(closing(Spool[Any]()))
        for pair in chain(first.items(), pairs):
            column.append(pair)
            self._held_chars = 0
        return column

    def _until(self, closing_kind: str) -> Iterator[Event]:
        return iter(self._events.__next__, (closing_kind, None))

    def _fields(self) -> Iterator[tuple[str, Event]]:
        """Each key of the object that is open, with the first event of its value."""
        return ((key, next(self._events)) for _, key in self._until("end_map"))

    def _value(self, first: Event) -> Any:
        import ijson

        builder = ijson.ObjectBuilder()
        depth = 0
        for kind, value in chain([first], self._events):
            builder.event(kind, value)
            depth += _DEPTH_CHANGE.get(kind, 0)
            if depth > MAX_NESTING:
                raise DataError(f"{self._path}, line {self._line}: {TOO_DEEP}.")
            if depth == 0:
                break
        return builder.value

    def _parse(self, stream: TextIO) -> Iterator[Event]:
        import ijson

        events = ijson.sendable_list()
        # Its C backend would turn half of a surrogate pair into a question mark.
        parser = ijson.get_backend("python").basic_parse_coro(events, use_float=True)
        try:
            while piece := stream.readline(_PIECE_CHARS):
                self._held_chars += len(piece)
                if self._held_chars > MAX_ROW_CHARS + _PIECE_CHARS:
                    raise too_large(f"{self._path}, line {self._line}")
                parser.send(require_text(piece, self._path, self._line).encode())
                yield from events
                events.clear()
                self._line += piece.count("\n")
            parser.close()
        except (ijson.JSONError, ValueError) as error:
            raise DataError(
                f"{self._path}, line {self._line}: this is not valid JSON ({error!s:.80}). "
                "A file of this size holds one whole value without NaN, or one row on each line."
            ) from None
        finally:
            with suppress(ijson.JSONError):  # It would complain of a file that is not read to its end.
                parser.close()
