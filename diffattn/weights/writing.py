"""Writes safetensors shards one tensor at a time. The library's writer needs a whole shard in memory."""

import json
import os
import re
from pathlib import Path
from typing import BinaryIO

import torch
from tqdm.auto import tqdm

from diffattn.errors import CheckpointError
from diffattn.weights.json_files import write_object
from diffattn.weights.tensors import DTYPES, LazyTensor, StoredTensor, Tensors, total_bytes

MAX_SHARD_BYTES = 5_000_000_000
_CHUNK_BYTES = 1 << 24
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write_tensors(tensors: Tensors, folder: Path) -> None:
    shards = _shard(tensors)
    names = [f"model-{i + 1:05d}-of-{len(shards):05d}.safetensors" for i in range(len(shards))]
    if len(shards) == 1:
        names = ["model.safetensors"]
    size = total_bytes(tensors)
    with tqdm(total=size, desc="Writing", unit="B", unit_scale=True, disable=None, leave=False) as progress:
        for name, shard in zip(names, shards, strict=True):
            with (folder / name).open("wb") as stream:
                stream.write(_header(shard))
                for tensor in shard.values():
                    _write_values(tensor, stream)
                    progress.update(tensor.nbytes)
    if len(shards) > 1:
        weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard}
        write_object(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": weight_map}
        )


def _shard(tensors: Tensors) -> list[Tensors]:
    shards: list[list[str]] = [[]]
    filled = 0
    for name in sorted(tensors, key=lambda name: re.sub(r"\d+", lambda number: number[0].zfill(9), name)):
        if shards[-1] and filled + tensors[name].nbytes > MAX_SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += tensors[name].nbytes
    # Wide dtypes first, which keeps every tensor aligned.
    return [{n: tensors[n] for n in sorted(names, key=lambda n: -tensors[n].dtype.itemsize)} for names in shards]


def _header(shard: Tensors) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in shard.items():
        span = [offset, offset + tensor.nbytes]
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        offset = span[1]
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_values(tensor: LazyTensor, target: BinaryIO) -> None:
    if not isinstance(tensor, StoredTensor):
        target.write(tensor.load().contiguous().view(-1).view(torch.uint8).numpy().data)
        return
    target.flush()
    position, end = tensor.offset, tensor.offset + tensor.nbytes
    with tensor.file.open() as source:
        while position < end:
            copied = _copy(source, target, position, min(end - position, _CHUNK_BYTES))
            if not copied:
                raise CheckpointError(f"{tensor.file.name} was cut short while it was being read.")
            position += copied


def _copy(source: BinaryIO, target: BinaryIO, position: int, count: int) -> int:
    try:
        if copied := os.copy_file_range(source.fileno(), target.fileno(), count, position):
            return copied
    except (AttributeError, OSError):
        pass  # not Linux, or two file systems; a real fault such as a full disk comes up again below
    source.seek(position)
    copied = target.write(source.read(count))
    target.flush()
    return copied
