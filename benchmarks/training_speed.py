"""Tokens a second of a LoRA training, and their share of the device's peak: the source, its retrofit, and TRL.

    python -m benchmarks.training_speed HuggingFaceTB/SmolLM2-135M --seq-len 512 --batch-size 2

A shape such as `llama-3.2-1b` stands for a random model. `finetune` has its defaults. TRL's `SFTTrainer` trains the
source on the same sequences, with the same rank, precision, micro-batch and checkpointing.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from peft import LoraConfig
from torch.optim.optimizer import register_optimizer_step_post_hook

import diffattn
from benchmarks.cost.arms import SHAPES, random_source
from benchmarks.cost.measuring import device_name, seconds_of
from benchmarks.markdown import table
from benchmarks.retrofit import save_tokenizer
from diffattn.data.packing import example_of
from diffattn.evaluation.settings import SAMPLE_TEXT
from diffattn.finetuning import training
from diffattn.finetuning.job import Job
from diffattn.finetuning.schedule import Schedule
from diffattn.finetuning.sizing import flops_per_token
from diffattn.weights.loading import free_memory

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Dense 16-bit TFLOP/s, from NVIDIA's data sheets. The first name that a card has counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
UNTIMED_STEPS = 2


def peak_flops(dtype: torch.dtype) -> tuple[float, str]:
    for name, teraflops in PEAKS.items():
        if name in device_name(DEVICE) and dtype.itemsize == 2:
            return teraflops * 1e12, "its data sheet"
    size = 2048 if DEVICE.type == "cpu" else 8192
    matrix = torch.randn(size, size, dtype=dtype, device=DEVICE)
    return 2 * size**3 / min(seconds_of(lambda: matrix @ matrix, DEVICE) for _ in range(10)), "a large product"


def step_seconds(train: Callable[[], Any], steps: int) -> list[float]:
    """From one update to the next, whichever trainer makes them. The training is stopped after the last."""
    ends: list[float] = []

    def note(*unused: Any) -> None:
        getattr(torch, DEVICE.type).synchronize()
        ends.append(time.perf_counter())
        if len(ends) == UNTIMED_STEPS + steps:
            raise InterruptedError

    with register_optimizer_step_post_hook(note), suppress(InterruptedError):
        train()
    free_memory()
    return np.diff(ends[UNTIMED_STEPS - 1 :]).tolist()


def with_diffattn(model: Any, name: str, jobs: dict[str, Job], sequences: list[list[int]], **settings: Any) -> None:
    usual = training.train

    def train(job: Job, checkpoints: Any) -> None:
        jobs[name] = job
        recipe = job.recipe
        schedule = Schedule(job.data.train, None, recipe.max_steps, recipe.batch_size, recipe.seed)
        sequences[:] = [example_of(tokens.tobytes()).ids for tokens in schedule.sequences()]
        usual(job, checkpoints)

    with tempfile.TemporaryDirectory() as scratch, patch.object(training, "train", train):
        diffattn.finetune(model, Path(scratch) / "out", held_out_examples=0, **settings)


def with_trl(jobs: dict[str, Job], sequences: list[list[int]]) -> None:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    job = jobs["TRL"] = jobs["the source"]
    recipe = job.recipe
    with tempfile.TemporaryDirectory() as scratch:
        arguments = SFTConfig(
            scratch,
            model_init_kwargs={"dtype": recipe.dtype},
            max_length=recipe.seq_len,
            max_steps=recipe.max_steps,
            per_device_train_batch_size=recipe.micro_batch_size,
            gradient_accumulation_steps=recipe.passes(1),
            gradient_checkpointing=recipe.gradient_checkpointing,
            bf16=recipe.precision == "bf16",
            fp16=recipe.precision == "fp16",
            use_cpu=DEVICE.type == "cpu",
            disable_tqdm=True,
            report_to="none",
        )
        lora = LoraConfig(task_type="CAUSAL_LM", r=recipe.lora_rank, target_modules="all-linear")
        rows = Dataset.from_dict({"input_ids": sequences})
        SFTTrainer(str(job.start.location.folder), arguments, train_dataset=rows, peft_config=lora).train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4, help="Timed in each round.")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    steps, tokens = UNTIMED_STEPS + options.steps, options.batch_size * options.seq_len
    sample = SAMPLE_TEXT.read_text("utf-8")
    data = [{"text": sample * (1 + 8 * steps * tokens // len(sample))}]  # it is cut into full sequences
    settings = {"data": data, "seq_len": options.seq_len, "batch_size": options.batch_size, "max_steps": steps}
    jobs: dict[str, Job] = {}
    sequences: list[list[int]] = []
    with tempfile.TemporaryDirectory() as scratch:
        source = options.source
        if source in SHAPES:
            source = random_source(source, None, Path(scratch) / "source", torch.bfloat16, DEVICE)
            save_tokenizer(source, min(SHAPES[options.source][-1], 2000))
        converted = diffattn.convert(source, Path(scratch) / "converted", verify=False).output
        models = {"the source": source, "the retrofit": converted}
        arms = {name: partial(with_diffattn, models[name], name, jobs, sequences, **settings) for name in models}
        if find_spec("trl") and find_spec("datasets"):
            arms["TRL"] = partial(with_trl, jobs, sequences)
        else:
            print("TRL is left out, because it or `datasets` is not installed.")
        seconds: dict[str, list[float]] = {name: [] for name in arms}
        for number in range(options.rounds):  # every other round goes backwards, so that a drift favours no arm
            for name in reversed(arms) if number % 2 else arms:
                seconds[name].append(median(step_seconds(arms[name], options.steps)))
        # Under LoRA the frozen weights get no gradient, which leaves two of a full training's three products.
        flops = {name: 2 / 3 * flops_per_token(job.start, options.seq_len) for name, job in jobs.items()}

    peak, origin = peak_flops(jobs["the source"].recipe.dtype)
    speeds = {name: tokens / median(times) for name, times in seconds.items()}
    shares = {name: speed * flops[name] / peak for name, speed in speeds.items()}
    rows = []
    for name, times in seconds.items():
        ratios = np.divide(times, seconds["the source"])
        spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        rows.append([name, f"{speeds[name]:,.0f}", f"{shares[name]:.0%}", spread, jobs[name].pace])
    print(f"{device_name(DEVICE)}, with a peak of {peak / 1e12:.3g} TFLOP/s by {origin}:")
    print(table(["training", "tokens a second", "of the peak", "time, over the source's", "with"], rows))
    if options.json:
        options.json.write_text(json.dumps({"tokens_per_second": speeds, "share_of_peak": shares, "peak": peak}))


if __name__ == "__main__":
    main()
