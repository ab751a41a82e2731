"""The GPU tests, a retrofit, and the benchmarks of scoring and cost, offline within ten minutes: `make gpu-check`.

It writes one results file, named after the card. With --rehearse it does the same on a CPU at toy size.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from benchmarks.cost.measuring import device_name
from diffattn.weights.loading import library_versions

ROOT = Path(__file__).parents[1]
# The most telling come first, in case time runs out.
BENCHMARKS = [
    "retrofit llama-3.2-1b --precision bf16",
    "scoring llama-3.2-1b --length 2048 --samples 8",
    "training_speed llama-3.2-1b --rounds 1",
    "cost llama-3-8b:4 --lengths 2048 512 8192 --rounds 5",
    "retrofit llama-3.2-1b --precision fp16",
    "cost llama-3-8b:4 --lengths 2048 --workloads compiled-decode --arms shared split",
    "cost llama-3-8b:2 --lengths 32768 --rounds 3",
    "cost smollm2-135m --lengths 2048 8192 --rounds 2 --arms shared split",
]
REHEARSAL = [
    "retrofit toy --precision bf16 --seq-len 512 --steps 4",
    "scoring toy --samples 1",
    "training_speed toy --seq-len 64 --rounds 1",
    "cost toy --lengths 32 --rounds 1 --dtype bfloat16",
    "cost toy --lengths 32 --rounds 1 --workloads compiled-decode --arms split --compiler eager",
]
GOALS = {"train": 1.15, "decode": 1.08, "compiled-decode": 1.08}  # for `shared` at the 8B shape and 2K, on an H100


def run_module(arguments: list[Any], seconds: float) -> str:
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as process:
        try:
            return "failed" if process.wait(max(seconds, 0)) else "passed"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # on which pytest still writes the outcomes so far
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            return "out of time"


def run_tests(scratch: Path, rehearse: bool, seconds: float) -> dict[str, Any]:
    # Only these files, since others import libraries that a GPU machine need not have.
    files = [path for path in sorted((ROOT / "tests").rglob("test_*.py")) if "mark.gpu" in path.read_text("utf-8")]
    report = scratch / "tests.xml"
    options = ["-q", "-m", "gpu", f"--junit-xml={report}", *["--rehearse-gpu"] * rehearse]
    status, outcomes = run_module(["pytest", *files, *options], seconds), {}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        faults = (f"{part.tag}: {part.get('message')}" for part in case if part.tag in ("failure", "error", "skipped"))
        if name := case.get("name"):  # an interrupted test has none
            outcomes[name] = next(faults, "passed")
    return {"status": status, "outcomes": outcomes}


def run_benchmark(arguments: str, path: Path, seconds: float) -> dict[str, Any]:
    status = run_module([*f"benchmarks.{arguments}".split(), "--json", path], seconds)
    return {"arguments": arguments, "status": status, "rows": []} | (
        json.loads(path.read_text()) if path.exists() else {}
    )


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--out", type=Path, default=Path(), help="The folder for the results file.")
    parser.add_argument("--seconds", type=float, default=560, help="Whatever is still running then is stopped.")
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.rehearse):
        sys.exit("PyTorch sees no CUDA device. To try this script on a CPU: make gpu-check ARGS=--rehearse")
    card = device_name(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    path = options.out / f"gpu-check-{re.sub(r'[^a-z0-9]+', '-', card.lower())}.json"
    results: dict[str, Any] = {"device": card, "rehearsal": options.rehearse, "versions": library_versions()}
    options.out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        results |= {"tests": run_tests(Path(scratch), options.rehearse, options.seconds / 3), "benchmarks": []}
        for number, arguments in enumerate(REHEARSAL if options.rehearse else BENCHMARKS):
            path.write_text(json.dumps(results, indent=1))
            left = options.seconds - (time.monotonic() - started)
            results["benchmarks"].append(run_benchmark(arguments, Path(scratch) / f"{number}.json", left))
    path.write_text(json.dumps(results, indent=1))

    for row in (row for benchmark in results["benchmarks"] for row in benchmark["rows"]):
        if (row["model"], row["arm"], row["length"]) == ("llama-3-8b:4", "shared", 2048) and row["workload"] in GOALS:
            print(f"shared, {row['workload']}: {row['ratio']:.2f}; the goal on an H100 is {GOALS[row['workload']]}")
    parts = [{"arguments": "the tests"} | results["tests"], *results["benchmarks"]]
    faults = [f"{part['arguments']}: {part['status']}" for part in parts if part["status"] != "passed"]
    print(f"Wrote {path}")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
