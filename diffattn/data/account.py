"""Keeps count of all that a source held and that is not used as it stands."""

import logging
from dataclasses import dataclass, field
from typing import Any

logger = logging.getLogger(__name__)

_MOST_NOTES = 200
_MOST_NAMED = 50
_OTHERS = "still other fields are not used"
REJECTED = "the rejected answer is not taught. For preference training, see TRL"


@dataclass
class Note:
    rows: int
    first: str  # the place of the first such row
    minor: bool  # it does not change what a row teaches


@dataclass
class Account:
    notes: dict[str, Note] = field(default_factory=dict)  # by what happened, in words
    encodings: dict[str, list[str]] = field(default_factory=dict)  # the files that were read in each
    left_out: dict[str, list[str]] = field(default_factory=dict)  # files and sheets, by the reason
    faulty: int = 0  # rows that were meant to teach something, and gave no record

    def __post_init__(self) -> None:
        self.is_arrow = False  # whether the rows that are being read come from Arrow
        self.row: Any = None  # the one that gave the latest record, as its file has it
        self.enter("")

    def enter(self, where: str) -> None:
        """Begin a row. Each note counts once for it."""
        self.where = where
        self._noted: set[str] = set()

    def note(self, what: str, minor: bool = False) -> None:
        if what not in self._noted:
            self._noted.add(what)
            self.count(what, self.where, minor)

    def count(self, what: str, where: str, minor: bool) -> None:
        self.notes.setdefault(what, Note(0, where, minor)).rows += 1

    def unused(self, name: str, minor: bool) -> None:
        what = f"the field `{name:.80}` is not used"
        self.note(what if what in self.notes or len(self.notes) < _MOST_NOTES else _OTHERS, minor)

    def forget_unused(self) -> None:
        self.notes = {what: note for what, note in self.notes.items() if not what.startswith(("the field `", _OTHERS))}

    def leave_out(self, name: object, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(str(name))

    def lines(self, source: str) -> list[tuple[int, str]]:
        """The account in sentences, each with its level for the log."""
        lines = [(logging.INFO, f"Read {_some(files, 3)} as {name}.") for name, files in self.encodings.items()]
        for reason, names in self.left_out.items():
            lines.append((logging.WARNING, f"{source}: left out {_some(names, _MOST_NAMED)}, because {reason}."))
        for what, note in self.notes.items():
            count = f"{note.rows:,} rows, the first at" if note.rows > 1 else "1 row, at"
            lines.append((logging.INFO if note.minor else logging.WARNING, f"{source}: {what} ({count} {note.first})."))
        return lines

    def log(self, source: str) -> None:
        for level, line in self.lines(source):
            logger.log(level, "%s", line)


def _some(names: list[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
