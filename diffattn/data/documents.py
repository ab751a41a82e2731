"""A folder of pages, which rows of questions name."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from diffattn.data.account import Account
from diffattn.data.excerpts import pieces
from diffattn.data.files import (
    MAX_ROW_CHARS,
    files_under,
    format_of,
    open_text,
    plain_name,
    require_text,
    too_large,
)
from diffattn.data.records import Passage
from diffattn.errors import DataError, NoSuchData

_HEADING = re.compile(r"^# +(.+)", re.MULTILINE)


def looks_like_page(value: Any) -> bool:
    return (
        isinstance(value, str)
        and len(value) < 200
        and "\n" not in value
        and format_of(Path("x" + value.strip())) == "text"
    )


def _key(name: str) -> str:
    name = unicodedata.normalize("NFKC", name).casefold().replace("\\", "/").strip().removeprefix("./")
    return re.sub(r"[\s_-]+", " ", name).strip("/ ")


class Documents:
    """A page is named by its path or the end of it, with or without the suffix, or else by its first heading."""

    def __init__(self, folder: Path, encoding: str | None = None) -> None:
        if not folder.is_dir():
            raise NoSuchData(f"--documents takes a folder of pages, and {folder} is none.")
        self.folder = folder
        self.account = Account()
        self.named = False  # whether any row has named a page
        self._encoding = encoding
        self._text = lru_cache(maxsize=4)(self._read)
        self._pages = [file.relative_to(folder).as_posix() for file in files_under(folder, self.account, ["text"])]
        if not self._pages:
            raise DataError(f"{folder} holds no Markdown or text pages.")
        self._files = {(folder / page).resolve() for page in self._pages}
        by_path, by_end, by_heading = (defaultdict[str, set[str]](set) for _ in range(3))
        for page in self._pages:
            for name in (page, plain_name(Path(page)).with_suffix("").as_posix()):
                by_path[_key(name)].add(page)
                parts = [folder.resolve().name, *name.split("/")]
                for start in range(len(parts)):
                    by_end[_key("/".join(parts[start:]))].add(page)
            if heading := _HEADING.search(self._read(page, self.account)):
                by_heading[_key(heading[1])].add(page)
        # A whole path outranks the end of one, which outranks a heading.
        self._by_name = {**by_heading, **by_end, **by_path}

    @property
    def files(self) -> list[Path]:
        return [self.folder / page for page in self._pages]

    def holds(self, file: Path) -> bool:
        return file.resolve() in self._files

    def knows(self, name: str) -> bool:
        return bool(self._matches(name))

    def page(self, name: str) -> Passage:
        found = self._matches(name)
        if len(found) > 1:
            raise ValueError(f"the page {name!r:.200} may be {' or '.join(found)}")
        if not found:
            near = difflib.get_close_matches(name[:200], self._pages, n=1)
            hint = f". Did you mean {near[0]}" if near else ""
            raise ValueError(f"the page {name!r:.200} is not in {self.folder}{hint}")
        text = self._text(found[0])
        if not text:
            raise ValueError(f"the page {found[0]} is empty.")
        self.named = True
        return Passage(text, True, found[0])

    def pieces(self, chars: int) -> Iterator[Passage]:
        """All the pages, as distractors of at most `chars` characters."""
        return (Passage(piece, False, page) for page in self._pages for piece in pieces(self._text(page), chars))

    def _matches(self, name: str) -> list[str]:
        without_section = name.partition("#")[0]
        return sorted(self._by_name.get(_key(name)) or self._by_name.get(_key(without_section)) or ())

    def _read(self, page: str, account: Account | None = None) -> str:
        path = self.folder / page
        with open_text(path, self._encoding, account) as stream:
            text = stream.read(MAX_ROW_CHARS + 1)
        if len(text) > MAX_ROW_CHARS:
            raise too_large(str(path))
        return require_text(text, path, 1).strip()
