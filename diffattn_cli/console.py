"""What all commands share: their messages, and the way they end."""

import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Container, Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import typer

_LONGEST_SILENCE = 60  # seconds


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Names and data are shown as text, so they must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    if _is_first_rank():
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding))


def say_pushed(url: str | None) -> None:
    if url:
        say(f"Pushed {url}")


def say_aligned(rows: list[list[str]], to_right: Container[int] = ()) -> None:
    """`to_right` numbers the columns that are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.rjust(widths[i]) if i in to_right else cell.ljust(widths[i]) for i, cell in enumerate(row)]
        say("  ".join(cells).rstrip())


def say_table(rows: dict[str, str]) -> None:
    say_aligned([[f"  {label}", value] for label, value in rows.items()])


def say_columns(rows: list[list[str]]) -> None:
    say()
    say_aligned(rows, to_right=range(1, len(rows[0])))


class _Notes(logging.Handler):
    said_at = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        _Notes.said_at = time.monotonic()
        if _is_first_rank():
            lead = "Warning: " if record.levelno >= logging.WARNING else ""
            print(lead + printable(record.getMessage()), file=sys.stderr)


@cache
def _import_library() -> ModuleType:
    """Importing torch and Transformers leaves little garbage, so looking for it would only slow down the start."""
    gc.disable()
    import diffattn

    gc.freeze()
    gc.enable()
    return diffattn


@contextmanager
def library() -> Iterator[ModuleType]:
    """Import diffattn and show its notes. A user's mistake ends in one message and exit status 1."""
    diffattn = _import_library()
    notes = _Notes()
    logger = logging.getLogger("diffattn")
    logger.setLevel(logging.INFO)
    logger.addHandler(notes)
    try:
        yield diffattn
    except diffattn.DiffAttnError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None
    finally:
        logger.removeHandler(notes)


@contextmanager
def signs_of_life(command: str) -> Iterator[None]:
    """A log file gets no progress bars, and some stages of a large model take minutes."""
    from diffattn.core.activity import current_activity

    started = _Notes.said_at = time.monotonic()
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(1):
            if time.monotonic() - _Notes.said_at >= _LONGEST_SILENCE:
                minutes, what = (time.monotonic() - started) / 60, current_activity() or f"running {command}"
                logging.getLogger("diffattn").info("After %.0f min: %s.", minutes, what)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
