"""The inputs of a step, and how they differ from those that it was done with.

Inputs are a JSON object. Its `settings` are named one by one when they change, and its other entries are hashes.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from diffattn.weights.model import Checkpoint
from diffattn.weights.side_files import tokenizer_files

Inputs = dict[str, Any]


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def with_tokenizer(model: Checkpoint) -> str:
    """A model's fingerprint that also covers its tokenizer, chat templates and generation config."""
    return tokenizer_digest(model, start=model.digest)


def tokenizer_digest(model: Checkpoint, start: str = "") -> str:
    return files_digest(model.side_paths if model.tokenizer is not None else {}, start)


def files_digest(paths: dict[str, Path], start: str = "") -> str:
    """Of those that belong to a tokenizer."""
    digest = hashlib.sha256(start.encode())
    for name in sorted(tokenizer_files(paths)):
        if paths[name].is_file():
            digest.update(name.encode() + hashlib.sha256(paths[name].read_bytes()).digest())
    return digest.hexdigest()


def changes(saved: Inputs, inputs: Inputs) -> list[str]:
    """In words. Only what both have is compared, so an input that a later version adds does not block a run."""
    now = json.loads(json.dumps(inputs))
    settings = now.pop("settings", {})
    changed_settings = [
        f"`{key}` was {value!r:.60} and is now {settings[key]!r:.60}"
        for key, value in saved.get("settings", {}).items()
        if settings.get(key, value) != value
    ]
    changed_hashes = [f"the {key} changed" for key, value in now.items() if saved.get(key, value) != value]
    return changed_settings + changed_hashes
