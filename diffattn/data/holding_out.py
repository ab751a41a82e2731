"""Chooses the examples to hold out, by hashes of their content, so that copies land on one side."""

import hashlib
import json
import math
from collections import Counter
from dataclasses import dataclass

HELD_OUT_SHARE = 0.05


@dataclass(frozen=True)
class Keys:
    group: str  # shared by the questions about one passage
    own: str

    @classmethod
    def of(cls, content: object, group: object = None) -> "Keys":
        own = _hash(content)
        return cls(own if group is None else _hash(group), own)

    def are_in(self, chosen: set[str]) -> bool:
        return self.group in chosen or self.own in chosen


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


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
