"""Many-shot classification, by the number of shots, and how much the order of the shots matters."""

import copy
import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import fmean

from diffattn.data.encoding import Encoder
from diffattn.errors import SettingsError
from diffattn.evaluation.settings import Measure, Outcome, Settings, Task
from diffattn.inference.likelihoods import Continued
from diffattn.inference.prompts import common_start
from diffattn.inference.subject import Subject

ORDERS = 3
_INPUT = "Input:"
_LABELS = "ABCD"  # they mean nothing, so the classes can only be learned from the shots
_CLASSES = (
    "dog cat horse sheep goat rabbit tiger wolf mouse deer fox bear lion camel monkey donkey".split(),
    "apple pear plum cherry grape lemon mango peach melon banana orange fig lime apricot papaya berry".split(),
    "hammer wrench drill chisel saw shovel axe pliers rake spade trowel clamp mallet crowbar file knife".split(),
    "shirt coat scarf jacket sock glove hat dress skirt boot belt sweater vest cap gown apron".split(),
)
_FRAMES = ("I saw the {}", "a picture of a {}", "she likes this {}", "one more {} today")
_QUERY_WORDS = 6  # of each class, kept out of the shots


def _line(text: str) -> str:
    return f"{_INPUT} {text}\nLabel:"


def _shot(classes: list[list[str]], label: int, rng: random.Random) -> str:
    frame = rng.choice(_FRAMES)
    word = rng.choice(classes[label][_QUERY_WORDS:])
    return f"{_line(frame.format(word))} {_LABELS[label]}\n\n"


@dataclass(frozen=True)
class Shots:
    count: int
    order: int
    text: str
    queries: list[tuple[str, int]]

    def encode(self, encoder: Encoder) -> tuple[list[int], list[Continued]]:
        """The tokens that all the queries begin with, and the rest of each, with the first token of every label."""
        shots = self.text + _INPUT
        rows = []
        for query, _ in self.queries:
            texts = (f"{query.removeprefix(_INPUT)} {label}" for label in _LABELS)
            labelled = [encoder.continuation(shots[-64:], text) for text in texts]
            stem = common_start(labelled)
            rows.append(Continued(stem, [[ids[len(stem)]] for ids in labelled]))
        return encoder.bos + encoder.tokens(shots), rows

    def length(self, encoder: Encoder) -> int:
        """The tokens of the shots with the longest query and its label."""
        longest = max((query for query, _ in self.queries), key=lambda query: len(encoder.tokens(query)))
        return len(encoder.bos) + len(encoder.tokens(self.text + longest)) + 2


class ICL(Task):
    name = "icl"
    measures: Mapping[str, Measure] = {
        "accuracy": Measure("many-shot accuracy", 1, says="labels {} of the many-shot queries rightly")
    }

    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        rng = random.Random(settings.seed)
        classes = [rng.sample(words, len(words)) for words in rng.sample(_CLASSES, len(_CLASSES))]
        queries = [
            (_line(frame.format(words[index])), label)
            for frame, index in product(_FRAMES, range(_QUERY_WORDS))
            for label, words in enumerate(classes)
        ][: 4 * settings.samples]
        self.examples = []
        if len(queries) < 4 * settings.samples:
            self.notes = [f"The icl task has only {len(queries)} queries, however high --samples is."]
        for count in (4, 16, 48, 128, 384, 1024):
            shots = [_shot(classes, index % len(classes), rng) for index in range(count)]
            orders = [Shots(count, order, "".join(rng.sample(shots, count)), queries) for order in range(ORDERS)]
            if max(order.length(encoder) for order in orders) > max(settings.lengths):
                break
            self.examples += orders
        if not self.examples:
            raise SettingsError(f"{max(settings.lengths)} tokens cannot hold four shots. Raise --lengths.")

    def sizes(self, encoder: Encoder) -> list[int]:
        return [example.length(encoder) for example in self.examples]

    def run(self, subject: Subject) -> Outcome:
        right = [self._classify(subject, example) for example in self.examples]
        by_shots = []
        for start in range(0, len(right), ORDERS):
            accuracies = [fmean(answers) for answers in right[start : start + ORDERS]]
            spread = max(accuracies) - min(accuracies)
            by_shots.append({"shots": self.examples[start].count, "accuracy": fmean(accuracies), "spread": spread})
        return Outcome({"accuracy": [fmean(answers) for answers in zip(*right, strict=True)]}, {"by_shots": by_shots})

    @staticmethod
    def _classify(subject: Subject, example: Shots) -> list[bool]:
        """Each query picks the label whose first token is likeliest."""
        shots, rows = example.encode(subject.encoder)
        if subject.batches.can_merge and example.length(subject.encoder) <= subject.batches.longest_together:
            losses = subject.losses_of_options([[*shots, *row.prompt] for row in rows], [row.options for row in rows])
        else:
            (losses,) = subject.one_by_one([rows], partial(_one_at_a_time, subject, shots))
        return [own.index(min(own)) == label for own, (_, label) in zip(losses, example.queries, strict=True)]


def _one_at_a_time(subject: Subject, shots: list[int], rows: list[Continued]) -> list[list[float]]:
    """For a model whose cache cannot be shared within a batch. Each query gets a copy of it."""
    _, cache = subject.extend(shots)
    before = shots if cache is None else []  # some architectures keep their state elsewhere
    logits = (subject.extend([*before, *row.prompt], copy.deepcopy(cache))[0] for row in rows)
    return [(-own[[token for (token,) in row.options]]).tolist() for own, row in zip(logits, rows, strict=True)]
