"""Many-shot classification, by the number of shots, and how much the order of the shots matters."""

import copy
import random
from dataclasses import dataclass
from itertools import product, takewhile
from statistics import fmean
from typing import ClassVar

from diffattn.data.encoding import Encoder
from diffattn.errors import SettingsError
from diffattn.evaluation.settings import Measure, Outcome, Settings, Task
from diffattn.evaluation.subject import Subject

ORDERS = 3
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
    return f"Input: {text}\nLabel:"


def _shot(classes: list[list[str]], label: int, rng: random.Random) -> str:
    frame = rng.choice(_FRAMES)
    word = rng.choice(classes[label][_QUERY_WORDS:])
    return f"{_line(frame.format(word))} {_LABELS[label]}\n\n"


def _common_start(rows: list[list[int]]) -> list[int]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]


@dataclass(frozen=True)
class Shots:
    count: int
    order: int
    text: str
    queries: list[tuple[str, int]]

    def length(self, encoder: Encoder) -> int:
        """The tokens of the shots with the longest query and its label."""
        return len(encoder.bos) + max(len(encoder.tokens(self.text + query)) for query, _ in self.queries) + 2


class ICL(Task):
    name = "icl"
    measures: ClassVar = {"accuracy": Measure("many-shot accuracy", 1)}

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
        """The shots are run once. Each query then picks the label whose first token is likeliest."""
        encoder = subject.encoder
        options = [
            [encoder.bos + encoder.tokens(f"{example.text}{query} {label}") for label in _LABELS]
            for query, _ in example.queries
        ]
        stems = [_common_start(labelled) for labelled in options]
        shared = _common_start(stems)[:-1]
        _, cache = subject.extend(shared)
        start = 0 if cache is None else len(shared)  # some architectures keep their state elsewhere
        right = []
        for stem, labelled, (_, label) in zip(stems, options, example.queries, strict=True):
            logits, _ = subject.extend(stem[start:], copy.deepcopy(cache))
            first_tokens = [ids[len(stem)] for ids in labelled]
            right.append(logits[first_tokens].argmax().item() == label)
        return right
