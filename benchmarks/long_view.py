"""The time and memory of `view` on a long text, beside one forward pass. Both load the model. It needs Linux.

    python -m benchmarks.long_view smollm2-135m:2

A shape stands for a random model with so many layers, which is converted.
"""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM

import diffattn
from benchmarks.cost.arms import SHAPES, random_source
from benchmarks.cost.measuring import resident_peak
from benchmarks.markdown import table
from benchmarks.retrofit import save_tokenizer
from diffattn import view
from diffattn.data.encoding import Encoder
from diffattn.evaluation.settings import SAMPLE_TEXT
from diffattn.weights.inference import scoring_dtype
from diffattn.weights.opening import open_model


@torch.no_grad()
def measure(name: str, model: Path, tokens: int) -> tuple[float, int]:
    checkpoint = open_model(model)
    encoder = Encoder(checkpoint.tokenizer)
    text = encoder.decode(encoder.tokens(SAMPLE_TEXT.read_text("utf-8") * (1 + tokens // 1000))[:tokens])

    def forward() -> None:
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=scoring_dtype([checkpoint]))
        loaded(torch.tensor([encoder.bos + encoder.tokens(text)]), use_cache=False, logits_to_keep=1)

    viewing = partial(view, model, text, model.with_name("view"), overwrite=True)
    started = time.perf_counter()
    peak = resident_peak(viewing if name == "view" else forward)
    return time.perf_counter() - started, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--tokens", type=int, default=17_000)
    parser.add_argument("--variant", default="split")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    found: dict[str, list[tuple[float, int]]] = {"a forward pass": [], "view": []}
    with tempfile.TemporaryDirectory() as scratch:
        source, (shape, _, depth) = options.source, options.source.partition(":")
        if shape in SHAPES:
            folder = Path(scratch) / "source"
            source = random_source(shape, int(depth or 0), folder, torch.float32, torch.device("cpu"))
            save_tokenizer(source, 256)
        model = diffattn.convert(source, Path(scratch) / "model", variant=options.variant, verify=False).output
        for name in [*found] * options.rounds:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found[name].append(process.submit(measure, name, model, options.tokens).result())
    medians = {name: [median(column) for column in zip(*runs, strict=True)] for name, runs in found.items()}
    least_seconds, least_bytes = medians["a forward pass"]
    rows = [
        [name, f"{seconds:.1f} s ({seconds / least_seconds:.2f})", f"{peak / 1e6:,.0f} MB ({peak / least_bytes:.2f})"]
        for name, (seconds, peak) in medians.items()
    ]
    print(table(["", "time", "memory, above the libraries'"], rows))


if __name__ == "__main__":
    main()
