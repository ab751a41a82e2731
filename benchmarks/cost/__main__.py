"""Time, peak memory and cache of each variant over its source's, with the floor that FLOPs or bytes read allow.

    python -m benchmarks.cost HuggingFaceTB/SmolLM2-135M llama-3-8b:2

A model is a Hub id, a folder, or random weights as SHAPE[:LAYERS].
"""

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.cost.arms import ARMS, SHAPES, Arm, load_arms, random_source
from benchmarks.cost.measuring import device_name, interleaved, with_peak
from benchmarks.cost.workloads import WORKLOADS, Work
from diffattn.devices.hardware import Hardware
from diffattn.weights.loading import free_memory, library_versions

DECODING_ROUNDS = 10  # for each round of the others, as its timings are short


def measure(arms: dict[str, Arm], workload: str, length: int, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    work = {}
    peaks = {}

    def start(model: Any) -> Work:
        item = WORKLOADS[workload](model, length)
        item.run()
        return item

    for name, arm in arms.items():
        work[name], peaks[name] = with_peak(partial(start, arm.build(options.backend)), options.device)
    runs = {name: item.run for name, item in work.items()}
    rounds = max(options.rounds, 1)
    if workload.endswith("decode"):
        interleaved(runs, 2, options.device)  # CUDA graphs are recorded on later calls
        rounds *= DECODING_ROUNDS
    seconds = interleaved(runs, rounds, options.device)
    for name, arm in arms.items():
        low, ratio, high = np.percentile(np.divide(seconds[name], seconds[arm.baseline]), [25, 50, 75])
        yield {
            "workload": workload,
            "length": length,
            "arm": name,
            "over": arm.baseline,
            "seconds": seconds[name],
            "ratio": ratio,
            "quartiles": [low, high],
            "floor": work[name].least / work[arm.baseline].least,
            "peak_bytes": peaks[name],
            "cache_bytes": work[name].cache_bytes,
        }


def show(row: dict[str, Any]) -> None:
    low, high = row["quartiles"]
    cache = f"  cache {row['cache_bytes'] / 1e6:.1f} MB" if row["cache_bytes"] else ""
    print(
        f"{row['workload']:16}{row['length']:6}  {row['arm']:14}{np.median(row['seconds']):9.4f} s  "
        f"{row['ratio']:.2f} ({low:.2f} to {high:.2f})  floor {row['floor']:.2f}  "
        f"peak {row['peak_bytes'] / 1e6:.1f} MB{cache}",
        flush=True,
    )


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["HuggingFaceTB/SmolLM2-135M", "llama-3-8b:2"])
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 2048, 8192])
    # Compiling every arm at every length would use up the time of `make gpu-check`.
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["prefill", "decode", "train"])
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    parser.add_argument("--rounds", type=int, default=5, help="After one that warms up and measures memory.")
    parser.add_argument("--backend", default="sdpa")
    parser.add_argument("--compiler", help="A backend of torch.compile for compiled-decode, in place of Inductor.")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="bfloat16" if Hardware.detect().bf16 else "float32"
    )
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="Write every timing here, as it arrives.")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 64  # all arms compile the same `forward`
    torch.compiler.set_stance(force_backend=options.compiler)
    dtype = getattr(torch, options.dtype)
    rows = []
    too_large = []
    results = {"device": device_name(options.device), "dtype": options.dtype, "backend": options.backend}
    for model in options.models:
        print(model, *results.values(), sep=", ", flush=True)
        shape, _, depth = model.partition(":")
        with tempfile.TemporaryDirectory() as scratch:
            source = model
            if shape in SHAPES:
                source = random_source(shape, int(depth or 0), Path(scratch), dtype, options.device)
            arms = load_arms(source, options.arms, dtype, options.device)
        for length, workload in product(options.lengths, options.workloads):
            try:
                for row in measure(arms, workload, length, options):
                    rows.append({"model": model} | row)
                    show(row)
            except torch.OutOfMemoryError:
                too_large.append({"model": model, "workload": workload, "length": length})
                print(f"{workload} at {length} tokens does not fit this device.", flush=True)
            if options.json:
                found = {"versions": library_versions(), "rows": rows, "out_of_memory": too_large}
                options.json.write_text(json.dumps(results | found))
            torch.compiler.reset()
            free_memory()


if __name__ == "__main__":
    main()
