"""Where the heads look when the model is about to give a needle's value."""

import random
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from diffattn.data.encoding import Encoder
from diffattn.evaluation.maps.reading import observe
from diffattn.evaluation.settings import Measure, Outcome, Settings, Task
from diffattn.evaluation.tasks.needles import DEPTHS, Haystack, build_haystack
from diffattn.inference.subject import Subject


def last_query_maps(subject: Subject, ids: list[int]) -> Tensor:
    """[layers, heads, keys]: each head's combined, signed map for the last token, scaled to sum to one."""
    by_layer = observe(subject.model, subject.tensor([ids]), layers=None, queries=[len(ids) - 1])
    signed = torch.stack([maps.signed[0, :, 0] for maps in by_layer.values()])
    return signed / signed.sum(-1, keepdim=True)


def sentence_of_each_token(example: Haystack, encoder: Encoder) -> tuple[list[int], Tensor]:
    """The prompt's ids, and for each its sentence of the context, or −1 for the template and the question."""
    text = example.prompt(encoder)
    encoded = encoder.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    sizes = [len(sentence) + 1 for sentence in example.sentences]
    bounds = torch.tensor([text.index(example.context), *sizes]).cumsum(0)
    last_characters = torch.tensor([end - 1 for _, end in encoded.offset_mapping])
    sentences = torch.bucketize(last_characters, bounds, right=True) - 1
    return encoded.input_ids, sentences.masked_fill(last_characters >= bounds[-1] - 1, -1)


class Attention(Task):
    name = "attention"
    measures: Mapping[str, Measure] = {
        "answer": Measure("attention on the answer, signed", style=".2%"),
        "rest": Measure("attention on the rest of the context, signed", style=".2%"),
        "answer_absolute": Measure("absolute attention on the answer", style=".2%"),
        "rest_absolute": Measure("absolute attention on the rest of the context", style=".2%"),
    }

    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        rng = random.Random(settings.seed + 1)
        depths = [DEPTHS[(index + 1) % len(DEPTHS)] for index in range(2 * settings.samples)]
        self.examples = [build_haystack("easy", min(settings.lengths), depth, encoder, rng) for depth in depths]

    def sizes(self, encoder: Encoder) -> list[int]:
        return [example.size(encoder) for example in self.examples]

    def run(self, subject: Subject) -> Outcome:
        found = subject.one_by_one(self.examples, partial(_shares, subject))
        shares = {key: torch.tensor([own[key] for own in found]) for key in self.measures}
        first = self.examples[0]
        details = {
            "example": {"sentences": first.sentences, "answer": first.asked[0][0], "attention": found[0]["sentences"]},
            "by_layer_and_head": {key: values.mean(0).tolist() for key, values in shares.items()},
        }
        return Outcome({key: values.flatten(1).mean(1).tolist() for key, values in shares.items()}, details)


def _shares(subject: Subject, example: Haystack) -> dict[str, Any]:
    """By layer and head for each measure, and as a mean over those for each sentence."""
    ids, sentences = sentence_of_each_token(example, subject.encoder)
    needle, _, _ = example.asked[0]
    signed = last_query_maps(subject, ids)
    absolute = signed.abs() / signed.abs().sum(-1, keepdim=True)
    by_token = signed.mean((0, 1))
    found = {"sentences": [by_token[sentences == i].sum().item() for i in range(len(example.sentences))]}
    for part, tokens in (("answer", sentences == needle), ("rest", (sentences >= 0) & (sentences != needle))):
        found[part] = signed[..., tokens].sum(-1).tolist()
        found[f"{part}_absolute"] = absolute[..., tokens].sum(-1).tolist()
    return found
