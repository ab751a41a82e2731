"""Lists a checkpoint's tensors from its index and headers, without reading their values."""

import math
import pickle
import zipfile
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import torch

from diffattn.errors import CheckpointError
from diffattn.weights.json_files import MAX_JSON_BYTES, parse_object, read_object
from diffattn.weights.location import Location
from diffattn.weights.tensors import DTYPES, ComputedTensor, StoredTensor, Tensors, WeightFile, reading

# In the order in which Transformers looks for them.
WEIGHT_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_CURE = "Copy or download it again."


def weight_layout(location: Location, entry: str | None) -> tuple[str, list[str], dict[str, str]]:
    """The file that `from_pretrained` would open first, the shards, and the index. A config may name the `entry`."""
    entry = _inside(entry, "config.json") if entry else _usual_entry(location)
    if not entry.endswith(".index.json"):
        return entry, [entry], {}
    location.fetch([entry])
    weight_map = _read_index(location.folder / entry)
    return entry, sorted(set(weight_map.values())), weight_map


def _usual_entry(location: Location) -> str:
    for entry in WEIGHT_ENTRIES:
        if entry in location.files:
            return entry
    raise CheckpointError(f"{location.name} has no weights: none of {', '.join(WEIGHT_ENTRIES)} is there.")


def read_tensors(location: Location, entry: str | None = None, download: bool = True) -> Tensors:
    entry, shards, weight_map = weight_layout(location, entry)
    if download:
        location.fetch(shards)

    tensors: Tensors = {}
    for shard in shards:
        # Like Transformers, take all that a listed shard holds, and let a later shard win.
        tensors |= read_file(location.weight_file(shard))
    for name, shard in weight_map.items():
        if name not in tensors:
            raise CheckpointError(f"{entry} puts {name} in {shard}, which does not hold it. {_CURE}")
    return tensors


def read_file(file: WeightFile) -> Tensors:
    with reading(file.name):
        return _read_safetensors(file) if file.name.endswith(".safetensors") else _read_pickle(file)


def _read_index(path: Path) -> dict[str, str]:
    weight_map = read_object(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{path} has no `weight_map` that lists tensors. {_CURE}")
    return {name: _inside(shard, str(path)) for name, shard in weight_map.items()}


def _inside(name: Any, listed_in: str) -> str:
    if (
        not isinstance(name, str)
        or not name.isprintable()
        or not 0 < len(name.encode()) < 256
        or any(path.anchor or ".." in path.parts for path in (PurePosixPath(name), PureWindowsPath(name)))
    ):
        raise CheckpointError(f"{listed_in} names the weights file {name!r:.300}, which is not inside its folder.")
    return name


def _read_safetensors(file: WeightFile) -> Tensors:
    """Parse a header. The safetensors library hides the offsets, which copying and ranged reads need."""

    def damaged(reason: str) -> CheckpointError:
        return CheckpointError(f"{file.name} is damaged: {reason}. {_CURE}")

    with file.open() as stream:
        lead = stream.read(8)
        if lead == b"version ":
            raise CheckpointError(f"{file.name} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        length = int.from_bytes(lead, "little")
        if length > MAX_JSON_BYTES or 8 + length > file.size:
            raise damaged(f"it has {file.size:,} bytes, and its header claims {length:,}")
        header = parse_object(stream.read(length), f"The header of {file.name}")
    header.pop("__metadata__", None)

    tensors: dict[str, StoredTensor] = {}
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if (
                dtype in DTYPES
                and len(shape) <= 8
                and all(type(size) is int and 0 <= size < 2**40 for size in shape)
                and math.prod(shape) * DTYPES[dtype].itemsize == end - begin
            ):
                tensors[name] = StoredTensor(DTYPES[dtype], tuple(shape), file, 8 + length + begin)
            case _:
                raise damaged(f"the dtype, shape or offsets of {name!r:.200} are invalid")
    position = 8 + length
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, item[1].nbytes)):
        if tensor.offset != position:
            raise damaged(f"{name!r:.200} overlaps another tensor or follows a gap")
        position += tensor.nbytes
    if position != file.size:
        raise damaged(f"it has {file.size:,} bytes, and its header describes {position:,}")
    return dict(tensors)


def _read_pickle(file: WeightFile) -> Tensors:
    with file.open() as stream:
        try:
            state = torch.load(stream, map_location="meta", weights_only=True)
        except pickle.UnpicklingError as error:
            raise CheckpointError(
                f"{file.name} is damaged, or holds more than tensors and could run code when loaded. "
                "Download it again, or use a safetensors copy."
            ) from error
        except Exception as error:  # a damaged archive can raise almost anything
            raise CheckpointError(f"{file.name} is damaged. {_CURE}") from error
    if not isinstance(state, dict) or not all(isinstance(k, str) and torch.is_tensor(v) for k, v in state.items()):
        raise CheckpointError(f"{file.name} is not a plain state dict. Save the model with `save_pretrained`.")
    return {k: ComputedTensor(v.dtype, tuple(v.shape), partial(_unpickle, file, k)) for k, v in state.items()}


def _unpickle(file: WeightFile, name: str) -> torch.Tensor:
    if file.path is None:
        raise CheckpointError(f"Single tensors cannot be read from {file.name}. Download the model first.")
    try:
        if zipfile.is_zipfile(file.path):  # it is mapped afresh each time, so that no pages stay resident
            return torch.load(file.path, map_location="cpu", weights_only=True, mmap=True)[name].clone()
        return _whole_shard(file.path, file.path.stat().st_mtime_ns)[name]
    except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"Cannot read {name} from {file.name}. {_CURE}") from error


@lru_cache(maxsize=1)
def _whole_shard(path: Path, modified: int) -> dict[str, torch.Tensor]:
    """Load a `.bin` file into memory, for the format of torch before 1.6, which cannot be memory-mapped."""
    return torch.load(path, map_location="cpu", weights_only=True)
