"""Loss on text, overall and by position in the context; and loss on a fine-tuning run's held-out data."""

import math
from collections.abc import Sequence
from typing import ClassVar

import torch

from diffattn.data.encoding import Encoder, Example
from diffattn.evaluate.settings import Measure, Outcome, Settings, Task
from diffattn.evaluate.subject import Scored, Subject

# Neighbouring tokens are not independent, so intervals count blocks of this many as their units.
BLOCK_TOKENS = 64


def windows(settings: Settings, encoder: Encoder, length: int, most: int) -> list[list[int]]:
    """Pieces of the text that do not overlap, spread evenly over it."""
    ids, step = encoder.tokens(settings.corpus), length - len(encoder.bos)
    pieces = [encoder.bos + ids[start : start + step] for start in range(0, len(ids), step)]
    pieces = [piece for piece in pieces if len(piece) > 1]
    return pieces if len(pieces) <= most else [pieces[i * len(pieces) // most] for i in range(most)]


def unit_means(groups: Sequence[torch.Tensor]) -> list[float]:
    """A value for each group of tokens, weighted so that the mean of the values is the mean over all tokens."""
    size = sum(map(len, groups)) / len(groups)
    return [group.sum().item() / size for group in groups]


def block_losses(scored: Sequence[Scored]) -> list[float]:
    losses = torch.cat([piece.losses for piece in scored])
    return unit_means(losses.tensor_split(math.ceil(len(losses) / BLOCK_TOKENS)))


class Perplexity(Task):
    name = "perplexity"
    measures: ClassVar = {"loss": Measure("loss on text (log perplexity)", -1, ".4f")}
    ablated = counts_tokens = True

    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        self.examples = windows(settings, encoder, max(settings.lengths), 8 * settings.samples)

    def longest(self, encoder: Encoder) -> int:
        return max(map(len, self.examples))

    def run(self, subject: Subject) -> Outcome:
        scored = subject.score(self.examples)
        losses = torch.cat([piece.losses for piece in scored])
        by_position, start = [], 0
        while len(bucket := torch.cat([piece.losses[start : (stop := max(2 * start, 32))] for piece in scored])):
            by_position.append({"from": start + 1, "to": stop, "perplexity": bucket.mean().exp().item()})
            start = stop
        details = {"perplexity": losses.mean().exp().item(), "tokens": len(losses), "by_position": by_position}
        return Outcome({"loss": block_losses(scored)}, details)


class HeldOut(Task):
    """Only `retrofit` runs this: it knows which examples no model was trained on."""

    name = "held_out"
    measures: ClassVar = {"loss": Measure("loss on held-out data", -1, ".4f")}
    ablated = counts_tokens = True

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples

    def longest(self, encoder: Encoder) -> int:
        return max(len(example.ids) for example in self.examples)

    def run(self, subject: Subject) -> Outcome:
        pairs = zip(subject.score([example.ids for example in self.examples]), self.examples, strict=True)
        return Outcome({"loss": unit_means([scored.losses[example.supervised[1:]] for scored, example in pairs])})
