"""Examples packed into sequences on disk, so that a corpus need not fit in memory."""

import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from diffattn.data.encoding import Example

IGNORED = -100
TOKEN_BYTES = 4
# A token is stored as one integer: its id, and two flags above it.
_SUPERVISED = 1 << 30
_STARTS_EXAMPLE = 1 << 29
_OPEN_SEQUENCES = 16
BLANK = np.array([_STARTS_EXAMPLE, 0], np.int32)  # a sequence with nothing to learn
_FLAGS_IN_JSON = (b"false, ", b"true, ")


def stored(example: Example) -> bytes:
    tokens = np.fromiter(example.ids, np.int32, len(example.ids))
    tokens[np.frombuffer(bytes(example.supervised), bool)] |= _SUPERVISED
    tokens[0] |= _STARTS_EXAMPLE
    return tokens.tobytes()


def _parts(tokens: bytes) -> tuple[np.ndarray, np.ndarray]:
    values = np.frombuffer(tokens, np.int32)
    return values & (_STARTS_EXAMPLE - 1), values >= _SUPERVISED


def example_of(tokens: bytes) -> Example:
    return Example(*(part.tolist() for part in _parts(tokens)))


def supervised_count(tokens: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(tokens, np.int32) >= _SUPERVISED))


def ids_in_json(tokens: bytes) -> bytes:
    """The list as `json.dumps` writes it, in a fifth of its time. The split and stored fingerprints hash this."""
    ids, _ = _parts(tokens)
    padded = _numbers_in_json(int(ids.max()).bit_length()).take(ids)
    return b"[%s]" % padded.tobytes().translate(None, b"\0")[:-2]


def flags_in_json(tokens: bytes) -> bytes:
    runs = re.findall(b"\0+|\1+", (np.frombuffer(tokens, np.int32) >= _SUPERVISED).tobytes())
    return b"[%s]" % b"".join(_FLAGS_IN_JSON[run[0]] * len(run) for run in runs)[:-2]


@cache
def _numbers_in_json(bits: int) -> np.ndarray:
    return np.array([b"%d, " % number for number in range(1 << bits)])


class PackWriter:
    """Puts each example into the first of a few open sequences that has room. An example is never divided.

    One that is longer than `seq_len` is a sequence by itself.
    """

    def __init__(self, path: Path, seq_len: int, pack: bool) -> None:
        self._room = seq_len * TOKEN_BYTES
        self._most_open = _OPEN_SEQUENCES if pack else 0
        self._tokens = path.open("wb")
        self._ends = path.with_suffix(".ends").open("wb")
        self._open: list[bytes] = []

    def __enter__(self) -> Self:
        return self

    def add(self, tokens: bytes) -> None:
        """Those of one example, from `stored`."""
        for index, sequence in enumerate(self._open):
            if len(sequence) + len(tokens) <= self._room:
                self._open[index] += tokens
                return
        self._open.append(tokens)
        if len(self._open) > self._most_open:
            self._close_fullest()

    def _close_fullest(self) -> None:
        self._tokens.write(self._open.pop(self._open.index(max(self._open, key=len))))
        self._ends.write(np.int64(self._tokens.tell() // TOKEN_BYTES).tobytes())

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

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._bounds)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        start, end = self._bounds[index], self._bounds[index + 1]
        return np.fromfile(self.path, np.int32, count=end - start, offset=TOKEN_BYTES * start)

    def examples(self) -> Iterator[Example]:
        for index in range(len(self)):
            sequence = self[index]
            for tokens in np.split(sequence, np.flatnonzero(sequence & _STARTS_EXAMPLE)[1:]):
                yield example_of(tokens.tobytes())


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
