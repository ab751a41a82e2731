"""What all commands share: their messages, and the way they end."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import typer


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


def say_table(rows: dict[str, str]) -> None:
    width = max(map(len, rows))
    for label, value in rows.items():
        say(f"  {label:<{width}}  {value}")


def say_columns(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    say()
    for row in rows:
        cells = (c.rjust(w) if 0 < i < 5 else c.ljust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True)))
        say("  ".join(cells).rstrip())


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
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
    logger, notes = logging.getLogger("diffattn"), _Notes()
    logger.setLevel(logging.INFO)
    logger.addHandler(notes)
    try:
        yield diffattn
    except diffattn.DiffAttnError as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None
    finally:
        logger.removeHandler(notes)
