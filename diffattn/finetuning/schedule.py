"""The order of the training sequences: a function of the data and the seed alone.

Laying out the whole run in advance makes it the same for any number of ranks, any accumulation and any resume.
"""

from collections.abc import Sequence

import numpy as np
from torch.utils.data import Dataset

from diffattn.data.packing import Packs


class Schedule(Dataset):
    def __init__(
        self, sources: Sequence[Packs], weights: Sequence[float] | None, steps: int, batch_size: int, seed: int
    ) -> None:
        """Sources are drawn in proportion to `weights`, or to their sizes. Each is used up before it repeats."""
        rng = np.random.default_rng(seed)
        shares = np.array(weights or [len(source) for source in sources], float)
        counts = np.diff(np.round(np.cumsum(shares) / shares.sum() * steps * batch_size), prepend=0).astype(int)
        self._sources = sources
        self._source = rng.permutation(np.repeat(np.arange(len(sources)), counts))
        self._index, self.lengths = np.empty_like(self._source), np.empty_like(self._source)
        is_first_pass = np.empty(len(self), bool)
        for number, (source, count) in enumerate(zip(sources, counts, strict=True)):
            order = np.concatenate([rng.permutation(len(source)) for _ in range(count // len(source) + 1)])[:count]
            self._index[self._source == number] = order
            self.lengths[self._source == number] = source.lengths[order]
            is_first_pass[self._source == number] = np.arange(count) < len(source)

        # The longest go first, so that a run which cannot fit in memory fails at once. Their repeats do not.
        firsts = np.flatnonzero(is_first_pass)
        longest = firsts[np.argsort(-self.lengths[firsts], kind="stable")[:batch_size]]
        order = np.concatenate([longest, np.delete(np.arange(len(self)), longest)])
        self._source, self._index, self.lengths = self._source[order], self._index[order], self.lengths[order]

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, position: int) -> np.ndarray:
        return self._sources[self._source[position]][self._index[position]]
