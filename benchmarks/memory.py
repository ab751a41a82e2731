"""The estimated peak memory of `finetune` beside the measured one. Each run has a process of its own."""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import torch

import diffattn
from diffattn.evaluation.settings import SAMPLE_TEXT


def peak_bytes() -> int:
    """On a GPU, what PyTorch reserved at most, and what else is on the card. On a CPU, the peak resident size."""
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        return torch.cuda.max_memory_reserved() + total - free - torch.cuda.memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def measure(model: Path, settings: dict[str, Any]) -> tuple[int, int]:
    """Two steps of two micro-batches, so that the gradients and Adam's state are there at the peak."""
    with tempfile.TemporaryDirectory() as scratch:
        rows = [{"text": SAMPLE_TEXT.read_text("utf-8") * (1 + settings["seq_len"] // 200)}]
        short = {"max_steps": 2, "batch_size": 2, "held_out_examples": 0}
        result = diffattn.finetune(model, Path(scratch) / "out", data=rows, **short | settings)
    return result.estimated_memory or 0, peak_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--recipes", nargs="+", default=["lora", "second-map", "full"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 2048])
    parser.add_argument("--settings", type=json.loads, default={}, help="More settings of the recipe, as JSON.")
    options = parser.parse_args()
    print("| recipe | tokens | estimated, GB | measured, GB | ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        model = diffattn.convert(options.source, Path(scratch) / "model", verify=False).output
        for recipe, length in product(options.recipes, options.lengths):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                settings = {"recipe": recipe, "seq_len": length, **options.settings}
                estimated, peak = process.submit(measure, model, settings).result()
            print(f"| `{recipe}` | {length:,} | {estimated / 1e9:.2f} | {peak / 1e9:.2f} | {estimated / peak:.2f} |")


if __name__ == "__main__":
    main()
