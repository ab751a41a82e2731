"""Finds and decodes data files, however they were saved."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from diffattn.checkpoint.ownership import is_output, written_files
from diffattn.data.splits import Purpose, files_for
from diffattn.errors import DataError

logger = logging.getLogger(__name__)

MAX_ROW_CHARS = 16_000_000
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    ".parquet": "parquet",
}
# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")  # a NUL, or a byte that did not decode
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state)\.", re.IGNORECASE)


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def data_files(path: Path, purpose: Purpose | None = None) -> list[Path]:
    """The file itself, or a folder's data files at any depth: with `purpose`, those of the split that serves it.

    Hidden files, READMEs and the outputs of diffattn are passed over.
    """
    if not path.is_dir():
        if format_of(path) is None:
            raise DataError(
                f"Cannot tell the format of {path}. Its name must end in {', '.join(FORMATS)}, or that and .gz."
            )
        return [path]
    entries = sorted(path.rglob("*"))
    outputs = {entry for entry in entries if is_output(entry)}
    for output in sorted(outputs):
        if outputs.isdisjoint(output.parents) and not output.name.startswith("."):
            logger.info("%s is an output of diffattn, so it is not read as data.", output)
    ours = written_files(path) if is_output(path) else set()
    files = [
        file
        for file in entries
        if file.is_file()
        and file not in ours
        and outputs.isdisjoint(file.parents)
        and format_of(file)
        and not _ABOUT_THE_DATA.match(file.name)
        and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(path).parts)
    ]
    if not files:
        raise DataError(f"{path} holds no data files ({', '.join(FORMATS)}).")
    return files if purpose is None else files_for(purpose, files, path)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file as text, unzipping it and normalizing its line ends. Check what is read with `require_text`."""
    try:
        with path.open("rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            lead = stream.peek(4)[:4]
            encoding = next((name for mark, name in _MARKS.items() if lead.startswith(mark)), "utf-8-sig")
            yield io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def require_text(text: str, path: Path, first_line: int) -> str:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        if found[0] == "\0":
            raise DataError(f"{path}, line {line}: a NUL character. Remove it, or if this is UTF-16, save it as UTF-8.")
        raise DataError(
            f"{path}, line {line}: this is not UTF-8 text, and its encoding cannot be told. Save it as UTF-8."
        )
    return text


def too_large(where: str) -> DataError:
    return DataError(
        f"{where}: a row may have at most {MAX_ROW_CHARS:,} characters. Split it into several rows or lines."
    )


def lines_of(stream: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise too_large(f"{path}, line {number}")
        yield require_text(line, path, number)
