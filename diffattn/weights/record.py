"""`diffattn.json`: the files that diffattn wrote in a folder and, for a model, its history."""

import hashlib
from pathlib import Path
from typing import Any

from diffattn.errors import CheckpointError
from diffattn.weights.json_files import read_object, write_object

RECORD_FILE = "diffattn.json"
RECORD_FORMAT = 1
CARD_FILE = "README.md"


def read_record(folder: Path) -> dict[str, Any]:
    """What diffattn noted when it wrote `folder`; empty if it did not write it."""
    if not (folder / RECORD_FILE).is_file():
        return {}
    record = read_object(folder / RECORD_FILE)
    filled: dict[str, Any] = {"source": {}, "steps": []} | record
    match filled:
        case {"format": version, "files": list(), "source": dict(), "steps": list(history)} if (
            version == RECORD_FORMAT and all(isinstance(entry, dict) and "command" in entry for entry in history)
        ):
            return record
    raise CheckpointError(f"{folder / RECORD_FILE} is damaged, or its `format` needs a later diffattn.")


def history_in(record: dict[str, Any]) -> list[dict[str, Any]]:
    return record.get("steps", [])


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """Write `diffattn.json`, which lists every file now in `folder` as one that diffattn wrote."""
    digest = card_digest(folder)
    card = {"card": digest} if digest else {}
    write_object(folder / RECORD_FILE, {"format": RECORD_FORMAT, **record, **card, "files": files_under(folder)})


def card_digest(folder: Path) -> str | None:
    """A hash of a card. The record keeps it, so that a later run can tell whether the user edited the card."""
    path = folder / CARD_FILE
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def files_under(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)
