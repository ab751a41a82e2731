"""Hashes of a model's weights."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from diffattn.core.activity import doing
from diffattn.weights.tensors import LazyTensor, StoredTensor, Tensors, total_bytes

_CHUNK_BYTES = 1 << 24
_READERS = 8
_SAMPLED_TENSORS = 32


def weights_digest(raw_config: dict[str, Any], tensors: Tensors) -> str:
    """A hash of the config and of every byte of every tensor. It does not depend on how the tensors are sharded."""
    tensors = dict(sorted(tensors.items()))
    digest = hashlib.sha256(json.dumps(raw_config, sort_keys=True).encode())
    readers = _READERS if all(isinstance(tensor, StoredTensor) for tensor in tensors.values()) else 1
    pool = ThreadPoolExecutor(readers)
    try:
        size = total_bytes(tensors)
        with doing("reading the weights", size, "B") as progress:
            for (name, tensor), values in zip(tensors.items(), pool.map(_digest, tensors.values()), strict=True):
                digest.update(f"{name} {tensor.dtype} {tensor.shape} {values}".encode())
                progress.advance(tensor.nbytes)
    finally:
        pool.shutdown(cancel_futures=True)
    return digest.hexdigest()


def sample_digest(tensors: Tensors) -> str:
    """A hash of the first row of a few tensors. That tells models apart, though it can miss a change to one."""
    names = sorted(name for name, tensor in tensors.items() if tensor.shape and tensor.nbytes)
    sampled = names[:: len(names) // _SAMPLED_TENSORS + 1]
    rows = [_digest(tensors[name].rows(0, 1)) for name in sampled]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def _digest(tensor: LazyTensor) -> str:
    digest = hashlib.sha256()
    for chunk in tensor.chunks(_CHUNK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()
