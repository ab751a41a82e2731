"""Fits the sequences and the batch to the data, so that a small file still gets a useful number of updates.

The hardware has no say in this, so a run has the same batches everywhere.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import chain

from diffattn.data.account import Account
from diffattn.data.records import Chat, Record, Text

LONGEST_PACK = 2048
LARGEST_BATCH = 8
_SHORTEST_PACK = 128
_FEWEST_STEPS = 32  # in one pass over the data
_CHARS_PER_TOKEN = 4
_ENOUGH_CHARS = _FEWEST_STEPS * LONGEST_PACK * _CHARS_PER_TOKEN

Records = Iterable[tuple[str, Record]]


def batch_size_for(sequences: int) -> int:
    return min(_power_of_two(sequences / _FEWEST_STEPS), LARGEST_BATCH)


def pack_len_for(chars: int) -> int:
    """It goes by characters, since texts are cut to this length as they are tokenized."""
    return max(min(_power_of_two(chars / _CHARS_PER_TOKEN / _FEWEST_STEPS), LONGEST_PACK), _SHORTEST_PACK)


def _power_of_two(most: float) -> int:
    return 1 << max(int(most).bit_length() - 1, 0)


def look_ahead(records: Records, account: Account) -> tuple[int, Records]:
    """Count a source's characters until they are enough, and give its records back. It may be readable only once."""
    rest = iter(records)
    seen = []
    chars = 0
    for where, record in rest:
        seen.append((where, record))
        chars += _chars(record)
        if chars >= _ENOUGH_CHARS:
            break

    def again() -> Iterator[tuple[str, Record]]:
        for where, record in seen:
            if where != account.where:  # so that a note on a row names its place
                account.enter(where)
            yield where, record

    return chars, chain(again(), rest)


def _chars(record: Record) -> int:
    if isinstance(record, Text):
        return len(record.text)
    if isinstance(record, Chat):  # its keys stand in for the template's markers
        return len(json.dumps([record.messages, record.tools], ensure_ascii=False, default=str))
    return sum(map(len, [record.question, *record.answers, *(passage.text for passage in record.passages)]))
