"""N facts hidden in prose, R of them asked for."""

import math
import random
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, islice, permutations, product
from statistics import fmean

from diffattn.data.encoding import Encoder
from diffattn.errors import SettingsError
from diffattn.evaluation.settings import SAMPLE_TEXT, Measure, Outcome, Settings, Task
from diffattn.inference.subject import Subject

DEPTHS = (0.0, 0.5, 1.0)
_WORDS = "amber birch cobalt dune ember fjord garnet heron iris juniper kestrel lotus".split()
_TOKENS_PER_HARD_NEEDLE = 40  # about half of a hard context is needles


def _statement(key: str) -> str:
    return f"The combination of safe {key} is"


@dataclass(frozen=True)
class Haystack:
    setting: str  # "easy": N = 4, R = 1, keys are words. "hard": many needles, R = 2, keys are anagrams
    length: int
    depth: float  # of the needles that are asked for
    sentences: list[str]
    asked: list[tuple[int, str, str]]  # (index of the sentence, key, value)

    @property
    def context(self) -> str:
        return " ".join(self.sentences)

    def prompt(self, encoder: Encoder) -> str:
        """The text up to the first value. It begins the answer for the model, so that style does not count."""
        keys = " and of ".join(f"safe {key}" for _, key, _ in self.asked)
        text = encoder.answer_start(
            [{"role": "user", "content": f"{self.context}\n\nTell me the combination of {keys}."}]
        )
        return text + ("" if text[-1].isspace() else " ") + _statement(self.asked[0][1])

    def _answer(self) -> list[str]:
        """What follows the prompt: a value, the words before the next one, and so on."""
        parts = [part for _, key, value in self.asked for part in (f". {_statement(key)}", f" {value}")]
        return parts[1:]

    def encode(self, encoder: Encoder) -> tuple[list[int], list[slice]]:
        """The prompt and the whole answer, and where each value stands, counted from the end."""
        prompt, answer = self.prompt(encoder), self._answer()
        # The words before the answer decide how it is cut into tokens, and the long context does not.
        ends = [len(encoder.tokens(text)) for text in accumulate(answer, initial=prompt[-200:])]
        spans = [
            slice(start - ends[-1], stop - ends[-1] or None) for start, stop in zip(ends[::2], ends[1::2], strict=True)
        ]
        return encoder.tokens("".join([prompt, *answer])), spans

    def size(self, encoder: Encoder) -> int:
        return len(encoder.tokens("".join([self.prompt(encoder), *self._answer()])))


def _anagrams(count: int, rng: random.Random) -> list[str]:
    size = 4
    while math.factorial(size) < count:
        size += 1
    letters = rng.sample("BCDFGHKLMNPRSTVZ", size)
    anagrams = ["".join(order) for order in islice(permutations(letters), max(count, 24))]
    return rng.sample(anagrams, count)


def build_haystack(setting: str, length: int, depth: float, encoder: Encoder, rng: random.Random) -> Haystack:
    if setting == "easy":
        keys = rng.sample(_WORDS, 4)
        wanted = 1
    else:
        keys = _anagrams(max(length // _TOKENS_PER_HARD_NEEDLE, 3), rng)
        wanted = 2
    values = [str(value) for value in rng.sample(range(10_000, 100_000), len(keys))]
    needles = [f"{_statement(key)} {value}." for key, value in zip(keys, values, strict=True)]
    prose = re.split(r"(?<=\.)\s+", SAMPLE_TEXT.read_text(encoding="utf-8").strip())
    first = rng.randrange(len(prose))
    places = [rng.random() for _ in needles]

    def with_filler(count: int) -> Haystack:
        sentences = [prose[(first + i) % len(prose)] for i in range(count)]
        for needle, place in zip(needles[wanted:], places, strict=False):
            sentences.insert(round(place * len(sentences)), needle)
        at = round(depth * len(sentences))
        sentences[at:at] = needles[:wanted]
        # Asked for in reverse, so that the second value is not found by copying on from the first.
        asked = [(at + i, keys[i], values[i]) for i in reversed(range(wanted))]
        return Haystack(setting, length, depth, sentences, asked)

    @cache
    def size(count: int) -> int:
        return with_filler(count).size(encoder)

    if size(0) > length:
        raise SettingsError(f"A length of {length} tokens cannot hold the needles and the question. Raise --lengths.")
    guess = min(length // 32, len(prose)) + 1
    most = (length - size(0)) * guess // (size(guess) - size(0))
    while size(most) > length:
        most -= 1
    while size(most + 1) <= length:
        most += 1
    return with_filler(most)


class Needles(Task):
    name = "needles"
    measures: Mapping[str, Measure] = {
        kind: Measure(f"needles found, {kind}", 1, says=f"finds {{}} of the {kind} needles")
        for kind in ("easy", "hard")
    }
    ablated = True

    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        rng = random.Random(settings.seed)
        cells = product(self.measures, settings.lengths, DEPTHS, range(settings.samples))
        self.examples = [build_haystack(setting, length, depth, encoder, rng) for setting, length, depth, _ in cells]

    def sizes(self, encoder: Encoder) -> list[int]:
        return [example.size(encoder) for example in self.examples]

    def run(self, subject: Subject) -> Outcome:
        """A value is found if greedy decoding would write it, given the answer so far."""
        encoded = [example.encode(subject.encoder) for example in self.examples]
        scored = subject.score([ids for ids, _ in encoded], [len(ids) + spans[0].start for ids, spans in encoded])
        outcome = Outcome({setting: [] for setting in self.measures})
        cells: dict[tuple[str, int, float], list[float]] = {}
        for example, (_, spans), result in zip(self.examples, encoded, scored, strict=True):
            found = fmean(bool(result.is_greedy[span].all()) for span in spans)
            outcome.scores[example.setting].append(found)
            cells.setdefault((example.setting, example.length, example.depth), []).append(found)
        outcome.details["cells"] = [
            {"setting": setting, "length": length, "depth": depth, "found": fmean(found)}
            for (setting, length, depth), found in cells.items()
        ]
        return outcome
