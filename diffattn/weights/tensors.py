"""Tensors whose shape is known and whose values are read only when needed."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import torch

from diffattn.errors import CheckpointError

# By their names in a safetensors header.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U32": torch.uint32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Weights are often read while an output is written, where a bare `OSError` would be blamed on the output."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot read {name}: {error.strerror or error}.") from error


@dataclass(frozen=True)
class WeightFile:
    """A file on disk, or one on the Hub that is read in ranges."""

    name: str
    size: int
    open: Callable[[], BinaryIO]
    path: Path | None = None

    @classmethod
    def at(cls, path: Path) -> "WeightFile":
        with reading(path):
            return cls(str(path), path.stat().st_size, lambda: path.open("rb"), path)


@dataclass(frozen=True)
class LazyTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def load(self) -> torch.Tensor:
        raise NotImplementedError

    def chunks(self, size: int) -> Iterator[memoryview]:
        """Its bytes, as a safetensors file has them. Only a stored tensor gains from being read `size` at a time."""
        yield self.load().contiguous().view(-1).view(torch.uint8).numpy().data

    def rows(self, start: int, stop: int) -> "LazyTensor":
        return ComputedTensor(self.dtype, (stop - start, *self.shape[1:]), lambda: self.load()[start:stop])

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        return self if dtype == self.dtype else ComputedTensor(dtype, self.shape, self.load)


@dataclass(frozen=True)
class StoredTensor(LazyTensor):
    """A run of bytes in a safetensors file."""

    file: WeightFile
    offset: int

    def load(self) -> torch.Tensor:
        return self._read(0, self.nbytes).view(self.dtype).reshape(self.shape)

    def chunks(self, size: int) -> Iterator[memoryview]:
        for start in range(0, self.nbytes, size):
            yield self._read(start, min(size, self.nbytes - start)).numpy().data

    def _read(self, start: int, count: int) -> torch.Tensor:
        # The pages of a mapped file would stay resident, and memory would grow with every layer.
        raw = torch.empty(count, dtype=torch.uint8)
        with reading(self.file.name), self.file.open() as stream:
            stream.seek(self.offset + start)
            if stream.readinto(raw.numpy().data) != count:  # type: ignore[attr-defined]
                raise CheckpointError(f"Cannot read {self.file.name}: it was cut short while it was being read.")
        return raw

    def rows(self, start: int, stop: int) -> LazyTensor:
        row_bytes = self.nbytes // self.shape[0]
        return replace(self, shape=(stop - start, *self.shape[1:]), offset=self.offset + start * row_bytes)


@dataclass(frozen=True)
class ComputedTensor(LazyTensor):
    compute: Callable[[], torch.Tensor]

    @classmethod
    def holding(cls, tensor: torch.Tensor) -> "ComputedTensor":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.detach)

    def load(self) -> torch.Tensor:
        return self.compute().to(self.dtype).reshape(self.shape)


Tensors = dict[str, LazyTensor]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def total_bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
