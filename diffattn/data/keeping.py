"""Keeps prepared data in Hugging Face's cache, and finds it again by a fingerprint of all that decides it.

That includes the code of this package, so what is kept has no format to uphold, and any of it may be deleted.
"""

import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from diffattn.data.account import Account, Note
from diffattn.data.corpus import Corpus
from diffattn.data.drafts import CorpusSettings
from diffattn.data.encoding import Encoder
from diffattn.data.forms import Reading
from diffattn.data.readers import InMemory, stamp_of
from diffattn.data.report import DataReport
from diffattn.data.splits import Purpose
from diffattn.runs.disk import format_bytes, link, sync
from diffattn.runs.fingerprints import digest_of

logger = logging.getLogger(__name__)

_INDEX = "corpus.json"


def cache_folder() -> Path:
    return Path(constants.HF_ASSETS_CACHE).expanduser() / "diffattn"


@cache
def _code() -> list[str]:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return [hashlib.sha256(sources).hexdigest(), version("transformers"), version("tokenizers")]


@dataclass(frozen=True)
class Keeper:
    """For the sources of one run."""

    sources: Sequence[tuple[str | InMemory, Purpose]]
    encoder: Encoder
    reading: Reading
    settings: CorpusSettings
    may_write: bool

    def corpus(self, index: int, limits: Any, folder: Path, build: Callable[[], Corpus]) -> Corpus:
        """That of one source in `folder`, where `build` would put it. `limits` are what else decides it."""
        key = self._key(index, limits)
        for entry in sorted((cache_folder() / key).glob("[0-9]*")) if key else ():
            if corpus := self._take(entry, folder):
                logger.info("%s is prepared already, in %s.", corpus.report.source, entry)
                return corpus
        corpus = build()
        if key and self.may_write and key == self._key(index, limits):  # a file may change while it is read
            try:
                self._keep(corpus, cache_folder() / key)
            except OSError as error:
                logger.warning(f"The prepared data is not kept in {cache_folder()}: {error}. Set HF_ASSETS_CACHE.")
        return corpus

    @cached_property
    def _shared(self) -> list[Any]:
        """It lacks `seq_len`, which goes by the free memory. One entry serves all that give the same examples."""
        settings, reading = self.settings, self.reading
        own = [settings.usual_len, settings.pack, settings.prompt, settings.distractors and settings.seed]
        return [_code(), self.encoder.identity(), own, settings.distractors, reading.columns, reading.encoding]

    def _key(self, index: int, limits: Any) -> str | None:
        pages = self.reading.documents
        # What one source shows of --columns or --documents bears on the next.
        sources = self.sources if self.reading.columns or pages else [self.sources[index]]
        stamps = [stamp_of(source, purpose, self.reading) for source, purpose in sources]
        own = [str(self.sources[index][0]), limits, pages and [pages.stamp(), index]]
        return digest_of([self._shared, own, stamps])[:32] if all(stamps) else None

    def _take(self, entry: Path, folder: Path) -> Corpus | None:
        """An entry's name is the `seq_len` that it was made with."""
        try:
            index = json.loads((entry / _INDEX).read_text("utf-8"))
            report, seq_len = _report_from(index["report"]), self.settings.seq_len
            was_tight = report.too_long or report.cut or (report.shortened and report.needed_len == int(entry.name))
            if seq_len < report.needed_len or (was_tight and seq_len > int(entry.name)):
                return None
            for name, size in index["sizes"].items():
                link(entry / name, folder / name)
                if (folder / name).stat().st_size != size:
                    raise ValueError(name)
        except (FileNotFoundError, ValueError):  # it is damaged
            shutil.rmtree(entry, ignore_errors=True)
            shutil.rmtree(folder, ignore_errors=True)
            return None
        self.reading.found.update(index["columns"])
        if self.reading.documents:
            self.reading.documents.named |= index["names_pages"]
        return Corpus(folder, self.settings, report)

    def _keep(self, corpus: Corpus, place: Path) -> None:
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # the tokens are as private as their text
        sizes = {path.name: path.stat().st_size for path in corpus.folder.iterdir()}
        if 2 * sum(sizes.values()) > shutil.disk_usage(cache_folder()).free:
            raise OSError(f"its {format_bytes(sum(sizes.values()))} would take most of the free space")
        pages = self.reading.documents
        index = {"report": asdict(corpus.report), "sizes": sizes, "columns": sorted(self.reading.found)}
        place.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=place) as scratch:
            staged = Path(scratch) / "entry"
            for name in sizes:
                link(corpus.folder / name, staged / name)
                sync(staged / name)
            (staged / _INDEX).write_text(json.dumps(index | {"names_pages": bool(pages and pages.named)}), "utf-8")
            with suppress(OSError):  # another run was quicker
                staged.rename(place / str(self.settings.seq_len))


def _report_from(values: dict[str, Any]) -> DataReport:
    notes = {what: Note(**note) for what, note in values["account"]["notes"].items()}
    previews = [[(text, supervised) for text, supervised in runs] for runs in values["previews"]]
    return replace(DataReport(**values), account=Account(**values["account"] | {"notes": notes}), previews=previews)
