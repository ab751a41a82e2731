"""The order of the training sequences: a function of the data and the seed alone.

Laying out the whole run in advance makes it the same for any number of ranks, any accumulation and any resume.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from torch.utils.data import Dataset

from diffattn.data.packing import BLANK, Packs


class Schedule(Dataset):
    def __init__(
        self,
        sources: Sequence[Packs],
        weights: Sequence[float] | None,
        steps: int,
        batch_size: int,
        seed: int,
        places: int = 0,
    ) -> None:
        """Sources are drawn in proportion to `weights`, or to their sizes. Each is used up before it repeats.

        The devices may have more `places` in a step than the batch fills. The rest get a sequence that teaches nothing.
        """
        rng = np.random.default_rng(seed)
        shares = np.array(weights or [len(source) for source in sources], float)
        counts = np.diff(np.round(np.cumsum(shares) / shares.sum() * steps * batch_size), prepend=0).astype(int)
        drawn_from = rng.permutation(np.repeat(np.arange(len(sources)), counts))
        indices = np.empty_like(drawn_from)
        lengths = np.empty_like(drawn_from)
        is_first_pass = np.empty(len(drawn_from), bool)
        for number, (source, count) in enumerate(zip(sources, counts, strict=True)):
            passes = [rng.permutation(len(source)) for _ in range(count // len(source) + 1)]
            own = drawn_from == number
            indices[own] = np.concatenate(passes)[:count]
            lengths[own] = source.lengths[indices[own]]
            is_first_pass[own] = np.arange(count) < len(source)

        # The longest go first, so that a run which cannot fit in memory fails at once. Their repeats do not.
        firsts = np.flatnonzero(is_first_pass)
        longest = firsts[np.argsort(-lengths[firsts], kind="stable")[:batch_size]]
        order = np.concatenate([longest, np.delete(np.arange(len(drawn_from)), longest)])
        self._sources = sources
        self._source = drawn_from[order].reshape(steps, batch_size)
        self._index = indices[order].reshape(steps, batch_size)
        self.lengths = lengths[order].reshape(steps, batch_size)
        self._places = places or batch_size

    def __len__(self) -> int:
        return len(self._source) * self._places

    def __getitem__(self, position: int) -> np.ndarray:
        step, place = divmod(position, self._places)
        if place >= self._source.shape[1]:
            return BLANK
        return self._sources[self._source[step, place]][self._index[step, place]]

    def sequences(self) -> Iterator[np.ndarray]:
        """In order, and without the blank ones."""
        return (self._sources[source][index] for source, index in zip(self._source.flat, self._index.flat, strict=True))
