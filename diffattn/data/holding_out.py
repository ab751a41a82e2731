"""Chooses the examples to hold out, by hashes of their content, so that copies land on one side."""

import hashlib
import json
import math
from collections import Counter
from typing import NamedTuple

from diffattn.data.packing import ids_in_json

HELD_OUT_SHARE = 0.05


class Keys(NamedTuple):
    group: str  # shared by the questions about one passage
    own: str

    @classmethod
    def of(cls, content: object, group: object) -> "Keys":
        return cls(*(_hash(json.dumps(part).encode()) for part in (group, content)))

    @classmethod
    def of_tokens(cls, tokens: bytes) -> "Keys":
        own = _hash(ids_in_json(tokens))
        return cls(own, own)

    def are_in(self, chosen: set[str]) -> bool:
        return self.group in chosen or self.own in chosen


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


class HeldOutChoice:
    """Memory does not grow with the data, since only the smallest keys can be chosen."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._count = 0
        self._groups: Counter[str] = Counter()
        self._singles: Counter[str] = Counter()

    def add(self, keys: Keys) -> None:
        self._count += 1
        for counts, key in ((self._groups, keys.group), (self._singles, keys.own)):
            counts[key] += 1
            if len(counts) > 4 * self._most + 2:
                for large in sorted(counts)[2 * self._most + 1 :]:
                    del counts[large]

    def chosen(self) -> set[str]:
        """The keys of whole groups, or of single examples if the groups are too large."""
        quota = min(self._most, math.ceil(HELD_OUT_SHARE * self._count))
        groups = _first_keys(self._groups, quota)
        if 2 * sum(self._groups[key] for key in groups) >= quota:
            return groups
        return _first_keys(self._singles, quota)


def _first_keys(counts: Counter[str], quota: int) -> set[str]:
    """As many as it takes to hold out `quota` examples, and never over twice that. One is left for training."""
    chosen = set()
    taken = 0
    for key in sorted(counts)[:-1]:
        if taken < quota and taken + counts[key] <= 2 * quota:
            chosen.add(key)
            taken += counts[key]
    return chosen
