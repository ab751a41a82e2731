"""The fields of a row, which know whether they have been read."""

import datetime
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import Any

from diffattn.data.account import Account
from diffattn.data.files import MAX_ROW_CHARS, has_surrogate
from diffattn.data.forms import names
from diffattn.data.forms.cells import decoded, fault_in, is_printed_object, required

_TRUTH = {
    **dict.fromkeys("true yes y good correct accepted chosen desirable wahr vrai verdadero".split(), True),
    **dict.fromkeys("false no n bad incorrect wrong rejected undesirable falsch faux falso".split(), False),
}
_FLAGS = {"0", "1", "0.0", "1.0", *_TRUTH}
_BOOKKEEPING = re.compile(r"(.*_)?(ids?|idx|index|uid|uuid|url|score|start)|unnamed.*|version|title|__\w+__")


class LeftOut(Exception):
    """The row teaches nothing, for the reason given."""


class Faulty(LeftOut):
    """The row was meant to teach something, so leaving it out is a loss."""


@lru_cache(maxsize=4096)
def normal_key(key: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().strip("\ufeff\"'").strip().lower())


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, list | dict) and not value)


def truth(value: Any) -> bool | None:
    """What a flag or a weight says, however it is spelled. `None` if it says neither."""
    value = decoded(value)
    if is_empty(value):
        return None
    if isinstance(value, list):
        return False if False in map(truth, value) else None
    try:
        return float(value.replace(",", ".") if isinstance(value, str) else value) > 0
    except (ValueError, TypeError, OverflowError):
        return _TRUTH.get(str(value).strip().lower())


def as_text(value: Any, name: str) -> str:
    if is_empty(value):
        return ""
    if not isinstance(value, str | int | float | Decimal | datetime.date | datetime.time):
        raise ValueError(f"`{name}` must be text, not {value!r:.50}.")
    if is_printed_object(value):
        raise ValueError(f"`{name}` holds {value:.50}, which was a list or an object. To teach it as text, use JSONL.")
    # One empty cell turns a column of whole numbers into floats.
    text = str(int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value)
    if len(text) > MAX_ROW_CHARS:
        raise ValueError(f"a row may have at most {MAX_ROW_CHARS:,} characters. Split it into several rows.")
    if has_surrogate(text):
        raise ValueError(f"`{name}` holds half of a surrogate pair, so a character was cut in two. Remove it.")
    return text.replace("\r\n", "\n")


def as_list(value: Any, name: str) -> list[Any]:
    """Also takes an object of lists of one length, which is how `datasets` stores a list of objects."""
    value = required(value, name)
    if isinstance(value, dict):
        columns = {key: cells for key, cells in value.items() if not is_empty(cells)}
        if all(isinstance(cells, list) for cells in columns.values()) and len(set(map(len, columns.values()))) <= 1:
            return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    if is_empty(value):
        return []
    if not isinstance(value, list):
        raise ValueError(f"`{name}` must be a list, not {value!r:.50}.")
    return value


class Fields:
    def __init__(self, value: Any, account: Account, path: str = "") -> None:
        value = decoded(value)
        if not isinstance(value, dict):
            subject = f"each of `{path[:-1]}`" if path else "a row"
            raise ValueError(f"{subject} must be an object, not {value!r:.50}.")
        self.account = account
        self.path = path
        self.values: dict[str, Any] = {}
        self._read: set[str] = set()
        self._inner: list[Fields] = []
        for key, item in value.items():
            name = normal_key(key)
            if is_empty(item):
                self.values.setdefault(name, item)
            elif not is_empty(self.values.get(name)):
                raise ValueError(f"two fields are named {name!r}. Remove or rename one.")
            else:
                self.values[name] = item

    def has(self, *keys: str) -> bool:
        """Whether one of these is there, even if it is empty."""
        return not self.values.keys().isdisjoint(keys)

    def key(self, *keys: str) -> str | None:
        """The first of these that is filled."""
        for key in keys:
            if key in self.values and not is_empty(self.values[key]):
                return key
        return None

    def peek(self, *keys: str) -> Any:
        key = self.key(*keys)
        return self.values[key] if key else None

    def take(self, *keys: str) -> Any:
        key = self.key(*keys)
        if key is None:
            return None
        if fault := fault_in(self.values[key]):
            raise Faulty(f"its `{key}` {fault}")
        self._read.add(key)
        return self.values[key]

    def text(self, *keys: str) -> str:
        return as_text(self.take(*keys), self.key(*keys) or keys[0])

    def inner(self, value: Any, name: str) -> "Fields":
        self._inner.append(Fields(value, self.account, f"{self.path}{name}."))
        return self._inner[-1]

    def discard(self, *keys: str) -> None:
        for key in keys:
            if not is_empty(self.values.pop(key, None)):
                self.account.unused(key, minor=True)

    def bad_mark(self) -> str | None:
        """The field that marks this as bad, if there is one."""
        for key in names.GOOD + names.BAD:
            if key not in self.values or key in self._read:
                continue
            if truth(self.values[key]) == (key in names.BAD):
                return key
            if str(self.values[key]).strip().lower() in _FLAGS:  # Any other weight is reported as unused.
                self._read.add(key)
        return None

    def forget(self) -> None:
        """Count all of it as read, when it is left out whole and a note says so."""
        self._read = set(self.values)
        self._inner = []

    def note_unused(self) -> None:
        for name, _, minor in self.unread():
            self.account.unused(name, minor)

    def unread(self) -> Iterator[tuple[str, Any, bool]]:
        """Each filled field that was not read: its name, its value, and whether it is mere bookkeeping."""
        for key, value in self.values.items():
            if key not in self._read and not is_empty(value):
                yield self.path + key, value, bool(_BOOKKEEPING.fullmatch(key))
        for inner in self._inner:
            yield from inner.unread()
