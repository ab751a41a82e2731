"""The two calls of `pretrain` in the study, with their data and sizes."""

import json
import random
import textwrap
from pathlib import Path
from typing import Any

import diffattn
from benchmarks.pretraining import recall
from diffattn.experiments.pretrain.configs import initial_spread

SHARED: dict[str, Any] = {"variant": "paper,v2", "control": True, "seeds": 3, "save_every": 500}
TEXT_SIZES, TEXT_TOKENS = [(48, 2), (72, 3), (96, 4)], 1_000_000  # width, layers
TEXT_STEP: dict[str, Any] = {"seq_len": 128, "batch_size": 8}
RECALL_SIZES, RECALL_EXAMPLES = [(16, 2), (24, 2), (32, 2)], 24_000
_PASSAGE_CHARS = 4000


def write_configs(folder: Path, sizes: list[tuple[int, int]], context: int, head_size: int, tied: bool) -> list[Path]:
    paths = []
    for width, layers in sizes:
        shape: dict[str, Any] = {
            "hidden_size": width,
            "num_hidden_layers": layers,
            "num_attention_heads": width // head_size,
        }
        shape |= {"intermediate_size": 8 * width // 3, "max_position_embeddings": context}
        shape["initializer_range"] = initial_spread(width)
        paths.append(folder / f"{width}x{layers}.json")
        paths[-1].write_text(json.dumps({"model_type": "llama", "tie_word_embeddings": tied, **shape}))
    return paths


def write_passages(books: Path, folder: Path) -> None:
    """Two halves of the books' passages, shuffled. The second is kept for training on."""
    texts = (" ".join(path.read_text("latin-1").split()) for path in sorted(books.glob("*.txt")))
    passages = [passage for text in texts for passage in textwrap.wrap(text, _PASSAGE_CHARS, break_on_hyphens=False)]
    random.Random(0).shuffle(passages)
    for name, half in (("first", passages[::2]), ("second", passages[1::2])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": passage}) + "\n" for passage in half))


def pretrain_on_text(out: Path, books: Path, scale: float) -> dict[str, Any]:
    (inputs := out / "text-inputs").mkdir(exist_ok=True)
    write_passages(books, inputs)
    return diffattn.pretrain(
        write_configs(inputs, TEXT_SIZES, TEXT_STEP["seq_len"], head_size=24, tied=True),
        out / "text",
        data=inputs / "first.jsonl",
        tokens=round(scale * TEXT_TOKENS),
        lr=[3e-3, 6e-3, 1.2e-2],
        vocab_size=512,
        held_out_examples=256,
        eval_every=max(round(125 * scale), 1),
        tasks="outliers,quantization",
        samples=16,
        **TEXT_STEP,
        **SHARED,
    ).results


def pretrain_on_recall(out: Path, scale: float) -> dict[str, Any]:
    (inputs := out / "recall-inputs").mkdir(exist_ok=True)
    data, tokenizer = recall.write_task(inputs, round(scale * RECALL_EXAMPLES))
    return diffattn.pretrain(
        write_configs(inputs, RECALL_SIZES, recall.LONGEST, head_size=8, tied=False),
        out / "recall",
        data=data,
        tokenizer=tokenizer,
        seq_len=recall.LONGEST,
        lr=[5e-3, 1e-2, 2e-2],
        batch_size=16,
        held_out_examples=400,
        eval_every=max(round(200 * scale), 1),
        tasks="outliers",
        samples=1,
        **SHARED,
    ).results
