"""The time and memory of preparing data, beside the time of the bare tokenizer on the same tokens. It needs Linux.

    python -m benchmarks.preparation --megabytes 200

Each figure comes from a process of its own, and those that are compared take turns. The rows are words of one file in
random order.
"""

import argparse
import json
import random
import resource
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

from transformers import AutoTokenizer

import diffattn
from benchmarks.markdown import table
from benchmarks.turns import Job, Span, run_in_turns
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


def bare(model: str, data: Path) -> list[Span]:
    """Only the tokenizer's calls are timed, on batches of 1,000 texts that are read and rendered already."""
    tokenizer = AutoTokenizer.from_pretrained(model)

    def rendered(record: Any) -> Any:
        if isinstance(record, Text):
            return record.text
        chat = as_chat(record, DEFAULT_PROMPT) if isinstance(record, Question) else record
        return tokenizer.apply_chat_template(chat.messages, tokenize=False)

    texts = (rendered(record) for _, record in read_records(str(data)))
    calls = []
    while batch := list(islice(texts, 1000)):
        started = perf_counter()
        tokenizer(batch, add_special_tokens=False, verbose=False)
        calls.append((started, perf_counter()))
    return calls


def until_training(model: str, data: Path, cache: Path) -> dict[str, Any]:
    """`finetune` with no flag, up to where its trainer would take the first step."""
    from diffattn.finetuning.trainer import DiffTrainer

    found: dict[str, Any] = {}
    usual = planning.prepare_inputs

    def prepare(*arguments: Any) -> Any:
        begun = perf_counter()
        inputs = usual(*arguments)
        peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        found.update(preparing=(begun, perf_counter()), megabytes=max(peaks) * 1024 / 1e6)
        found["fingerprint"] = inputs.reports[0].fingerprint
        return inputs

    started = perf_counter()
    with (
        tempfile.TemporaryDirectory(dir=data.parent) as scratch,
        patch("huggingface_hub.constants.HF_ASSETS_CACHE", str(cache)),
        patch.object(planning, "prepare_inputs", prepare),
        patch.object(DiffTrainer, "train", side_effect=StopIteration),
        suppress(StopIteration),
    ):
        diffattn.finetune(model, Path(scratch) / "out", data=data)
    return found | {"starting": (started, perf_counter())}


def measure(model: str, kind: str, megabytes: float, vocabulary: list[str], scratch: Path) -> list[str]:
    data = write_rows(rows_of(kind, vocabulary), megabytes, scratch / "data.jsonl")
    tenth = write_rows(rows_of(kind, vocabulary), megabytes / 10, scratch / "tenth.jsonl")
    peers = Job(partial(bare, model, data)), Job(partial(bare, model, data), cores=1)
    first, second = (Job(partial(until_training, model, data, scratch / "all")) for _ in range(2))
    single = Job(partial(until_training, model, data, scratch / "one"), cores=1)
    small = Job(partial(until_training, model, tenth, scratch / "tenth"))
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
    parser.add_argument("--megabytes", type=float, default=200)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--words", type=Path, default=SAMPLE_TEXT, help="A text file to take the words from.")
    options = parser.parse_args()
    vocabulary = options.words.read_text("utf-8").split()
    rows = []
    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(options.model, kind, options.megabytes, vocabulary, Path(scratch)))
    names = ["rows", "bare tokenizer", "preparing (over the tokenizer)", "one core over all: tokenizer, preparing"]
    print(table([*names, "peak at a tenth, and in full", "training starts after: first run, second run"], rows))


if __name__ == "__main__":
    main()
