"""Finds data files, and opens them however they were saved."""

import codecs
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import fsspec

from diffattn.data.account import Account
from diffattn.data.splits import Purpose, files_for
from diffattn.errors import DataError, SettingsError
from diffattn.runs.ownership import written_files
from diffattn.runs.state import is_output

Rows = Iterator[tuple[str, Any]]  # each with its place, for messages

MAX_ROW_CHARS = 16_000_000
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown"), "text"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "workbook"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
COMPRESSIONS = (".gz", ".zst", ".xz", ".bz2")
_BYTE_ORDER_MARKS = {  # the longer first, since UTF-32's begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")  # a NUL, or a byte that did not decode
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)\.(md|markdown|txt|text)", re.IGNORECASE)
_OF_SAVE_TO_DISK = re.compile(r"(dataset_infos?|dataset_dict)\.json|cache-\w+\.arrow")


def plain_name(path: Path) -> Path:
    """The path without its suffix of compression."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def format_of(path: Path) -> str | None:
    return FORMATS.get(plain_name(path).suffix.lower())


def data_files(
    path: Path, purpose: Purpose, account: Account | None = None, is_page: Callable[[Path], bool] | None = None
) -> list[Path]:
    """The file itself, or those data files at any depth of a folder whose split serves `purpose`.

    A sheet of questions may lie in one folder with its pages, which `is_page` tells apart.
    """
    if not path.is_dir():
        if format_of(path) is None:
            raise DataError(
                f"Cannot tell the format of {path}. Its name must end in {', '.join(FORMATS)}, "
                f"which {', '.join(COMPRESSIONS)} may follow."
            )
        return [path]
    account = account or Account()
    files = []
    for file in files_under(path, account, FORMATS.values()):
        is_state = file.name == "state.json" and file.with_name("dataset_info.json").exists()
        if is_state or _ABOUT_THE_DATA.fullmatch(file.name) or _OF_SAVE_TO_DISK.fullmatch(file.name):
            account.leave_out(file.relative_to(path), "such a file describes the data")
        elif not (is_page and is_page(file)):
            files.append(file)
    if not files:
        raise DataError(f"{path} holds no data files ({', '.join(FORMATS)}).")
    return files_for(purpose, files, path, account)


def files_under(folder: Path, account: Account, formats: Collection[str]) -> list[Path]:
    """A folder's files in one of `formats`, in order. All else is listed in `account`."""
    ours = written_files(folder) if is_output(folder) else set()

    def walk(place: Path, above: frozenset[Path]) -> Iterator[Path]:
        for entry in sorted(place.iterdir()):
            name = entry.relative_to(folder).as_posix()
            if entry.name.startswith((".", "__MACOSX", "~$")):
                if not is_output(entry):  # A hidden output is the running command's own scratch folder.
                    account.leave_out(name, "such a name is hidden")
            elif entry in ours or is_output(entry):
                account.leave_out(name, "an output of diffattn is not read as data")
            elif entry.is_dir() and entry.resolve() not in above:
                yield from walk(entry, above | {entry.resolve()})
            elif entry.is_file() and format_of(entry) in formats:
                yield entry
            else:
                account.leave_out(name, "such a file cannot be read")

    try:
        return list(walk(folder, frozenset({folder.resolve()})))
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    if sys.version_info >= (3, 14):
        from compression.zstd import ZstdError
    else:
        from backports.zstd import ZstdError

    try:
        with fsspec.filesystem("file").open(str(path.absolute()), "rb", compression="infer") as stream:
            yield stream
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, ZstdError) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error


def check_encoding(name: str | None) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), "utf-8" if name is None else name)
    except (LookupError, TypeError, ValueError):
        raise SettingsError(f"--encoding takes a name such as cp1252, cp1251 or shift_jis; not {name!r}.") from None


@contextmanager
def open_text(path: Path, encoding: str | None = None, account: Account | None = None) -> Iterator[TextIO]:
    """Open a file as text, with its line ends normalized. Check what is read with `require_text`.

    The encoding is never guessed, since a wrong guess garbles the text without an error.
    """
    with open_bytes(path) as stream:
        start = stream.read(4)
        stream.seek(0)
        marked = [name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)]
        encoding = marked[0] if marked else encoding or "utf-8"
        if account:
            account.encodings.setdefault(encoding.removesuffix("-sig").upper(), []).append(str(path))
        yield io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def has_surrogate(text: str) -> bool:
    """Encoding finds one in a tenth of a pattern's time."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def require_text(text: str, path: Path, first_line: int) -> str:
    found = ("\0" in text or has_surrogate(text)) and _NOT_TEXT.search(text)
    if not found:
        return text
    line = first_line + text.count("\n", 0, found.start())
    if found[0] == "\0":
        raise DataError(f"{path}, line {line}: a NUL character. Remove it, or if this is UTF-16, save it as UTF-8.")
    raise DataError(
        f"{path}, line {line}: this is not UTF-8 text, nor in an encoding that was named. Save the file as UTF-8, "
        "or name the encoding of your data: --encoding cp1252 for Excel's Western CSV."
    )


def too_large(where: str) -> DataError:
    return DataError(
        f"{where}: a row may have at most {MAX_ROW_CHARS:,} characters. Split it into several rows or lines."
    )


def lines_of(stream: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise too_large(f"{path}, line {number}")
        yield require_text(line, path, number)
