"""Tokenizes a text of any length in bounded memory. In one call, a tokenizer takes about 300 bytes a character."""

from collections.abc import Iterator
from typing import Any

WINDOW_CHARS = 1 << 16
# Neighbouring windows share this many tokens. The edge of a window changes only the few tokens next to it.
_SHARED_TOKENS = 256
_AGREEING_TOKENS = 32

Token = tuple[int, int, int]  # its id, and where it starts and ends in the text


def tokenize(tokenizer: Any, text: str) -> Iterator[Token]:
    """The tokens that one call on all of `text` would give.

    Windows overlap, and are joined at a stretch on which both agree. Where there is none, the window is made longer.
    """

    def window(start: int, end: int) -> list[Token]:
        found = tokenizer(text[start:end], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [
            (token, start + a, start + b) for token, (a, b) in zip(found.input_ids, found.offset_mapping, strict=True)
        ]

    start, end = 0, WINDOW_CHARS
    given = 0  # how many of this window's tokens the one before has yielded
    tokens = window(start, end)
    while end < len(text):
        if len(tokens) - given > _SHARED_TOKENS:
            next_start = tokens[-_SHARED_TOKENS][1]
            following = window(next_start, end + WINDOW_CHARS)
            joint = len(tokens) - _SHARED_TOKENS // 2
            stretch = tokens[joint : joint + _AGREEING_TOKENS]
            places = [i for i in range(2 * _SHARED_TOKENS) if following[i : i + _AGREEING_TOKENS] == stretch]
            if places:
                yield from tokens[given:joint]
                start, end = next_start, end + WINDOW_CHARS
                tokens = following
                given = places[0]
                continue
        end += end - start
        tokens = window(start, end)
    yield from tokens[given:]
