"""The JSON files of a model folder."""

import json
from pathlib import Path
from typing import Any

from diffattn.core.limits import TOO_DEEP, check_nesting
from diffattn.errors import CheckpointError
from diffattn.weights.tensors import reading

# safetensors' own limit for a header. The index of a model with 40,000 tensors takes 4 MB.
MAX_JSON_BYTES = 100_000_000


def parse_object(content: bytes, name: str) -> dict[str, Any]:
    try:
        value = json.loads(content)
        check_nesting(value)
    except (ValueError, RecursionError) as error:
        reason = TOO_DEEP if isinstance(error, RecursionError) else error
        raise CheckpointError(f"{name} is not valid JSON: {reason}. Restore it, or download it again.") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{name} must hold a JSON object. Restore it, or download it again.")
    return value


def read_object(path: Path) -> dict[str, Any]:
    with reading(path):
        size = path.stat().st_size
        if size > MAX_JSON_BYTES:
            raise CheckpointError(f"{path} has {size:,} bytes, and the limit for such a file is {MAX_JSON_BYTES:,}.")
        return parse_object(path.read_bytes(), str(path))


def refuse_deep_nesting(path: Path) -> None:
    """Check the depth of a JSON file that Transformers will read. Any other fault is left for Transformers to judge."""
    try:
        read_object(path)
    except CheckpointError as error:
        if TOO_DEEP in str(error):
            raise


def write_object(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
