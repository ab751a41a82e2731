"""Multi-query associative recall (Arora et al., 2023, "Zoology"), with distractors.

An example lists pairs of a key and a value, and then asks for the values of several keys. The pairs that are never
asked for are the distractors. Only the answers are supervised.

Unlike in that paper, a pair is one token. One attention map can then find it, so the loss falls steadily. With two
tokens, models of this size stay at guessing for thousands of steps, and chance decides which of them gets further.
"""

import json
import random
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

KEYS, VALUES = [f"k{n}" for n in range(64)], [f"v{n}" for n in range(8)]
ASKED, MOST_DISTRACTORS = 8, 56
LONGEST = 3 * ASKED + MOST_DISTRACTORS


def example(rng: random.Random) -> list[dict[str, str]]:
    pairs = {key: rng.choice(VALUES) for key in rng.sample(KEYS, ASKED + rng.randint(0, MOST_DISTRACTORS))}
    turns = []
    for key in rng.sample(list(pairs), ASKED):
        turns += [{"role": "user", "content": key}, {"role": "assistant", "content": pairs[key]}]
    turns[0]["content"] = " ".join([*(f"{key}={value}" for key, value in pairs.items()), turns[0]["content"]])
    return turns


def write_task(folder: Path, examples: int) -> tuple[Path, Path]:
    """Returns the file of examples, and the folder of a tokenizer with one token for each key, value and pair."""
    tokens = ["?", *KEYS, *VALUES, *(f"{key}={value}" for key in KEYS for value in VALUES)]
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(tokens)}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for turn in messages %}{{ turn.content }} {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder / "tokenizer")
    rng = random.Random(0)
    with (folder / "recall.jsonl").open("w", encoding="utf-8") as rows:
        rows.writelines(json.dumps({"messages": example(rng)}) + "\n" for _ in range(examples))
    return folder / "recall.jsonl", folder / "tokenizer"
