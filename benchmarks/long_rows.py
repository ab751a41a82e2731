"""Time and memory of preparing long lines and long chats, at a usual size and at ten times that.

    python benchmarks/long_rows.py [--model MODEL]

Each size runs in a process of its own. Memory is the rise of its peak while the data is prepared.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import diffattn
from diffattn.evaluation.settings import SAMPLE_TEXT

USUAL = {"characters on one line": 1_500_000, "turns in a chat": 500}
CHATS = 50


def write_data(kind: str, size: int, folder: Path) -> Path:
    words = SAMPLE_TEXT.read_text(encoding="utf-8").split()
    if kind == "characters on one line":
        with (folder / "data.txt").open("w", encoding="utf-8") as stream:
            while stream.tell() < size:
                stream.write(" ".join(words)[: size - stream.tell()])
        return folder / "data.txt"
    turns = [{"role": ("user", "assistant")[n % 2], "content": " ".join(words[n % 99 :][:12])} for n in range(size)]
    short = {"messages": turns[:2]}  # the long ones may not fit the model's context, and half of the rows must
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, [short, {"messages": turns}] * CHATS)))
    return folder / "data.jsonl"


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure(model: str, kind: str, size: int) -> tuple[float, float]:
    def prepare(size: int) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as folder:
            data = write_data(kind, size, Path(folder))
            started = time.perf_counter()
            diffattn.finetune(model, Path(folder) / "out", data=data, dry_run=True, held_out_examples=0)
            return time.perf_counter() - started, peak_megabytes()

    prepare(10)  # loads what any run loads
    fixed_seconds, fixed_memory = prepare(10)
    seconds, memory = prepare(size)
    return seconds - fixed_seconds, memory - fixed_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    for kind, usual in USUAL.items():
        found = []
        for size in (usual, 10 * usual):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found.append(pool.apply(measure, (model, kind, size)))
            print(f"{size:>10,} {kind}: {found[-1][0]:.1f} s, {found[-1][1]:.0f} MB", flush=True)
        (seconds, memory), (more_seconds, more_memory) = found
        print(
            f"Ten times the size takes {more_seconds / seconds:.1f}× the time and {more_memory - memory:.0f} MB more."
        )


if __name__ == "__main__":
    main()
