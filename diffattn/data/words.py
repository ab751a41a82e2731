"""Tokenizes each distinct word once. In prose, that leaves the tokenizer a small part of its work."""

import re
from array import array
from collections.abc import Iterable
from itertools import chain, product
from typing import Any

from diffattn.data.tokenizing import WINDOW_CHARS, tokenize

# A word has the white space before it, and ends before a space that follows anything else than white space.
_WORD = re.compile(r"\s*+\S++(?:[^\S ]\s*+\S*+)*+|\s++")
_MOST_KNOWN = 1 << 18  # which take about 50 MB
_LONGEST_KNOWN = 64  # A script without spaces has longer words, which never come again.
_AT_ONCE = 4096
_ONLY_COMPOSES = re.compile(r"None|NFC\(\)|Sequence\(normalizers=\[(NFC\(\))?\]\)")
_SAMPLES = [*"a The 's 7 1234 . ,\" ... -- _ / 東京 é \u0301 🙂".split(" "), "\n", "\t", " ", "\n\n", ".\n", "\u00a0"]


def cuts_at_spaces(backend: Any) -> bool:
    """Whether a text has the tokens of its words. That holds for the usual byte-level tokenizers."""
    added = backend.get_added_tokens_decoder().values()
    if any(token.rstrip or re.search(r"\S\s", token.content) for token in added):
        return False
    if not (backend.pre_tokenizer and _ONLY_COMPOSES.fullmatch(str(backend.normalizer))):
        return False

    def pieces(text: str) -> list[str]:
        return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)]

    text = "".join(f"{left} {right}{left}{right} " for left, right in product(_SAMPLES, repeat=2))
    return pieces(text) == [piece for word in _WORD.findall(text) for piece in pieces(word)]


class Words:
    """For a `tokenizers.Tokenizer` that `cuts_at_spaces`."""

    def __init__(self) -> None:
        self._known: dict[str, bytes] = {}

    def tokenize(self, backend: Any, texts: Iterable[str]) -> dict[str, list[int]]:
        if len(self._known) > _MOST_KNOWN:
            self._known.clear()
        known, words = self._known, {text: _WORD.findall(text) for text in texts}
        new = set(chain.from_iterable(words.values())).difference(known)
        short = [word for word in new if len(word) <= WINDOW_CHARS]
        for start in range(0, len(short), _AT_ONCE):
            part = short[start : start + _AT_ONCE]
            for word, found in zip(part, backend.encode_batch_fast(part, add_special_tokens=False), strict=True):
                known[word] = array("I", found.ids).tobytes()
        known |= {word: array("I", tokenize(backend, word)).tobytes() for word in new.difference(short)}
        ids = {text: array("I", b"".join(map(known.__getitem__, own))).tolist() for text, own in words.items()}
        for word in new:
            if len(word) > _LONGEST_KNOWN:
                del known[word]
        return ids
