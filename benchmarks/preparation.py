"""The time and memory of preparing data, beside the time of the bare tokenizer on the same tokens. It needs Linux.

    python -m benchmarks.preparation --megabytes 200

Each figure comes from a process of its own. The rows are words of one file in random order.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

from transformers import AutoTokenizer

import diffattn
from benchmarks.markdown import table
from diffattn.data.prompts import as_chat
from diffattn.data.readers import read_records
from diffattn.data.records import Question, Text
from diffattn.evaluation.settings import SAMPLE_TEXT
from diffattn.finetuning import planning
from diffattn_settings.recipe import DEFAULT_PROMPT

KINDS = ("text", "chats", "dialogues", "questions")


def rows_of(kind: str, vocabulary: list[str]) -> Iterator[Any]:
    """Texts and chats have 800 words on average. Questions come five to a passage, as in SQuAD."""
    rng = random.Random(0)

    def words(least: int, most: int) -> str:
        return " ".join(rng.choices(vocabulary, k=rng.randint(least, most)))

    while True:
        if kind == "text":
            yield {"text": words(50, 1500)}
        elif kind != "questions":
            turns = [("user", 20, 380), ("assistant", 60, 1140)]
            if kind == "dialogues":
                turns = [("user", 10, 130), ("assistant", 30, 370)] * rng.randint(2, 4)
            yield {"messages": [{"role": role, "content": words(*size)} for role, *size in turns]}
        else:
            context = words(60, 200)
            for answer in rng.sample(context.split(), 5):
                answers = {"text": [answer], "answer_start": [context.index(answer)]}
                yield {"id": "0", "context": context, "question": words(6, 14), "answers": answers}


def write_rows(rows: Iterator[Any], megabytes: float, path: Path) -> Path:
    with path.open("w", encoding="utf-8") as stream:
        while stream.tell() < 1e6 * megabytes:
            stream.write(json.dumps(next(rows), ensure_ascii=False) + "\n")
    return path


def bare(model: str, data: Path) -> float:
    """Only the tokenizer's calls are timed, on batches of 1,000 texts that are read and rendered already."""
    tokenizer = AutoTokenizer.from_pretrained(model)

    def rendered(record: Any) -> Any:
        if isinstance(record, Text):
            return record.text
        chat = as_chat(record, DEFAULT_PROMPT) if isinstance(record, Question) else record
        return tokenizer.apply_chat_template(chat.messages, tokenize=False)

    texts = (rendered(record) for _, record in read_records(str(data)))
    seconds = 0.0
    while batch := list(islice(texts, 1000)):
        started = time.perf_counter()
        tokenizer(batch, add_special_tokens=False, verbose=False)
        seconds += time.perf_counter() - started
    return seconds


def until_training(model: str, data: Path, cores: int | None = None) -> dict[str, Any]:
    """`finetune` with no flag, up to where its trainer would take the first step."""
    from diffattn.finetuning.trainer import DiffTrainer

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    found: dict[str, Any] = {}
    usual = planning.prepare_inputs

    def prepare(*arguments: Any) -> Any:
        begun = time.perf_counter()
        inputs = usual(*arguments)
        peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        found.update(preparing=time.perf_counter() - begun, megabytes=max(peaks) * 1024 / 1e6)
        found["fingerprint"] = inputs.reports[0].fingerprint
        return inputs

    started = time.perf_counter()
    with (
        tempfile.TemporaryDirectory(dir=data.parent) as scratch,
        patch.object(planning, "prepare_inputs", prepare),
        patch.object(DiffTrainer, "train", side_effect=StopIteration),
        suppress(StopIteration),
    ):
        diffattn.finetune(model, Path(scratch) / "out", data=data)
    return found | {"starting": time.perf_counter() - started}


def alone(cache: Path, work: Callable[..., Any], *arguments: Any) -> Any:
    os.environ["HF_ASSETS_CACHE"] = str(cache)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def measure(model: str, kind: str, megabytes: float, rounds: int, vocabulary: list[str], scratch: Path) -> list[str]:
    data = write_rows(rows_of(kind, vocabulary), megabytes, scratch / "data.jsonl")
    tenth = write_rows(rows_of(kind, vocabulary), megabytes / 10, scratch / "tenth.jsonl")
    before = alone(scratch, bare, model, data)
    first, second = (alone(scratch / "all", until_training, model, data) for _ in range(2))
    after = alone(scratch, bare, model, data)
    peer = (before + after) / 2  # so that a drift in the machine's speed favours neither
    single = alone(scratch / "one", until_training, model, data, 1)
    gains = [single["preparing"] / first["preparing"]]
    for number in range(1, rounds):
        both, one = (alone(scratch / f"{number}-{cores}", until_training, model, data, cores) for cores in (None, 1))
        gains.append(one["preparing"] / both["preparing"])
    small = alone(scratch / "tenth", until_training, model, tenth)
    if len({run["fingerprint"] for run in (first, second, single)}) > 1:
        raise RuntimeError("The runs got different tokens.")
    return [
        kind,
        f"{before:.0f} s, {after:.0f} s",
        f"{first['preparing']:.0f} s ({first['preparing'] / peer:.2f})",
        f"{median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})",
        f"{small['megabytes']:.0f} MB, {first['megabytes']:.0f} MB",
        f"{first['starting']:.0f} s, {second['starting']:.1f} s ({second['starting'] / first['starting']:.2f})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=float, default=200)
    parser.add_argument("--rounds", type=int, default=1, help="Of the comparison with one core.")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--words", type=Path, default=SAMPLE_TEXT, help="A text file to take the words from.")
    options = parser.parse_args()
    vocabulary = options.words.read_text("utf-8").split()
    rows = []
    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(options.model, kind, options.megabytes, options.rounds, vocabulary, Path(scratch)))
    names = ["rows", "bare tokenizer, before and after", "preparing (over the tokenizer)", "one core, over all"]
    print(table([*names, "peak at a tenth, and in full", "training starts after: first run, second run"], rows))


if __name__ == "__main__":
    main()
