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
        drawn_from = rng.permutation(np.repeat(np.arange(len(sources)), counts))
        indices = np.empty_like(drawn_from)
        lengths = np.empty_like(drawn_from)
        is_first_pass = np.empty(len(drawn_from), bool)
        for number, (source, count) in enumerate(zip(sources, counts, strict=True)):
            passes = [rng.permutation(len(source)) for _ in range(count // len(source) + 1)]
            places = drawn_from == number
            indices[places] = np.concatenate(passes)[:count]
            lengths[places] = source.lengths[indices[places]]
            is_first_pass[places] = np.arange(count) < len(source)

        # The longest go first, so that a run which cannot fit in memory fails at once. Their repeats do not.
        firsts = np.flatnonzero(is_first_pass)
        longest = firsts[np.argsort(-lengths[firsts], kind="stable")[:batch_size]]
        order = np.concatenate([longest, np.delete(np.arange(len(drawn_from)), longest)])
        self._sources = sources
        self._source = drawn_from[order]
        self._index = indices[order]
        self.lengths = lengths[order]

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, position: int) -> np.ndarray:
        return self._sources[self._source[position]][self._index[position]]
