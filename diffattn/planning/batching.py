"""Fits the sequences and the batch to the data, so that a small file still gets a useful number of updates.

The hardware has no say in this, so a run has the same batches everywhere.
"""

LONGEST_PACK = 2048
LARGEST_BATCH = 8
_SHORTEST_PACK = 128
_FEWEST_STEPS = 32  # in one pass over the data
_CHARS_PER_TOKEN = 4


def batch_size_for(sequences: int) -> int:
    return min(_power_of_two(sequences / _FEWEST_STEPS), LARGEST_BATCH)


def pack_len_for(chars: int) -> int:
    """It goes by characters, since texts are cut to this length as they are tokenized."""
    return max(min(_power_of_two(chars / _CHARS_PER_TOKEN / _FEWEST_STEPS), LONGEST_PACK), _SHORTEST_PACK)


def _power_of_two(most: float) -> int:
    return 1 << max(int(most).bit_length() - 1, 0)
