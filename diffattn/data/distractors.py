"""Hard distractors: other rows' passages that share the most rare words with a question."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

from diffattn.data.records import Passage, Question, contains_answer

# The pool is a uniform sample of the passages, so that memory does not grow with the corpus.
POOL_SIZE = 10_000


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\w+", text.casefold())))


class DistractorPool:
    """A sample of passages to draw distractors from. Pass every row to `offer` before calling `hardest`."""

    def __init__(self, seed: int, pages: Iterable[Passage] = ()) -> None:
        self._random = random.Random(seed)
        self._passages: list[Passage] = []
        self._offered = 0
        self._index: dict[str, list[int]] = defaultdict(list)
        self._sample(pages)

    def offer(self, row: Question) -> None:
        self._sample(replace(passage, gold=False) for passage in row.passages if not passage.page)

    def _sample(self, passages: Iterable[Passage]) -> None:
        for passage in passages:
            self._offered += 1
            if len(self._passages) < POOL_SIZE:
                self._passages.append(passage)
                continue
            slot = self._random.randrange(self._offered)
            if slot < POOL_SIZE:
                self._passages[slot] = passage

    def hardest(self, row: Question, count: int) -> list[Passage]:
        """Up to `count` passages that resemble the question and hold none of its answers, the closest first."""
        if not self._index:
            self._passages = list(dict.fromkeys(self._passages))
            for number, passage in enumerate(self._passages):
                for word in _words(passage.text):
                    self._index[word].append(number)
        size = len(self._passages)
        own = dict.fromkeys(passage.text for passage in row.passages)
        own_pages = {passage.page for passage in row.passages if passage.page}
        scores: Counter[int] = Counter()
        for word in _words(" ".join([row.question, *own])):
            holders = self._index.get(word, [])
            if len(holders) <= max(20, size // 20):  # common words tell nothing, and cost the most
                scores.update(dict.fromkeys(holders, math.log(1 + size / max(len(holders), 1))))
        chosen: list[Passage] = []
        closest = [number for number, _ in scores.most_common()]
        rest = range(size if own_pages else min(size, 100 + 4 * count))
        for number in dict.fromkeys([*closest, *rest]):
            if len(chosen) == count:
                break
            other = self._passages[number]
            if not (other.text in own or other.page in own_pages or contains_answer(other.text, row.answers)):
                chosen.append(other)
        return chosen

    def add_to(self, row: Question, distractors: list[Passage]) -> Question:
        """Add distractors to a question at random places, so that the gold passage may stand anywhere."""
        passages = list(row.passages)
        for distractor in distractors:
            passages.insert(self._random.randint(0, len(passages)), distractor)
        return replace(row, passages=passages)
