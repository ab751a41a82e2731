"""The main memory that each of two CPU ranks takes under FSDP2, from the command's start to its first step.

    python -m benchmarks.loading HuggingFaceTB/SmolLM2-360M-Instruct

A shape such as `llama-3.2-1b` stands for a random model. It needs Linux, and the tests' ranks that pose as GPUs.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import diffattn
from benchmarks.cost.arms import SHAPES, random_source
from benchmarks.cost.measuring import resident_peak
from benchmarks.retrofit import save_tokenizer
from diffattn.finetuning.trainer import DiffTrainer
from diffattn.weights.opening import open_model
from diffattn.weights.tensors import total_bytes
from tests.support.launching import free_port, pose_as_gpu, rank_environment


def rank(environment: dict[str, str], model: Path) -> int:
    os.environ.update(environment)
    import_module("tests.support.preloaded")  # the libraries that training would import take no part in the figure
    pose_as_gpu()

    def load() -> None:
        with patch.object(DiffTrainer, "training_step", side_effect=InterruptedError):
            try:
                diffattn.finetune(model, model.with_name("out"), max_steps=1, seq_len=256, held_out_examples=0)
            except InterruptedError:
                torch.distributed.barrier()

    return resident_peak(load)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    source: Any = parser.parse_args().source
    with tempfile.TemporaryDirectory() as scratch:
        if source in SHAPES:
            source = random_source(source, None, Path(scratch) / "source", torch.bfloat16, torch.device("cpu"))
            save_tokenizer(source, 2000)
        model = diffattn.convert(source, Path(scratch) / "model", verify=False).output
        size, port = total_bytes(open_model(model).tensors), free_port()
        shared = rank_environment("fsdp2", port) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
        environments = [shared | {"RANK": index, "LOCAL_RANK": index} for index in "01"]
        with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as ranks:
            for index, peak in enumerate(ranks.map(partial(rank, model=model), environments)):
                print(f"Rank {index}: {peak / 1e6:,.0f} MB, or {peak / size:.2f} of the model's {size / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
