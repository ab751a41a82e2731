"""The time and memory of preparing data, beside the time of the bare tokenizer on the same tokens. It needs Linux.

    python -m benchmarks.preparation --prose book.txt

The rows are the paragraphs of that file in their order. Give one that is large enough, since repeated text is prepared
more quickly. Each figure comes from a process of its own. Those that are compared take turns, so that a drift in the
machine's speed falls on all alike.
"""

import argparse
import json
import random
import re
import resource
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

from transformers import AutoTokenizer

import diffattn
from benchmarks.markdown import table
from benchmarks.turns import Job, Span, run_in_turns
from diffattn.data.preparing import Preparation
from diffattn.data.prompts import as_chat
from diffattn.data.readers import read_records
from diffattn.data.records import Question, Text
from diffattn.evaluation.settings import SAMPLE_TEXT
from diffattn_settings.recipe import DEFAULT_PROMPT

KINDS = ("file", "text", "chats", "dialogues", "questions")


def rows_of(kind: str, paragraphs: list[str]) -> Iterator[Any]:
    """`file` is one text file, and the others are JSON Lines. Questions come five to a passage, as in SQuAD."""
    rng, remaining = random.Random(0), cycle(paragraphs)

    def prose(least: int, most: int) -> str:
        return "\n\n".join(islice(remaining, rng.randint(least, most)))

    while True:
        if kind in ("file", "text"):
            yield {"text": prose(1, 16)}
        elif kind != "questions":
            turns = [("user", 1, 3), ("assistant", 1, 12)]
            if kind == "dialogues":
                turns = [("user", 1, 1), ("assistant", 1, 4)] * rng.randint(2, 4)
            yield {"messages": [{"role": role, "content": prose(*size)} for role, *size in turns]}
        else:
            words = (context := prose(1, 2)).split()
            for answer in rng.choices(words, k=5):
                answers = {"text": [answer], "answer_start": [context.index(answer)]}
                yield {
                    "id": "0",
                    "context": context,
                    "question": " ".join(rng.choices(words, k=10)),
                    "answers": answers,
                }


def write_rows(kind: str, paragraphs: list[str], megabytes: float, stem: Path) -> Path:
    rows, path = rows_of(kind, paragraphs), stem.with_suffix(".txt" if kind == "file" else ".jsonl")
    with path.open("w", encoding="utf-8") as stream:
        while stream.tell() < 1e6 * megabytes:
            row = next(rows)
            stream.write(row["text"] + "\n\n" if kind == "file" else json.dumps(row, ensure_ascii=False) + "\n")
    return path


def bare(model: str, data: Path) -> list[Span]:
    """Only the tokenizer's quickest call is timed, on batches of 1,000 texts that are read and rendered already.

    A text file is given to it in pieces of 4,000 characters or so, which suits it better than a few long texts.
    """
    tokenizer = AutoTokenizer.from_pretrained(model)

    def rendered(record: Any) -> Any:
        if isinstance(record, Text):
            return record.text
        chat = as_chat(record, DEFAULT_PROMPT) if isinstance(record, Question) else record
        return tokenizer.apply_chat_template(chat.messages, tokenize=False)

    texts = (rendered(record) for _, record in read_records(str(data)))
    if data.suffix == ".txt":
        texts = (piece for text in texts for piece in re.findall(r"(?s).{1,4000}\S*", text))
    calls = []
    while batch := list(islice(texts, 1000)):
        started = perf_counter()
        [found.ids for found in tokenizer.backend_tokenizer.encode_batch_fast(batch, add_special_tokens=False)]
        calls.append((started, perf_counter()))
    return calls


def until_training(model: str, data: Path, output: Path) -> dict[str, Any]:
    """`finetune` with no flag, up to where its trainer would take the first step."""
    from diffattn.finetuning.trainer import DiffTrainer

    found: dict[str, Any] = {}
    usual = Preparation.prepared

    def prepare(*arguments: Any) -> Any:
        begun = perf_counter()
        prepared = usual(*arguments)
        peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        found.update(preparing=(begun, perf_counter()), megabytes=max(peaks) * 1024 / 1e6)
        found["fingerprint"] = prepared.reports[0].fingerprint
        return prepared

    started = perf_counter()
    with (
        patch.object(Preparation, "prepared", prepare),
        patch.object(DiffTrainer, "train", side_effect=StopIteration),
        suppress(StopIteration),
    ):
        diffattn.finetune(model, output, data=data)
    return found | {"starting": (started, perf_counter())}


def measure(model: str, kind: str, megabytes: float, paragraphs: list[str], scratch: Path) -> list[str]:
    data = write_rows(kind, paragraphs, megabytes, scratch / "data")
    tenth = write_rows(kind, paragraphs, megabytes / 10, scratch / "tenth")
    peers = Job(partial(bare, model, data)), Job(partial(bare, model, data), cores=1)
    first, second = (Job(partial(until_training, model, data, scratch / "all")) for _ in range(2))
    single = Job(partial(until_training, model, data, scratch / "one"), cores=1)
    small = Job(partial(until_training, model, tenth, scratch / "small"))
    run_in_turns(*peers, first, single)
    run_in_turns(second, small)
    if len({job.result["fingerprint"] for job in (first, second, single)}) > 1:
        raise RuntimeError("The runs got different tokens.")
    peer, peer_on_one = (job.seconds(*job.result) for job in peers)
    ours, ours_on_one = (job.seconds(job.result["preparing"]) for job in (first, single))
    start, second_start = (job.seconds(job.result["starting"]) for job in (first, second))
    return [
        kind,
        f"{peer:.0f} s",
        f"{ours:.0f} s ({ours / peer:.2f})",
        f"{peer_on_one / peer:.2f}, {ours_on_one / ours:.2f}",
        f"{small.result['megabytes']:.0f} MB, {first.result['megabytes']:.0f} MB",
        f"{start:.0f} s, {second_start:.1f} s ({second_start / start:.2f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--prose", type=Path, default=SAMPLE_TEXT, help="A text file with a paragraph on each line.")
    options = parser.parse_args()
    paragraphs = [line.strip() for line in options.prose.read_text("utf-8").splitlines() if line.strip()]
    rows = []
    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(options.model, kind, options.megabytes, paragraphs, Path(scratch)))
    names = ["rows", "bare tokenizer", "preparing (over the tokenizer)", "one core over all: tokenizer, preparing"]
    print(table([*names, "peak at a tenth, and in full", "training starts after: first run, second run"], rows))


if __name__ == "__main__":
    main()
