"""Examples packed into sequences on disk, so that a corpus need not fit in memory."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from diffattn.data.encoding import Example

IGNORED = -100
# A token is stored as one integer: its id, and two flags above it.
_SUPERVISED = 1 << 30
_STARTS_EXAMPLE = 1 << 29
_OPEN_SEQUENCES = 16
BLANK = np.array([_STARTS_EXAMPLE, 0], np.int32)  # a sequence with nothing to learn


class PackWriter:
    """Puts each example into the first of a few open sequences that has room. An example is never divided.

    One that is longer than `seq_len` is a sequence by itself.
    """

    def __init__(self, path: Path, seq_len: int, pack: bool) -> None:
        self._seq_len = seq_len
        self._most_open = _OPEN_SEQUENCES if pack else 0
        self._tokens = path.open("wb")
        self._ends = path.with_suffix(".ends").open("wb")
        self._open: list[np.ndarray] = []

    def __enter__(self) -> Self:
        return self

    def add(self, example: Example) -> None:
        tokens = np.array(example.ids, np.int32) | np.array(example.supervised, np.int32) * _SUPERVISED
        tokens[0] |= _STARTS_EXAMPLE
        for index, sequence in enumerate(self._open):
            if len(sequence) + len(tokens) <= self._seq_len:
                self._open[index] = np.concatenate([sequence, tokens])
                return
        self._open.append(tokens)
        if len(self._open) > self._most_open:
            self._close_fullest()

    def _close_fullest(self) -> None:
        fullest = max(range(len(self._open)), key=lambda index: len(self._open[index]))
        self._tokens.write(self._open.pop(fullest).tobytes())
        self._ends.write(np.int64(self._tokens.tell() // 4).tobytes())

    def __exit__(self, *error: object) -> None:
        with self._tokens, self._ends:
            while self._open:
                self._close_fullest()


class Packs:
    """The sequences that a `PackWriter` wrote."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def _bounds(self) -> np.ndarray:
        return np.concatenate([[0], np.fromfile(self.path.with_suffix(".ends"), np.int64)])

    def is_whole(self) -> bool:
        """Whether both of its files are there, and end at the same token."""
        if not (self.path.is_file() and self.path.with_suffix(".ends").is_file()):
            return False
        return 0 < 4 * self._bounds[-1] == self.path.stat().st_size

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._bounds)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        start, end = self._bounds[index], self._bounds[index + 1]
        return np.fromfile(self.path, np.int32, count=end - start, offset=4 * start)

    def examples(self) -> Iterator[Example]:
        for index in range(len(self)):
            sequence = self[index]
            for tokens in np.split(sequence, np.flatnonzero(sequence & _STARTS_EXAMPLE)[1:]):
                yield Example((tokens & (_STARTS_EXAMPLE - 1)).tolist(), (tokens & _SUPERVISED != 0).tolist())


def collate(sequences: list[Any], flatten: bool = False) -> dict[str, Any]:
    """A batch in which no example sees another.

    Transformers finds the borders where `position_ids` restart, but only if it gets neither an attention mask nor
    a cache. So padding is one more example, with nothing to learn. FlashAttention finds them only in a batch of
    one row, which `flatten` makes. It is also told the borders, or it would stop the GPU to find them in every layer.
    """
    rows = [np.concatenate(sequences)] if flatten else sequences
    width = max(map(len, rows))
    tokens = np.zeros((len(rows), width + 1), np.int64)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
        padded[len(row)] = _STARTS_EXAMPLE
    tokens = tokens[:, :width]
    ids = tokens & (_STARTS_EXAMPLE - 1)
    columns = np.arange(width)
    positions = columns - np.maximum.accumulate(np.where(tokens & _STARTS_EXAMPLE, columns, 0), axis=1)
    labels = np.where(tokens & _SUPERVISED, ids, IGNORED)
    batch: dict[str, Any] = {
        "input_ids": torch.from_numpy(ids),
        "position_ids": torch.from_numpy(positions),
        "labels": torch.from_numpy(labels),
    }
    if flatten:
        borders = np.append(np.flatnonzero(positions[0] == 0), width).astype(np.int32)
        batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = torch.from_numpy(borders)
        batch["max_length_q"] = batch["max_length_k"] = int(np.diff(borders).max())
    return batch
