"""Asks a model every question of a context, reading the context once.

The questions follow the context side by side: a mask hides them from each other, and each counts its positions from
the context's end. So each gets the answer that it would get alone.
"""

from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import DynamicCache

from benchmarks.study.examples import Context, passage_of_each_token, question
from diffattn.core.compat import CACHE_ARGUMENT
from diffattn.data.encoding import Encoder
from diffattn.data.prompts import as_chat
from diffattn.evaluation.subject import Subject
from diffattn.evaluation.tasks.qa import ANSWER_TOKENS, grade
from diffattn_settings.recipe import DEFAULT_PROMPT


class Branches:
    """Continuations of one prefix, in one cache."""

    def __init__(self, subject: Subject, prefix: list[int]) -> None:
        self.subject, self.start = subject, len(prefix)
        self.cache = subject.extend(prefix, DynamicCache())[1]
        self.owners: list[int] = []  # of each token after the prefix

    def extend(self, tokens: dict[int, list[int]], **options: Any) -> Any:
        """`tokens` is by branch. The output has them in that order."""
        model, positions, known = self.subject.model, list[int](), len(self.owners)
        for branch, ids in tokens.items():
            first = self.start + self.owners.count(branch)
            positions += range(first, first + len(ids))
            self.owners += [branch] * len(ids)
        owners = self.subject.tensor([self.owners])
        hidden = ~torch.eq(owners, owners.T).tril()[known:]
        mask = torch.nn.functional.pad(hidden, (self.start, 0)).to(model.dtype) * torch.finfo(model.dtype).min
        return model(
            self.subject.tensor([[token for ids in tokens.values() for token in ids]]),
            attention_mask=mask[None, None],
            position_ids=self.subject.tensor([positions]),
            **{CACHE_ARGUMENT: self.cache},
            **options,
        )

    def observe(self, tokens: dict[int, list[int]]) -> tuple[Any, Tensor]:
        """As `extend`, and also the combined maps: [layers, heads, new tokens, keys]."""
        model = self.subject.model
        usual = model.config._attn_implementation
        model.set_attn_implementation("eager")
        output = self.extend(tokens, output_attentions=True)
        model.set_attn_implementation(usual)
        return output, torch.cat([layer.float().cpu() for layer in output.attentions])


def _prompts(context: Context, encoder: Encoder) -> tuple[list[list[int]], int]:
    """The ids of each question's prompt, and how many they share."""
    prompts = [encoder.prompt(as_chat(question(row, context), DEFAULT_PROMPT).messages[:-1]) for row in context]
    return prompts, min(len(commonprefix(prompts)), min(map(len, prompts)) - 2)


@torch.no_grad()
def answer_losses(subject: Subject, context: Context) -> list[float]:
    """For each question, the negative log-probability of its first answer and the end of the turn."""
    prompts, shared = _prompts(context, subject.encoder)
    whole = [next(subject.encoder.chat(as_chat(question(row, context), DEFAULT_PROMPT))) for row in context]
    tails = {number: example.ids[shared:-1] for number, example in enumerate(whole)}
    logits = Branches(subject, prompts[0][:shared]).extend(tails).logits[0].split([len(t) for t in tails.values()])
    losses = []
    for example, found in zip(whole, logits, strict=True):
        targets, supervised = subject.tensor([example.ids[shared + 1 :]])[0], example.supervised[shared + 1 :]
        losses.append(cross_entropy(found[supervised].float(), targets[supervised], reduction="sum").item())
    return losses


@torch.no_grad()
def gold_while_copying(subject: Subject, context: Context) -> Tensor:
    """[layers, heads]: the attention on the gold passage from the first token of the right answer.

    That finds retrieval heads. A token earlier, an untrained model's heads do no better than uniform ones.
    """
    prompts, shared = _prompts(context, subject.encoder)
    branches = Branches(subject, prompts[0][:shared])
    branches.extend({number: ids[shared:] for number, ids in enumerate(prompts)}, logits_to_keep=1)
    starts = [subject.encoder.tokens(" " + row["answers"][0])[:1] for row in context]
    _, maps = branches.observe(dict(enumerate(starts)))
    passages = torch.tensor(passage_of_each_token(context, subject.encoder, maps.shape[-1]))
    return ((maps * (passages == torch.arange(len(context))[:, None])).sum(-1) / maps.sum(-1)).mean(-1)


@torch.no_grad()
def ask(subject: Subject, context: Context, heads: list[tuple[int, int]]) -> list[dict[str, Any]]:
    """For each question its greedy answer, its grades, and where the prompt's last token looks.

    Attention is averaged over all heads, and over the retrieval `heads` alone.
    """
    model, encoder = subject.model, subject.encoder
    prompts, shared = _prompts(context, encoder)
    branches = Branches(subject, prompts[0][:shared])
    branches.extend({number: ids[shared:-1] for number, ids in enumerate(prompts)}, logits_to_keep=1)
    output, maps = branches.observe({number: ids[-1:] for number, ids in enumerate(prompts)})

    passages = torch.tensor(passage_of_each_token(context, encoder, maps.shape[-1]))
    gold = passages == torch.arange(len(context))[:, None]
    shares = {}
    for suffix, weights in (("", maps), ("_absolute", maps.abs())):
        for name, tokens in (("gold", gold), ("irrelevant", (passages >= 0) & ~gold)):
            shares[name + suffix] = (weights * tokens).sum(-1) / weights.sum(-1)

    for name in ("gold", "irrelevant"):
        shares[f"{name}_in_retrieval_heads"] = torch.stack([shares[f"{name}_absolute"][place] for place in heads])

    stops, replies = model.generation_config.eos_token_id or [], {number: list[int]() for number in range(len(context))}
    going = list(replies)
    for step in range(ANSWER_TOKENS):
        chosen = dict(zip(going, output.logits[0].argmax(-1).tolist(), strict=True))
        for number in going:
            replies[number] += [chosen[number]] * (chosen[number] not in stops)
        going = [number for number in going if chosen[number] not in stops]
        if not going or step == ANSWER_TOKENS - 1:
            break
        output = branches.extend({number: [chosen[number]] for number in going})

    rows = []
    for number, row in enumerate(context):
        said = encoder.tokenizer.decode(replies[number], skip_special_tokens=True).strip().partition("\n")[0]
        attention = {name: round(values[..., number].mean().item(), 5) for name, values in shares.items()}
        rows.append({"prediction": said} | grade(said, question(row, context)) | attention)
    return rows
