"""Fits the sequences and the batch to the data, so that a small file still gets a useful number of updates.

The hardware has no say in this, so a run has the same batches everywhere.
"""

from itertools import chain

from diffattn.data.records import Records, chars_in

LONGEST_PACK = 2048
LARGEST_BATCH = 8
_SHORTEST_PACK = 128
_FEWEST_STEPS = 32  # in one pass over the data
_CHARS_PER_TOKEN = 4
_ENOUGH_CHARS = _FEWEST_STEPS * LONGEST_PACK * _CHARS_PER_TOKEN


def batch_size_for(sequences: int) -> int:
    return min(_power_of_two(sequences / _FEWEST_STEPS), LARGEST_BATCH)


def pack_len_for(chars: int) -> int:
    """It goes by characters, since texts are cut to this length as they are tokenized."""
    return max(min(_power_of_two(chars / _CHARS_PER_TOKEN / _FEWEST_STEPS), LONGEST_PACK), _SHORTEST_PACK)


def _power_of_two(most: float) -> int:
    return 1 << max(int(most).bit_length() - 1, 0)


def look_ahead(records: Records) -> tuple[int, Records]:
    """Count a source's characters until they are enough, and give its records back. It may be readable only once."""
    rest = iter(records)
    seen = []
    chars = 0
    for where, record in rest:
        seen.append((where, record))
        chars += chars_in(record)
        if chars >= _ENOUGH_CHARS:
            break
    return chars, chain(seen, rest)
