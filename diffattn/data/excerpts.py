"""Cuts long passages down to the part that a question needs."""

import random
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from diffattn.data.records import Question, contains_answer, places_of_answer

_MOST_PLACES = 500
_NEARBY_CHARS = 150
_BREAKS = ("\n\n", "\n", ". ", " ")


def pieces(text: str, chars: int) -> Iterator[str]:
    """Divide a text, between paragraphs where that is possible."""
    start = 0
    while start < len(text):
        end = len(text) if len(text) - start <= chars else _break_before(text, start + chars // 2, start + chars)
        piece = text[start:end].strip()
        if piece:
            yield piece
        start = end


def _break_before(text: str, least: int, most: int) -> int:
    for mark in _BREAKS:
        at = text.rfind(mark, least, most)
        if at >= 0:
            return at + len(mark)
    return most


def shortened(row: Question, chars: int) -> Question | None:
    """The row with gold passages of at most `chars` characters in all, or `None` if nothing shows where to cut."""
    gold = row.gold
    if all(contains_answer(passage.text, row.answers) for passage in gold):  # Then any of them will do.
        while len(gold) > 1 and sum(len(passage.text) for passage in gold) > chars:
            gold.pop()
    kept = {}
    for done, passage in enumerate(sorted(gold, key=lambda passage: len(passage.text))):
        text = _excerpt(passage.text, row, chars // (len(gold) - done))
        if text is None:
            return None
        kept[passage] = replace(passage, text=text)
        chars -= len(text)
    had_answer = any(contains_answer(passage.text, row.answers[:1]) for passage in gold)
    has_answer = any(contains_answer(passage.text, row.answers[:1]) for passage in kept.values())
    if had_answer != has_answer:
        return None
    return replace(row, passages=[kept.get(p, p) for p in row.passages if not p.gold or p in kept])


def _excerpt(text: str, row: Question, chars: int) -> str | None:
    """The part of `text` around the place that the question needs."""
    if len(text) <= chars:
        return text
    place = _best_place(text, row, chars)
    if place is None:
        return None
    first, last = place
    room = chars - (last - first)
    if room < 0:
        return None
    before = int(room * random.Random(row.question).uniform(0.25, 0.75))  # The answer is not always in the middle.
    start = max(min(first - before, len(text) - chars), 0)
    end = start + chars
    if start > 0:
        start = _break_before(text, start, (start + first) // 2)
    if end < len(text):
        end = _break_before(text, (last + end) // 2, end)
    return text[start:end].strip()


def _best_place(text: str, row: Question, chars: int) -> tuple[int, int] | None:
    """Where the answer stands. Of several such places, or if there is none, the question's words decide."""
    answer = row.answers[0] if row.answers else ""
    words = set(re.findall(r"\w+", f"{row.question} {answer}".lower()))
    lower = text.lower()
    weights = {word: 1 / lower.count(word) for word in sorted(words) if word in lower}

    def likeness(place: tuple[int, int]) -> float:
        around = (text[max(place[0] - reach, 0) : place[1] + reach].lower() for reach in (_NEARBY_CHARS, chars // 2))
        return sum(weight for near in around for word, weight in weights.items() if word in near)

    if not answer and not weights:
        return 0, 0
    places = []
    if contains_answer(text, row.answers[:1]):
        places = list(islice(places_of_answer(text, answer, re.IGNORECASE), _MOST_PLACES))
    if not places and weights:
        rarest = sorted(weights, key=weights.__getitem__, reverse=True)[:3]
        found = re.finditer("|".join(map(re.escape, rarest)), text, re.IGNORECASE)
        places = [word.span() for word in islice(found, _MOST_PLACES)]
    return max(places, key=likeness, default=None)
