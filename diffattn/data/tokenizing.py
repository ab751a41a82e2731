"""The ids of a plain call on a long text, in bounded memory."""

from typing import Any

CONTEXT_CHARS = 64  # before a piece of text, which is enough to decide its first tokens
WINDOW_CHARS = 1 << 16  # In one call, a tokenizer takes about 300 bytes a character.
# Neighbouring windows share this many tokens. The edge of a window changes only the few tokens next to it.
_SHARED_TOKENS = 256
_AGREEING_TOKENS = 32


def tokenize(backend: Any, text: str) -> list[int]:
    """The ids that one call of a `tokenizers.Tokenizer` on all of `text` would give.

    Windows overlap, and are joined at a stretch on which both agree. Where there is none, the window is made longer.
    """

    def window(start: int, end: int) -> Any:
        return backend.encode(text[start:end], add_special_tokens=False)

    def placed(found: Any, start: int, first: int, count: int) -> list[tuple[int, ...]]:
        """Some of a window's tokens, each with where it starts and ends in the text."""
        tokens = enumerate(found.ids[first : first + count], first)
        return [(token, *(start + at for at in found.token_to_chars(index))) for index, token in tokens]

    ids: list[int] = []
    start, end = 0, WINDOW_CHARS
    given = 0  # how many of this window's tokens the one before has given
    found = window(start, end)
    while end < len(text):
        if len(found) - given > _SHARED_TOKENS:
            next_start = start + found.token_to_chars(len(found) - _SHARED_TOKENS)[0]
            following = window(next_start, end + WINDOW_CHARS)
            joint = len(found) - _SHARED_TOKENS // 2
            stretch = placed(found, start, joint, _AGREEING_TOKENS)
            head = placed(following, next_start, 0, 2 * _SHARED_TOKENS + _AGREEING_TOKENS)
            places = [i for i in range(2 * _SHARED_TOKENS) if head[i : i + _AGREEING_TOKENS] == stretch]
            if places:
                ids += found.ids[given:joint]
                start, end = next_start, end + WINDOW_CHARS
                found = following
                given = places[0]
                continue
        end += end - start
        found = window(start, end)
    return ids + found.ids[given:]
