"""Cuts long passages down to the part that a question needs."""

import random
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from diffattn.data.records import Question, answer_pattern, contains_answer

_MOST_PLACES, _NEARBY = 500, 150
_BREAKS = ("\n\n", "\n", ". ", " ")


def pieces(text: str, chars: int) -> Iterator[str]:
    """Divide a text, between paragraphs where that is possible."""
    start = 0
    while start < len(text):
        end = len(text) if len(text) - start <= chars else _break_before(text, start + chars // 2, start + chars)
        if piece := text[start:end].strip():
            yield piece
        start = end


def _break_before(text: str, least: int, most: int) -> int:
    return next((at + len(mark) for mark in _BREAKS if (at := text.rfind(mark, least, most)) >= 0), most)


def shortened(row: Question, chars: int) -> Question | None:
    """The row with gold passages of at most `chars` characters in all, or `None` if nothing shows where to cut."""
    gold = [passage for passage in row.passages if passage.gold]
    if all(contains_answer(passage.text, row.answers) for passage in gold):  # then any of them will do
        while len(gold) > 1 and sum(len(passage.text) for passage in gold) > chars:
            gold.pop()
    kept = {}
    for done, passage in enumerate(sorted(gold, key=lambda passage: len(passage.text))):
        if (text := _excerpt(passage.text, row, chars // (len(gold) - done))) is None:
            return None
        kept[passage], chars = replace(passage, text=text), chars - len(text)
    if any(contains_answer(passage.text, row.answers[:1]) for passage in gold) != any(
        contains_answer(passage.text, row.answers[:1]) for passage in kept.values()
    ):
        return None
    return replace(row, passages=[kept.get(p, p) for p in row.passages if not p.gold or p in kept])


def _excerpt(text: str, row: Question, chars: int) -> str | None:
    """The part around the answer. Of several such places, or if there is none, the question's words decide."""
    if len(text) <= chars:
        return text
    answer = row.answers[0] if row.answers else ""
    words = set(re.findall(r"\w+", f"{row.question} {answer}".lower()))
    lower = text.lower()
    weights = {word: 1 / count for word in sorted(words) if (count := lower.count(word))}
    rarest = sorted(weights, key=weights.__getitem__, reverse=True)[:3]
    patterns = [answer_pattern(answer)] if contains_answer(text, row.answers[:1]) else []
    for pattern in [*patterns, "|".join(map(re.escape, rarest)) or ("(?!)" if answer else "^")]:
        if places := [found.span() for found in islice(re.finditer(pattern, text, re.IGNORECASE), _MOST_PLACES)]:
            break
    else:
        return None

    def likeness(place: tuple[int, int]) -> float:
        around = (text[max(place[0] - reach, 0) : place[1] + reach].lower() for reach in (_NEARBY, chars // 2))
        return sum(weight for near in around for word, weight in weights.items() if word in near)

    first, last = max(places, key=likeness)
    if (room := chars - (last - first)) < 0:
        return None
    # The answer must not always stand in the middle.
    start = max(min(first - int(room * random.Random(row.question).uniform(0.25, 0.75)), len(text) - chars), 0)
    end = min(start + chars, len(text))
    start = _break_before(text, start, (start + first) // 2) if start else 0
    return text[start : end if end == len(text) else _break_before(text, (last + end) // 2, end)].strip()
