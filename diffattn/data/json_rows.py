"""Streams the values of a JSON array, of JSON Lines, or of anything in between."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from diffattn.data.files import MAX_ROW_CHARS, require_text, too_large
from diffattn.errors import DataError
from diffattn.limits import TOO_DEEP

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")  # marks come from joined files, 0x1a from old Windows tools
_LIST_OF_TURNS = re.compile(r'\[\s*\{\s*"(role|from)"', re.IGNORECASE)
_LOOKAHEAD = 1 << 12


class _Window:
    """The part of a file that is being parsed."""

    def __init__(self, stream: TextIO, path: Path) -> None:
        self.stream, self.path = stream, path
        self.text, self.position, self.line = "", 0, 1

    def grow(self) -> bool:
        rest = self.text[self.position :]
        more = self.stream.read(max(1 << 16, len(rest)))
        self.text, self.position = rest + require_text(more, self.path, self.line + rest.count("\n")), 0
        return bool(more)

    def advance(self, end: int) -> None:
        self.line += self.text.count("\n", self.position, end)
        self.position = end

    def next_character(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self.text, self.position)
            self.advance(gap.end() if gap else self.position)
            if len(self.text) - self.position >= _LOOKAHEAD or not self.grow():
                return self.text[self.position : self.position + 1]

    def value(self, where: str) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                # A value that runs past the window fails at the window's end, or at the start of its last string.
                cut = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated string")
                if cut and len(self.text) - self.position > MAX_ROW_CHARS:
                    raise too_large(where) from None
                later = self.text.count("\n", self.position, error.pos)
                if not (cut and self.grow()):
                    place = f"line {self.line + later}, column {error.colno}" if later else "this line"
                    raise DataError(
                        f"{where}: this row is not valid JSON ({error.msg.removesuffix(' at')} in {place})."
                    ) from None
            except RecursionError:
                raise DataError(f"{where}: {TOO_DEEP}.") from None
            except ValueError as error:
                raise DataError(f"{where}: this row holds too long a number.") from error
            else:
                if end - self.position > MAX_ROW_CHARS:
                    raise too_large(where)
                self.advance(end)
                return value


def json_rows(stream: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    window, in_array = _Window(stream, path), False
    while character := window.next_character():
        opens = character == "[" and not in_array and not _LIST_OF_TURNS.match(window.text, window.position)
        if opens or (character == "]" and in_array):
            in_array = opens
            window.advance(window.position + 1)
        else:
            where = f"{path}, line {window.line}"
            yield where, window.value(where)
    if in_array:
        raise DataError(f"{path}, line {window.line}: the file ends inside its list, so it was cut short.")
