"""Turns records into token ids, and marks the tokens to learn."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, groupby, pairwise
from typing import Any

from tokenizers import decoders
from transformers.convert_slow_tokenizer import bytes_to_unicode

from diffattn.data.account import Account
from diffattn.data.prompts import as_chat
from diffattn.data.records import Chat, Question, Text
from diffattn.data.templates import ASKED, ChatTemplate, Lesson, starts_with_bos
from diffattn.data.tokenizing import CONTEXT_CHARS, WINDOW_CHARS, tokenize
from diffattn.data.words import Words, cuts_at_spaces
from diffattn.errors import CheckpointError, DataError


@dataclass(frozen=True)
class Example:
    ids: list[int]
    supervised: list[bool]


def _pieces(lesson: Lesson) -> Iterator[tuple[str, str]]:
    """Those that are not taught and those that are, in turn. Each comes after the end of the text before it."""
    for start, end in pairwise([0, *chain.from_iterable(lesson.spans.values())]):
        yield lesson.text[max(start - CONTEXT_CHARS, 0) : start], lesson.text[start:end]


class Encoder:
    def __init__(self, tokenizer: Any, rows: int | None = None) -> None:
        """`rows` is the size of the model's embedding."""
        if not getattr(tokenizer, "is_fast", False):
            raise CheckpointError(
                "This model's tokenizer cannot tell where its tokens stand. It needs a tokenizer.json."
            )
        self.tokenizer = tokenizer
        self._rows = rows
        self._ahead: dict[str, list[int]] = {}
        self.template = ChatTemplate(tokenizer)
        self.bos: list[int] = [tokenizer.bos_token_id] if starts_with_bos(tokenizer) else []
        self.eos: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def tokens(self, text: str) -> list[int]:
        if text in self._ahead:
            return self._embedded(self._ahead[text].copy())
        if len(text) > WINDOW_CHARS:
            return self._embedded(tokenize(self._backend(), text))
        return self._embedded(self._backend().encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def tokenize_ahead(self, coming: Iterable[str | Lesson]) -> None:
        """Have ready what these will need. The tokenizer is a third quicker when nothing else runs between texts."""
        texts = []
        for one in coming:
            for before, text in [("", one)] if isinstance(one, str) else _pieces(one):
                texts += [before, before + text]
        backend = self._backend()
        if self._words:
            self._ahead = self._words.tokenize(backend, texts)
            return
        short = [text for text in dict.fromkeys(texts) if len(text) <= WINDOW_CHARS]
        found = backend.encode_batch_fast(short, add_special_tokens=False)
        self._ahead = {text: encoding.ids for text, encoding in zip(short, found, strict=True)}

    @cached_property
    def _words(self) -> Words | None:
        return Words() if cuts_at_spaces(self.tokenizer.backend_tokenizer) else None

    def _backend(self) -> Any:
        """A call through Transformers leaves its padding and truncation set."""
        backend = self.tokenizer.backend_tokenizer
        backend.no_padding()
        backend.no_truncation()
        return backend

    def _embedded(self, ids: list[int]) -> list[int]:
        last = max(ids, default=0)
        if self._rows and last >= self._rows:
            raise DataError(
                f"The token {self.tokenizer.convert_ids_to_tokens(last)} has the id {last}, and the model's embedding "
                f"has only {self._rows} rows. Call `resize_token_embeddings` on the model, and save it again."
            )
        return ids

    def decode(self, ids: list[int]) -> str:
        backend = self.tokenizer.backend_tokenizer
        if isinstance(backend.decoder, decoders.ByteLevel):  # This takes a fifth of the time of its own `decode`.
            return b"".join(map(self._bytes_of, ids)).decode(errors="replace")
        return backend.decode(ids, skip_special_tokens=True)

    @cached_property
    def _bytes_of(self) -> Callable[[int], bytes]:
        backend = self.tokenizer.backend_tokenizer
        special = {token for token, added in backend.get_added_tokens_decoder().items() if added.special}
        alphabet = {letter: byte for byte, letter in bytes_to_unicode().items()}

        @cache
        def bytes_of(token: int) -> bytes:
            text = "" if token in special else backend.id_to_token(token) or ""
            return bytes(map(alphabet.__getitem__, text)) if alphabet.keys() >= set(text) else text.encode()

        return bytes_of

    def text(self, record: Text, seq_len: int) -> Iterator[Example]:
        """Cut a text into pieces that fit. Each starts with BOS if the model uses it, and the last ends with EOS."""
        ids = self.tokens(record.text)
        if self.bos and ids[:1] == self.bos:
            del ids[0]
        if ids[-1:] != self.eos:
            ids += self._embedded(self.eos)
        step = seq_len - len(self.bos)
        pieces = (self.bos + ids[start : start + step] for start in range(0, len(ids), step))
        return (Example(piece, [False] + [True] * (len(piece) - 1)) for piece in pieces if len(piece) > 1)

    def chat(self, record: Chat, account: Account | None = None) -> Iterator[Example]:
        """An example for each of the template's lessons. Only what the model generates is supervised."""
        return map(self.example, self.template.lessons(record, account))

    def example(self, lesson: Lesson) -> Example:
        ids: list[int] = []
        supervised: list[bool] = []
        for number, (before, text) in enumerate(_pieces(lesson)):
            piece = self.continuation(before, text)
            ids += piece
            supervised += [number % 2 == 1] * len(piece)
        if not lesson.is_closed:  # the template ends a turn with plain text, and the model must learn to stop
            ids += self._embedded(self.eos)
            supervised += [True] * len(self.eos)
        return Example(ids, [False, *supervised[1:]])

    def continuation(self, before: str, text: str) -> list[int]:
        """The tokens of `text` after those of `before`. None may span the two, since a prompt is tokenized alone.

        Where one would, a line break stands in for `before`, because some tokenizers put a space before a new text.
        """
        if not before:
            return self.tokens(text)
        for context in (before, "\n"):
            head = self.tokens(context)
            both = self.tokens(context + text)
            if both[: len(head)] == head:
                return both[len(head) :]
        return self.tokens(text)

    def question(
        self, row: Question, prompt: str, seq_len: int, account: Account | None = None
    ) -> tuple[Example, Question]:
        """Encode a question, dropping distractors until it fits. Also returns the question as it is then."""
        example = next(self.chat(as_chat(row, prompt), account))
        kept = dict(enumerate(row.passages))
        spare = deque(index for index, passage in kept.items() if not passage.gold)
        while len(example.ids) > seq_len and spare:
            excess = len(example.ids) - seq_len
            while excess > 0 and spare:
                # From either side in turn, so that the gold passage keeps its relative place.
                index = spare.pop() if len(kept) % 2 else spare.popleft()
                excess -= len(self.tokens(kept.pop(index).text + "\n\n"))
            row = replace(row, passages=list(kept.values()))
            example = next(self.chat(as_chat(row, prompt)))
        return example, row

    def prompt(self, messages: list[dict[str, Any]]) -> list[int]:
        """The ids from which the model generates the next answer."""
        return self.tokens(self.template.prompt(messages))

    def asking(self, chat: Chat) -> list[int]:
        """The ids from which the model is taught to generate the chat's last answer."""
        lesson = next(self.template.lessons(chat))
        return self.tokens(lesson.text[: max(lesson.spans.values())[0]])

    @cached_property
    def answer(self) -> Callable[[str], list[int]]:
        """The ids that are taught for an answer, with its end of turn."""

        @cache
        def answer(text: str) -> list[int]:
            example = next(self.chat(Chat([ASKED, {"role": "assistant", "content": text}])))
            return example.ids[example.supervised.index(True) :]

        return answer

    def answer_start(self, messages: list[dict[str, Any]]) -> str:
        """The prompt, and what the model generates before the first word of its answer."""
        return (self.template.prompt(messages) + self.template.opening).rstrip(" ")  # a space is part of that word

    def decode_runs(self, example: Example) -> list[tuple[str, bool]]:
        """The example as text, in runs that are supervised or not."""
        runs = groupby(zip(example.ids, example.supervised, strict=True), key=lambda pair: pair[1])
        return [(self.tokenizer.decode([token for token, _ in run]), supervised) for supervised, run in runs]

    @cached_property
    def end_token(self) -> int | None:
        """The token that is taught at the end of an answer."""
        return self.answer("a")[-1] if self.eos else None
