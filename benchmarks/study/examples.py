"""Builds the study's examples once, so that every arm sees the very same ones.

A context is a group of passages that share rare words. Each is the gold passage of one question, and a hard
distractor for the others, so one context serves many questions.
"""

import json
import random
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from diffattn.data.distractors import DistractorPool
from diffattn.data.encoding import Encoder
from diffattn.data.prompts import as_chat
from diffattn.data.records import Chat, Passage, Question, Text, contains_answer
from diffattn.errors import DataError
from diffattn_settings.recipe import DEFAULT_PROMPT

TRAIN_PASSAGES, TEST_PASSAGES = 4, 16
LONGEST = 1024  # tokens in a training example
CHATS_PER_PARAGRAPH, PARAGRAPH_WORDS = 3, range(100, 200)

Context = list[dict[str, Any]]  # rows of question, answers, title and context


def read_rows(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]


def write_rows(path: Path, rows: Sequence[Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    partial.rename(path)


def question(row: dict[str, Any], context: Context) -> Question:
    passages = [Passage(other["context"], gold=other is row) for other in context]
    return Question(row["question"], passages, row["answers"])


def split_by_title(rows: Context, held_out: int) -> tuple[Context, Context]:
    """At least `held_out` rows, and the rest. No article is on both sides."""
    articles = [list(group) for _, group in groupby(sorted(rows, key=lambda r: r["title"]), lambda r: r["title"])]
    random.Random(0).shuffle(articles)
    end = next((total for total in accumulate(map(len, articles)) if total >= held_out), len(rows))
    shuffled = [row for article in articles for row in article]
    return shuffled[:end], shuffled[end:]


def contexts(rows: Context, size: int) -> Iterator[Context]:
    """Every row once. No passage holds another row's answer, so the last few contexts may be smaller."""
    rng, pool = random.Random(0), DistractorPool(0)
    left = rng.sample(rows, len(rows))
    for row in left:
        pool.offer(question(row, [row]))
    while left:
        context = [left.pop()]
        ranked = pool.hardest(question(context[0], context), len(rows))
        rank = {passage.text: number for number, passage in enumerate(ranked)}
        for row in sorted(left, key=lambda row: rank.get(row["context"], len(rows))):
            if len(context) < size and not any(_answers(row, other) or _answers(other, row) for other in context):
                context.append(row)
        left = [row for row in left if not any(row is chosen for chosen in context)]
        yield rng.sample(context, len(context))


def _answers(holder: dict[str, Any], asker: dict[str, Any]) -> bool:
    return contains_answer(holder["context"], asker["answers"])


def passage_of_each_token(context: Context, encoder: Encoder, length: int) -> list[int]:
    """For the first `length` tokens of a chat about `context`. Those of the instruction and the questions get −1."""
    text = encoder.template.prompt(as_chat(question(context[0], context), DEFAULT_PROMPT).messages[:-1])
    offsets = encoder.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    passages, end = [-1] * length, 0
    for number, row in enumerate(context):
        start = text.index(row["context"], end)
        end = start + len(row["context"])
        for token, (first, last) in enumerate(offsets.offset_mapping):
            if first < end and last > start:
                passages[token] = number
    return passages


def chats(rows: Context, encoder: Encoder) -> list[dict[str, Any]]:
    """The passages with a first question, and then the other questions as further turns."""
    rng, built = random.Random(0), []
    for context in contexts(rows, TRAIN_PASSAGES):
        gold = rng.sample(range(len(context)), len(context))
        messages = as_chat(question(context[gold[0]], context), DEFAULT_PROMPT).messages
        for number in gold[1:]:
            messages += as_chat(question(context[number], []), "{context}Question: {question}").messages
        if len(ids := next(encoder.chat(Chat(messages))).ids) <= LONGEST:
            passages = passage_of_each_token(context, encoder, len(ids))
            built.append({"messages": messages, "ids": ids, "passages": passages, "gold": gold})
    return rng.sample(built, len(built))


def with_text(examples: list[dict[str, Any]], text: str, encoder: Encoder) -> list[dict[str, Any]]:
    """Every fourth example is a paragraph of `text`, for as long as they last."""
    paragraphs = [line.strip() for line in text.split("\n") if len(line.split()) in PARAGRAPH_WORDS]
    if not paragraphs:
        raise DataError(f"The training text has no line of {PARAGRAPH_WORDS[0]} to {PARAGRAPH_WORDS[-1]} words.")
    random.Random(0).shuffle(paragraphs)
    mixed = []
    for number, example in enumerate(examples, 1):
        mixed.append(example)
        if paragraphs and number % CHATS_PER_PARAGRAPH == 0:
            paragraph = paragraphs.pop()
            if len(pieces := list(encoder.text(Text(paragraph), LONGEST))) == 1:
                mixed.append({"text": paragraph, "ids": pieces[0].ids})
    return mixed


def steps_for(tokens: int, examples: Sequence[dict[str, Any]]) -> int:
    """How many of the examples it takes to reach `tokens`."""
    totals = list(accumulate(len(example["ids"]) for example in examples))
    if not totals or totals[-1] < tokens:
        raise DataError(f"The training rows give {sum(totals[-1:]):,} tokens, and the budget is {tokens:,}.")
    return next(number for number, total in enumerate(totals, 1) if total >= tokens)
