"""Writes safetensors shards one tensor at a time. The library's writer needs a whole shard in memory."""

import json
import re
from pathlib import Path

from huggingface_hub import split_state_dict_into_shards_factory

from diffattn.core.activity import doing
from diffattn.weights.json_files import write_object
from diffattn.weights.tensors import DTYPES, Tensors, total_bytes

MAX_SHARD_BYTES = 5_000_000_000
_CHUNK_BYTES = 1 << 24
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def write_tensors(tensors: Tensors, folder: Path) -> None:
    split = split_state_dict_into_shards_factory(
        {name: tensors[name] for name in sorted(tensors, key=_in_order_of_layers)},
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=MAX_SHARD_BYTES,
    )
    size = total_bytes(tensors)
    with doing("writing the model", size, "B") as progress:
        for file, names in split.filename_to_tensors.items():
            # Wide dtypes go first, which keeps every tensor aligned.
            shard = {name: tensors[name] for name in sorted(names, key=lambda name: -tensors[name].dtype.itemsize)}
            with (folder / file).open("wb") as stream:
                stream.write(_header(shard))
                for tensor in shard.values():
                    stream.writelines(tensor.chunks(_CHUNK_BYTES))
                    progress.advance(tensor.nbytes)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_object(folder / "model.safetensors.index.json", index)


def _in_order_of_layers(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), name)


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
