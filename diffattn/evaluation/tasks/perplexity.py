"""Loss on text, overall and by position in the context; and loss on a fine-tuning run's held-out data."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import torch

from diffattn.data.encoding import Encoder, Example
from diffattn.data.overlap import text_marks
from diffattn.evaluation.settings import Measure, Outcome, Settings, Task
from diffattn.inference.subject import Scored, Subject

# Neighbouring tokens are not independent, so intervals count blocks of this many as their units.
BLOCK_TOKENS = 64
MOST_HELD_OUT = 1000


def unit_means(groups: Sequence[torch.Tensor]) -> list[float]:
    """A value for each group of tokens, weighted so that the mean of the values is the mean over all tokens."""
    size = sum(map(len, groups)) / len(groups)
    return [group.sum().item() / size for group in groups]


def in_blocks(losses: torch.Tensor) -> Sequence[torch.Tensor]:
    return losses.tensor_split(math.ceil(len(losses) / BLOCK_TOKENS))


def block_losses(scored: Sequence[Scored]) -> list[float]:
    return unit_means(in_blocks(torch.cat([piece.losses for piece in scored])))


class OnText(Task):
    """A task on windows of `--text`, without those that a model was trained on."""

    counts_tokens = True

    def __init__(self, settings: Settings, encoder: Encoder, length: int, most: int) -> None:
        """The windows do not overlap, and are spread evenly over the text."""
        ids = encoder.tokens(settings.corpus)
        step = length - len(encoder.bos)
        pieces = [encoder.bos + ids[start : start + step] for start in range(0, len(ids), step)]
        pieces = unseen = [piece for piece in pieces if len(piece) > 1]
        if settings.trained_on.files:
            sifted = settings.trained_on.sift((piece, text_marks(encoder.decode(piece))) for piece in pieces)
            unseen = [piece for piece, is_trained_on in sifted if not is_trained_on]
        self.examples = unseen if len(unseen) <= most else [unseen[i * len(unseen) // most] for i in range(most)]
        self.overlap = len(pieces) - len(unseen)
        if self.overlap:
            self.notes = [
                f"{self.overlap} of the text's {len(pieces)} windows overlap the training data, "
                f"and are left out of {self.name}."
            ]

    def sizes(self, encoder: Encoder) -> list[int]:
        return list(map(len, self.examples))


class Perplexity(OnText):
    name = "perplexity"
    measures: Mapping[str, Measure] = {
        "loss": Measure("loss on text (log perplexity)", -1, ".4f", "has a loss on the text of {}")
    }
    ablated = True

    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        super().__init__(settings, encoder, max(settings.lengths), 8 * settings.samples)

    def run(self, subject: Subject) -> Outcome:
        scored = subject.score(self.examples)
        losses = torch.cat([piece.losses for piece in scored])
        longest = max(len(piece.losses) for piece in scored)
        by_position = []
        start = 0
        while start < longest:
            stop = max(2 * start, 32)
            bucket = torch.cat([piece.losses[start:stop] for piece in scored])
            by_position.append({"from": start + 1, "to": stop, "perplexity": bucket.mean().exp().item()})
            start = stop
        details = {"perplexity": losses.mean().exp().item(), "tokens": len(losses), "by_position": by_position}
        return Outcome({"loss": block_losses(scored)}, details)


class HeldOut(Task):
    """The loss on held-out examples. Only an experiment runs it, since it knows what no model was trained on."""

    name = "held_out"
    measures: Mapping[str, Measure] = {
        "loss": Measure("loss on held-out data", -1, ".4f", "has a held-out loss of {}"),
        "right": Measure("top token right"),
    }
    ablated = True
    counts_tokens = True

    def __init__(self, examples: Iterable[Example], overlap: int = 0) -> None:
        first = list(islice(examples, MOST_HELD_OUT + 1))
        self.examples = first[:MOST_HELD_OUT]
        self.overlap = overlap
        # Copies of an example are not independent, so they make one unit.
        self._copies = Counter((tuple(example.ids), tuple(example.supervised)) for example in self.examples)
        self.notes: list[str] = []
        if overlap:
            self.notes.append(f"{overlap} held-out examples overlap the training data, and are left out.")
        if len(first) > MOST_HELD_OUT:
            self.notes.append(f"The report scores the first {MOST_HELD_OUT} held-out examples.")

    def sizes(self, encoder: Encoder) -> list[int]:
        return [len(example.ids) for example in self.examples]

    def run(self, subject: Subject) -> Outcome:
        scored = subject.supervised([Example(list(ids), list(supervised)) for ids, supervised in self._copies])
        losses = [piece.losses.repeat(copies) for piece, copies in zip(scored, self._copies.values(), strict=True)]
        right = [piece.is_greedy.repeat(copies) for piece, copies in zip(scored, self._copies.values(), strict=True)]
        return Outcome({"loss": unit_means(losses), "right": unit_means(right)})
