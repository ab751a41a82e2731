"""A loaded model, and the few ways in which it is scored."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from transformers import GenerationConfig

from diffattn.core.activity import doing
from diffattn.core.compat import CACHE_ARGUMENT
from diffattn.data.encoding import Encoder, Example
from diffattn.data.records import Chat
from diffattn.devices.ranks import Ranks
from diffattn.inference.batches import Batches
from diffattn.inference.classifying import as_rewarded, class_logits
from diffattn.inference.decoding import Prompted, replies
from diffattn.inference.likelihoods import Continued, likelihoods
from diffattn.inference.replies import Reply, Request, is_read_whole, reply_in
from diffattn.inference.sharing import Sharing
from diffattn.weights.inference import load_for_scoring, on_own_device
from diffattn.weights.loaded import Loaded
from diffattn.weights.loading import free_memory, keep_4bit_layout
from diffattn.weights.model import Checkpoint

T = TypeVar("T")
THOUGHT_TOKENS = 1024


@dataclass(frozen=True)
class Scored:
    """For each token that was scored."""

    losses: Tensor
    is_greedy: Tensor


@dataclass
class Subject:
    model: Any
    encoder: Encoder
    batch_size: int | None = None  # the most sequences at once. By default the free memory decides.
    sharing: Sharing = field(default_factory=Sharing)

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, dtype: torch.dtype, four_bit: bool, batch_size: int | None, **loading: Any
    ) -> Self:
        return cls(load_for_scoring(checkpoint, dtype, four_bit, **loading), Encoder(checkpoint.tokenizer), batch_size)

    @classmethod
    @contextmanager
    def opened(
        cls, model: Checkpoint, dtype: torch.dtype, four_bit: bool, batch_size: int | None, ranks: Ranks, scratch: Path
    ) -> Iterator[Self]:
        """All the `ranks` call this. A model of the user's own is left as it was."""
        subjects: list[Self] = []
        modes = {module: module.training for module in model.model.modules()} if isinstance(model, Loaded) else {}

        def load() -> None:
            if isinstance(model, Loaded):
                keep_4bit_layout(model.model)
                return subjects.append(cls(model.model.eval(), Encoder(model.tokenizer), batch_size))
            subjects.append(cls.load(model, dtype, four_bit, batch_size, scratch=scratch, **on_own_device(ranks.count)))

        free_memory()
        with doing("loading the model"):
            Sharing(ranks).each(load)
        subjects[0].sharing = Sharing(ranks)
        try:
            yield subjects[0]
        finally:
            for module, mode in modes.items():
                module.training = mode
            vars(subjects.pop()).clear()  # so that the model is freed, whoever still holds its subject
            free_memory()

    @cached_property
    def batches(self) -> Batches:
        return Batches(self.model, self.batch_size)

    def tensor(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(rows, device=self.model.device)

    def extend(self, tokens: list[int], cache: Any = None) -> tuple[Tensor, Any]:
        """The logits after `tokens`, and the cache with them in it."""
        only_last = {} if self.is_classifier else {"logits_to_keep": 1}
        output = self.model(self.tensor([tokens]), use_cache=True, **only_last, **{CACHE_ARGUMENT: cache})
        return output.logits[0, -1], getattr(output, CACHE_ARGUMENT, None)

    def one_by_one(self, examples: Sequence[T], measure: Callable[[T], Any]) -> list[Any]:
        return self.sharing.map(examples, lambda own: ({number: measure(own[number])} for number in own))

    # Likelihoods

    def continued(self, rows: Sequence[Continued]) -> list[list[Scored]]:
        found = self.sharing.map(rows, partial(likelihoods, self.batches))
        return [[Scored(torch.tensor(losses), torch.tensor(greedy).bool()) for losses, greedy in own] for own in found]

    def score(self, sequences: Sequence[list[int]], starts: Sequence[int] | None = None) -> list[Scored]:
        """Each from the token at its start, which is the second by default."""
        pairs = zip(sequences, starts or [1] * len(sequences), strict=True)
        return [scored for (scored,) in self.continued([Continued(ids[:at], [ids[at:]]) for ids, at in pairs])]

    def supervised(self, examples: Sequence[Example]) -> list[Scored]:
        """Only the tokens that training would teach."""
        starts = [example.supervised.index(True) for example in examples]
        scored = self.score([example.ids for example in examples], starts)
        masks = (example.supervised[start:] for example, start in zip(examples, starts, strict=True))
        return [Scored(own.losses[mask], own.is_greedy[mask]) for own, mask in zip(scored, masks, strict=True)]

    def mean_loss(self, examples: Sequence[Example]) -> float:
        return torch.cat([own.losses for own in self.supervised(examples)]).double().mean().item()

    def losses_of_options(
        self, prompts: Sequence[list[int]], options: Sequence[Sequence[Sequence[int]]]
    ) -> list[list[float]]:
        found = self.continued(list(map(Continued, prompts, options)))
        return [[option.losses.sum().item() for option in own] for own in found]

    # Classifiers

    @property
    def is_classifier(self) -> bool:
        return self.model.get_output_embeddings() is None

    def classify(self, sequences: Sequence[list[int]]) -> list[list[float]]:
        return self.sharing.map(sequences, partial(class_logits, self.batches))

    def rewards(self, chats: Sequence[Chat]) -> list[float]:
        return [reward for (reward,) in self.classify([as_rewarded(chat, self.encoder) for chat in chats])]

    # Replies

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        stops = self._stops()

        def prompted(request: Request) -> Prompted:
            thought = 0 if self.encoder.template.end_of_opening is None else THOUGHT_TOKENS
            room = max(min(request.limit + thought, self.batches.context - len(request.prompt)), 1)
            return Prompted(
                request.prompt, room, lambda ids: ids[-1] in stops or is_read_whole(ids, request, self.encoder)
            )

        own_settings = self.model.generation_config
        # Plain greedy decoding for all, whatever penalties the model's own settings ask for.
        self.model.generation_config = GenerationConfig(pad_token_id=0)
        try:
            found = self.sharing.map(list(map(prompted, requests)), partial(replies, self.batches))
        finally:
            self.model.generation_config = own_settings
        return [
            reply_in(ids[:-1] if ids[-1] in stops else ids, ids[-1] in stops, request, self.encoder)
            for ids, request in zip(found, requests, strict=True)
        ]

    def _stops(self) -> set[int | None]:
        """A template may end its turn with a token that neither the tokenizer nor the model calls its end."""
        own = self.model.generation_config.eos_token_id
        stops = {*self.encoder.eos, *(own if isinstance(own, list) else [own])}
        with suppress(ValueError):  # the template takes only chats of another kind
            stops.add(self.encoder.end_token)
        return stops
