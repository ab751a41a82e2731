"""The speed of `pretrain` beside a bare `Trainer`, and its peak memory at ten times the data.

python -m benchmarks.pretraining.speed --data FILE [--config 3m]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

import diffattn
from diffattn.experiments.pretrain.prepared import Prepared


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.perf_counter())


def bare_speed(run: Any, scratch: Path) -> float:
    """The same model and tokens, in rows that are cut from one stream, with the model's own loss."""
    settings = run.results["settings"]
    stream = [token for example in Prepared(run.output / "data").inputs.train[0].examples() for token in example.ids]
    rows = torch.tensor(stream[: len(stream) - len(stream) % settings["seq_len"]]).view(-1, settings["seq_len"])
    model, clock = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(run.model, use_cache=False)), Clock()
    arguments = TrainingArguments(
        str(scratch),
        max_steps=settings["max_steps"],
        per_device_train_batch_size=settings["batch_size"],
        bf16=settings["precision"] == "bf16",
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows], callbacks=[clock])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return settings["batch_size"] * settings["seq_len"] / float(np.median(np.diff(clock.times)))


def compare_speed(arguments: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    """Each figure is that of the median step, and the two loops take turns."""
    ours, bare = [], []
    for number in range(arguments.rounds):
        settings = {"max_steps": arguments.steps, "seq_len": arguments.seq_len, "batch_size": arguments.batch_size}
        quiet = {"held_out_examples": 4, "eval_every": arguments.steps, "tasks": "outliers", "samples": 1}
        folder = scratch / f"speed-{number}"
        run = diffattn.pretrain(arguments.config, folder, data=arguments.data, ablation=False, **settings, **quiet)
        ours.append(run.results["arms"][0]["runs"][0]["tokens_per_second"])
        bare.append(bare_speed(run, scratch))
    return {"pretrain": ours, "bare": bare, "ratio": median(a / b for a, b in zip(ours, bare, strict=True))}


def peak_memory(arguments: argparse.Namespace, data: Path, held_out: Path, out: Path) -> int:
    """Of a command that prepares all of `data`, and then takes a few steps."""
    flags = f"--seq-len {arguments.seq_len} --batch-size {arguments.batch_size}"
    steps = 3 * arguments.batch_size * arguments.seq_len / (data.stat().st_size / 4)
    flags += f" --set epochs={steps} --tasks outliers --samples 1 --no-ablation"
    command = [sys.executable, "-m", "diffattn_cli", "pretrain", arguments.config, str(out), "--data", str(data)]
    command += ["--eval-data", str(held_out)]
    process = subprocess.Popen([*command, *flags.split()], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"`{' '.join(command)} {flags}` failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def compare_memory(arguments: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    content, found = arguments.data.read_bytes(), {}
    for times in (1, 10):
        held_out = scratch / f"held-out{arguments.data.suffix}"
        lines = content.splitlines(keepends=True)
        held_out.write_bytes(b"".join(lines[:4]))
        (data := scratch / f"data-{times}{arguments.data.suffix}").write_bytes(b"".join(lines[4:]) * times)
        started = time.perf_counter()
        peak = peak_memory(arguments, data, held_out, scratch / f"memory-{times}")
        found[f"{times}×"] = {"bytes": data.stat().st_size, "peak": peak, "seconds": time.perf_counter() - started}
    return found | {"ratio": found["10×"]["peak"] / found["1×"]["peak"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines, with a text in each row")
    parser.add_argument("--config", default="3m")
    parser.add_argument("--only", choices=["speed", "memory"])
    for flag, default in (("--seq-len", 256), ("--batch-size", 8), ("--steps", 16), ("--rounds", 3)):
        parser.add_argument(flag, type=int, default=default)
    arguments, found = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        # Memory first: a child's peak starts at the size of its parent.
        for name, compare in (("memory", compare_memory), ("speed", compare_speed)):
            if arguments.only in (None, name):
                found[name] = compare(arguments, Path(scratch))
    print(json.dumps(found, indent=2, ensure_ascii=False))


if __name__ == "__main__":
    main()
