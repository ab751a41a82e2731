"""A whole `retrofit --control` of a random model, offline: its speed, its attention kernel and its peak memory."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch.profiler import ProfilerActivity, profile
from transformers import PreTrainedTokenizerFast

import diffattn
from benchmarks.cost.arms import SHAPES, random_source
from benchmarks.memory import peak_bytes
from diffattn.data.generated import generated_questions
from diffattn.finetuning import training
from diffattn.finetuning.trainer import DiffTrainer


def save_tokenizer(folder: Path, size: int) -> None:
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.train_from_iterator(map(str, generated_questions(100, 512, 0)), trainer)
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)


def measure(source: Path, output: Path, precision: str, seq_len: int, steps: int) -> dict[str, dict[str, Any]]:
    runs: dict[str, dict[str, Any]] = {}
    usual_train, usual_step = training.train, DiffTrainer.training_step

    def train(job: Any, checkpoints: Any) -> None:
        found: dict[str, Any] = {"backend": job.recipe.attn_implementation, "estimated_bytes": job.memory.peak}

        def step(*args: Any) -> Any:
            if "kernels" in found:
                return usual_step(*args)
            with profile(activities=[ProfilerActivity.CPU]) as profiled:
                loss = usual_step(*args)
            names = {event.key.rpartition("::")[2] for event in profiled.key_averages()}
            attending = (name for name in names if name.startswith(("_scaled_dot_product", "_flash_attn")))
            found["kernels"] = sorted(name for name in attending if "backward" not in name)
            return loss

        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        with patch.object(DiffTrainer, "training_step", step):
            usual_train(job, checkpoints)
        entries = map(json.loads, checkpoints.log.read_text().splitlines())
        speeds = [entry["tokens_per_second"] for entry in entries if entry["step"] > 2 and "loss" in entry]
        runs[checkpoints.folder.parent.name] = found | {"tokens_per_second": median(speeds), "peak_bytes": peak_bytes()}

    settings = {"precision": precision, "seq_len": seq_len, "max_steps": steps, "batch_size": 4, "log_every": 1}
    measuring = {"tasks": "perplexity,needles", "lengths": [seq_len], "samples": 1}
    with patch.object(training, "train", train):
        diffattn.retrofit(source, output, control=True, held_out_examples=8, **settings, **measuring)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=8, help="The first two are not timed.")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory() as scratch:
        source = random_source(options.shape, None, Path(scratch) / "source", torch.bfloat16, device)
        save_tokenizer(source, min(SHAPES[options.shape][-1], 2000))
        runs = measure(source, Path(scratch) / "out", options.precision, options.seq_len, options.steps)
    for name, run in runs.items():
        print(
            f"{name}, {options.precision}: {run['tokens_per_second']:,.0f} tokens/s with {', '.join(run['kernels'])}; "
            f"{run['peak_bytes'] / 1e9:.2f} GB at the peak, and {run['estimated_bytes'] / 1e9:.2f} GB estimated"
        )
    if options.json:
        options.json.write_text(json.dumps({"runs": runs}, indent=1))


if __name__ == "__main__":
    main()
