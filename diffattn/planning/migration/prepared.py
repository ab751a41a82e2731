"""Gives today's index to the prepared data of an earlier `pretrain`, which knew its raw data only by a glance."""

import tempfile
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from diffattn.core.stamps import file_digest
from diffattn.core.typed_json import from_json, to_json
from diffattn.data.encoding import Encoder
from diffattn.data.held_out import HeldRow
from diffattn.data.overlap import Marks
from diffattn.data.packing import TOKEN_BYTES, Packs
from diffattn.data.prepared import INDEX_FILE, DataSettings, Index
from diffattn.data.preparing import Preparation
from diffattn.data.report import DataReport
from diffattn.data.sources import Version
from diffattn.errors import DataError, NoSuchData
from diffattn.planning.migration.plans import is_read_differently, warn_of_other_tokens
from diffattn.runs.disk import link
from diffattn.runs.fingerprints import digest_of
from diffattn.runs.migration import INHERITED
from diffattn.runs.state import is_finished, read_state
from diffattn.runs.store import Run, Step
from diffattn.weights.json_files import read_object, write_object
from diffattn.weights.location import locate
from diffattn.weights.record import files_under, read_record
from diffattn.weights.side_files import TRAINED_ON_FILE, load_tokenizer

_HALVES = ("validation", "test")


def adopt_prepared(run: Run, name: str, preparation: Preparation, given_tokenizer: Any) -> None:
    """It stays as it is unless this command would prepare the same. To see that, the raw data is read once more."""
    folder, sources = run.root / name, preparation.sources
    if not (is_finished(folder) and (folder / INDEX_FILE).is_file()) or "settings" in read_object(folder / INDEX_FILE):
        return
    old, record = read_object(folder / INDEX_FILE), read_record(folder)
    settings = from_json(DataSettings, record["inputs"]["settings"])
    _require_whole(folder, record["files"], old.get("hashed_bytes"))
    tokenizer: Any = load_tokenizer(locate(folder), PreTrainedConfig())
    is_other = given_tokenizer is not None and _identity(given_tokenizer) != _identity(tokenizer)
    if is_other or settings != preparation.settings(0) or old["weights"] != sources.weights:
        return
    stops = [report["tokens"] for report in old["reports"]]
    versions: Any = [None] * (len(stops) + 1)
    names = digest_of(sources.names)
    try:
        versions = _versions(run, replace(preparation, encoder=lambda: Encoder(tokenizer)), record["inputs"], stops)
    except NoSuchData:
        names = record.get("names", names)
    if versions is None:
        return

    with run.writing(Step(name, record["inputs"]), {}) as staged:
        for file in record["files"]:
            if file != INDEX_FILE and Path(file).stem not in _HALVES:
                link(folder / file, staged / file)
        _write_held_out(folder, staged, len(stops))
        index = Index(
            settings=settings,
            tokenizer=preparation.tokenizer,
            manner=sources.manner,
            names=names,
            versions=versions,
            chars=0,
            sources=old["sources"],
            weights=old["weights"],
            end_token=old["end"],
            reports=[DataReport(f"source {number}", **report) for number, report in enumerate(old["reports"], 1)],
            files={file: file_digest(staged / file) for file in files_under(staged)},
            stops=stops,
        )
        write_object(staged / INDEX_FILE, to_json(index))


def _identity(tokenizer: Any) -> tuple[Any, Any]:
    return tokenizer.get_vocab(), tokenizer.chat_template


def _require_whole(folder: Path, files: list[str], hashed_bytes: int | None) -> None:
    """It has no hashes of its files, but a copy that was cut short shows in their sizes."""
    damaged = [name for name in files if name not in files_under(folder)]
    if not damaged:
        sizes = {name: TOKEN_BYTES * Packs(folder / name).lengths.sum() for name in files if name.endswith(".tokens")}
        sizes |= {TRAINED_ON_FILE: hashed_bytes} if hashed_bytes else {}
        damaged = [name for name, size in sizes.items() if (folder / name).stat().st_size != size]
    if damaged:
        raise DataError(f"{folder / damaged[0]} is incomplete. Copy it again, or delete the folder {folder.name}.")


def _versions(
    run: Run, preparation: Preparation, inputs: dict[str, Any], stops: list[int]
) -> list[list[Version] | None] | None:
    """Those of the raw data, or `None` if it has been edited."""
    found = preparation.sources.look()
    if len(found) != len(stops) + 1:
        return None
    with tempfile.TemporaryDirectory(dir=run.scratch) as scratch:
        again = preparation.read(Path(scratch), stops)
    if [report.fingerprint for report in again.reports] != inputs["data"]:
        sizes = [sum(path.stat().st_size for path, _ in files or () if path) for files in found[:-1]]
        if sizes != inputs["sizes"] or not (INHERITED in read_state(run.root) or is_read_differently(again)):
            return None
        warn_of_other_tokens(run.root)
    return preparation.sources.as_read(found)


def _write_held_out(old: Path, new: Path, sources: int) -> None:
    """From each half in turn, so that a choice among rates divides them as before."""
    halves = (Packs(old / f"{half}.tokens").examples() for half in _HALVES)
    examples = filter(None, chain.from_iterable(zip_longest(*halves)))
    for number in range(sources):
        lines = (HeldRow(example, Marks([], [])).line() for example in examples)
        (new / f"held_out-{number}.jsonl").write_text("".join(lines), encoding="utf-8")
