"""Fingerprints, by which a rerun knows that it has the same model."""

import hashlib
import json

from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.model import Checkpoint
from diffattn.weights.reading import weight_layout
from diffattn.weights.side_files import tokenizer_files


def fingerprint(model: Checkpoint, format_1: bool = False, tokenizer: bool = False) -> str:
    """A hash that identifies a model. With `tokenizer` it covers `tokenizer_files` too, except in format 1."""
    if format_1:
        return _first_rows_fingerprint(model)
    digest = hashlib.sha256(model.digest.encode())
    for name in sorted(tokenizer_files(model.side_paths)) if tokenizer and model.tokenizer is not None else ():
        if (path := model.side_paths[name]).is_file():
            digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _first_rows_fingerprint(model: Checkpoint) -> str:
    digest = hashlib.sha256(json.dumps(model.raw_config, sort_keys=True).encode())
    for _, tensor in sorted(model.stored_tensors().items()):
        sample = tensor.rows(0, 1) if len(tensor.shape) > 1 else tensor
        digest.update(sample.load().float().numpy().tobytes())
    return digest.hexdigest()


def last_modified(model: Checkpoint) -> float:
    """The time of the latest change to any file that `fingerprint` reads."""
    location = model.location
    _, shards, _ = weight_layout(location, model.raw_config.get("transformers_weights"))
    paths = [location.folder / name for name in (CONFIG_FILE, *shards, *tokenizer_files(location.files))]
    return max(path.stat().st_mtime for path in paths if path.is_file())
