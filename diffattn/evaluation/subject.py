"""A loaded model, and the few ways in which tasks use it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig

from diffattn.core.compat import CACHE_ARGUMENT
from diffattn.data.encoding import Encoder
from diffattn.weights.inference import load_for_scoring, token_losses
from diffattn.weights.loaded import Loaded
from diffattn.weights.loading import keep_4bit_layout
from diffattn.weights.model import Checkpoint

THOUGHT_TOKENS = 1024


@dataclass(frozen=True)
class Scored:
    """The scores of a sequence: one for each token after the first, or only for the last few."""

    losses: Tensor
    is_greedy: Tensor


@dataclass(frozen=True)
class Reply:
    text: str
    ended: bool  # by itself, and not at the limit of tokens


@dataclass
class Subject:
    model: Any
    encoder: Encoder
    batch_size: int = 1

    @classmethod
    def load(cls, checkpoint: Checkpoint, dtype: torch.dtype, four_bit: bool, batch_size: int, **loading: Any) -> Self:
        return cls._of(load_for_scoring(checkpoint, dtype, four_bit, **loading), checkpoint.tokenizer, batch_size)

    @classmethod
    @contextmanager
    def borrowed(cls, checkpoint: Loaded, batch_size: int) -> Iterator["Subject"]:
        """The user's own model, which is left as it was."""
        model = checkpoint.model
        generation = model.generation_config
        modes = {module: module.training for module in model.modules()}
        keep_4bit_layout(model)
        try:
            yield cls._of(model.eval(), checkpoint.tokenizer, batch_size)
        finally:
            model.generation_config = generation
            for module, mode in modes.items():
                module.training = mode

    @classmethod
    def _of(cls, model: Any, tokenizer: Any, batch_size: int) -> Self:
        encoder = Encoder(tokenizer)
        own = model.generation_config.eos_token_id
        own = [own] if isinstance(own, int) else own
        stops = sorted({*encoder.eos, *(own or [])})
        # Plain greedy decoding for all, whatever penalties the model's own settings ask for.
        model.generation_config = GenerationConfig(eos_token_id=stops or None, pad_token_id=min(stops, default=0))
        return cls(model, encoder, batch_size)

    def tensor(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(rows, device=self.model.device)

    def extend(self, tokens: list[int], cache: Any = None) -> tuple[Tensor, Any]:
        """The logits after `tokens`, and the cache with them in it."""
        output = self.model(self.tensor([tokens]), use_cache=True, logits_to_keep=1, **{CACHE_ARGUMENT: cache})
        return output.logits[0, -1], getattr(output, CACHE_ARGUMENT, None)

    def _batches(self, items: Sequence[Any]) -> Iterator[Sequence[Any]]:
        for start in tqdm(range(0, len(items), self.batch_size), unit="batch", disable=None, leave=False):
            yield items[start : start + self.batch_size]

    def score(self, sequences: Sequence[list[int]], last: int | None = None) -> list[Scored]:
        """Score sequences, or at least their `last` tokens. They are padded at the end, so no mask is needed."""
        scored = []
        for batch in self._batches(sequences):
            width = max(map(len, batch))
            first = 0 if last is None else max(min(map(len, batch)) - last - 1, 0)
            ids = self.tensor([row + [0] * (width - len(row)) for row in batch])
            logits = self.model(ids, use_cache=False, logits_to_keep=width - first).logits[:, first - width :]
            for row, row_ids, row_logits in zip(batch, ids, logits, strict=True):
                targets = row_ids[first + 1 : len(row)].to(logits.device)
                predicted = row_logits[: len(targets)]
                losses = token_losses(predicted, targets)
                scored.append(Scored(losses.cpu(), (predicted.argmax(-1) == targets).cpu()))
        return scored

    def complete(self, requests: Sequence[tuple[Sequence[int], int]]) -> list[Reply]:
        """Each request is a prompt, and the most tokens in its answer. A model that may think gets room for that."""
        replies = []
        stops = self.model.generation_config.eos_token_id or []
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        for batch in self._batches(requests):
            width = max(len(prompt) for prompt, _ in batch)
            ids = self.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt, _ in batch])
            mask = self.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt, _ in batch])
            room = max(limit for _, limit in batch)
            if self.encoder.template.end_of_opening is not None:
                room = max(room, min(room + THOUGHT_TOKENS, context - width))
            rows = self.model.generate(ids, attention_mask=mask, max_new_tokens=room)[:, width:].tolist()
            for row, (_, limit) in zip(rows, batch, strict=True):
                generated = list(takewhile(lambda token: token not in stops, row))
                answer = self._answer_in(generated)
                text = self.encoder.tokenizer.decode(answer[:limit], skip_special_tokens=True)
                replies.append(Reply(text, ended=len(generated) < len(row) and len(answer) < limit))
        return replies

    def _answer_in(self, generated: list[int]) -> list[int]:
        encoder = self.encoder
        if encoder.template.end_of_opening is None:
            return generated
        return encoder.tokens(encoder.template.answer_in(encoder.tokenizer.decode(generated)))
