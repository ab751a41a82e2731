"""Time and peak memory of preparing a large JSONL file and a large SQuAD file, at a tenth of the size and in full.

Each size runs in a process of its own. The text is words of the packaged sample in random order.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import diffattn
from benchmarks.long_rows import peak_megabytes
from diffattn.evaluation.settings import SAMPLE_TEXT


def write_data(kind: str, size: float, path: Path) -> None:
    rng = random.Random(0)
    vocabulary = SAMPLE_TEXT.read_text("utf-8").split()

    def words(count: int) -> str:
        return " ".join(rng.choices(vocabulary, k=count))

    with path.open("w", encoding="utf-8") as stream:
        if kind == "jsonl":
            while stream.tell() < size:
                turns = [{"role": "user", "content": words(200)}, {"role": "assistant", "content": words(600)}]
                stream.write(json.dumps({"messages": turns}) + "\n")
            return
        stream.write('{"version": "1.1", "data": [')
        while stream.tell() < size:
            context = words(130)
            qas = [{"id": "0", "question": words(10), "answers": [{"text": a}]} for a in context.split()[::26]]
            stream.write(json.dumps({"title": words(2), "paragraphs": [{"context": context, "qas": qas}]}) + ",")
        stream.write("null]}")


def measure(model: str, kind: str, megabytes: float) -> tuple[int, float, float]:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "data.json"
        write_data(kind, 1e6 * megabytes, data)
        started = time.perf_counter()
        (report,) = diffattn.finetune(model, Path(folder) / "out", data=data, dry_run=True, seq_len=2048).data
        return report.examples, time.perf_counter() - started, peak_megabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--jsonl", type=float, default=1000, help="Its full size in MB.")
    parser.add_argument("--squad", type=float, default=100, help="Its full size in MB.")
    options = parser.parse_args()
    for kind, full_size in (("squad", options.squad), ("jsonl", options.jsonl)):
        if not full_size:
            continue
        for size in (full_size / 10, full_size):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                examples, seconds, peak = pool.apply(measure, (options.model, kind, size))
            print(f"{kind}, {size:,.0f} MB: {examples:,} examples in {seconds:.0f} s, peak {peak:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
