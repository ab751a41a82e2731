"""The candidates of each kind of model, and how one is trained. Every kind gets as many as the others."""

import shutil
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import harmonic_mean
from typing import Any

import diffattn
from benchmarks.study.examples import LONGEST, read_rows, write_rows
from diffattn.hub_configs.model_folder import write_model
from diffattn.runs.output import Output
from diffattn.weights.json_files import read_object
from diffattn.weights.opening import open_model
from diffattn.weights.tensors import ComputedTensor, LazyTensor
from diffattn.weights.training_log import LOG_FILE


@dataclass(frozen=True)
class Candidate:
    kind: str
    settings: dict[str, Any]  # for `finetune`
    conversion: dict[str, Any] = field(default_factory=dict)  # for `convert`
    blur: float = 1.0  # scales the second group's queries
    focus: bool = False  # add the loss of focus.py
    retrieval_layers: bool = False  # convert only the third of the layers whose heads best find the gold passage


def _differential(lr: float = 1e-3, **options: Any) -> Candidate:
    return Candidate("differential", {"lr": lr}, **options)


def _temperature(rate: float, scheduler: str = "cosine", focus: bool = False) -> Candidate:
    return Candidate("temperature", {"recipe": "temperature", "lambda_lr": rate, "scheduler": scheduler}, focus=focus)


# Written out, so that the study stays the same when the package's defaults change.
LORA = {"lora_rank": 16, "lora_scale": 2.0, "lora_targets": "all"}
BY_KIND: dict[str, dict[str, Any]] = {"differential": LORA | {"lambda_lr": 1e-2}, "lora": LORA, "temperature": {}}
COMMON = {
    "weight_decay": 0.0,
    "equal_steps": False,  # as in the recorded runs
    **{"scheduler": "cosine", "warmup": 0.05, "max_grad_norm": 1.0, "kl_weight": 0.0, "gradient_checkpointing": False},
    **{"seq_len": LONGEST, "batch_size": 1, "pack": False, "held_out_examples": 0, "log_every": 5},
}
CANDIDATES = {
    "split-2e-4": _differential(2e-4),
    "split-1e-3": _differential(),
    "split-lambda-0.9": _differential(2e-4, conversion={"lambda_init": 0.9}),
    "shared-blurred": _differential(conversion={"variant": "shared", "lambda_init": 0.1}, blur=0.5),
    "split-retrieval-layers": _differential(retrieval_layers=True),
    "v2": Candidate("differential", {"lr": 1e-3, "lambda_lr": 3e-4}, {"variant": "v2"}),
    "split-focus": _differential(focus=True),
    "lora-2e-4": Candidate("lora", {"lr": 2e-4}),
    "lora-5e-4": Candidate("lora", {"lr": 5e-4}),
    "lora-1e-3": Candidate("lora", {"lr": 1e-3}),
    "lora-2e-3": Candidate("lora", {"lr": 2e-3}),
    "lora-attention-5e-4": Candidate("lora", {"lr": 5e-4, "lora_targets": "attention"}),
    "lora-attention-1e-3": Candidate("lora", {"lr": 1e-3, "lora_targets": "attention"}),
    "lora-focus": Candidate("lora", {"lr": 1e-3}, focus=True),
    "temperature-1e-2": _temperature(1e-2),
    "temperature-2e-2": _temperature(2e-2),
    "temperature-4e-2": _temperature(4e-2),
    "temperature-8e-2": _temperature(8e-2),
    "temperature-constant-1e-2": _temperature(1e-2, scheduler="constant_with_warmup"),
    "temperature-constant-2e-2": _temperature(2e-2, scheduler="constant_with_warmup"),
    "temperature-focus": _temperature(2e-2, focus=True),
}


def finals_focus(best: dict[str, str]) -> bool:
    """If any finalist has the focus loss, all get it, so that the arms differ in nothing but the model."""
    return any(CANDIDATES[name].focus for name in best.values())


def retrieval_layers(gold_by_layer_and_head: list[list[float]]) -> list[int]:
    ranked = sorted(range(len(gold_by_layer_and_head)), key=lambda layer: -max(gold_by_layer_and_head[layer]))
    return sorted(ranked[: max(1, len(ranked) // 3)])


def _blur(converted: Path, output: Path, factor: float) -> None:
    def scaled(tensor: LazyTensor) -> LazyTensor:
        return ComputedTensor(tensor.dtype, tensor.shape, lambda: factor * tensor.load())

    start = open_model(converted)
    target = Output.at(output, overwrite=True)
    tensors = {name: scaled(t) if ".twin.q_proj." in name else t for name, t in start.tensors.items()}
    with target.locked(), target.writing(start.record) as folder:
        write_model(folder, start, start.raw_config, tensors, start.record)


def starting_model(candidate: Candidate, source: str, layers: list[int], folder: Path) -> str | Path:
    if candidate.kind != "differential":
        return source
    converted, blurred = folder / "converted", folder / "blurred"
    if not (converted / "config.json").exists():
        chosen = layers if candidate.retrieval_layers else None
        diffattn.convert(source, converted, layers=chosen, verify=False, overwrite=True, **candidate.conversion)
    if candidate.blur != 1 and not (blurred / "config.json").exists():
        _blur(converted, blurred, candidate.blur)
    return converted if candidate.blur == 1 else blurred


def train(start: str | Path, folder: Path, examples: list[Any], settings: dict[str, Any]) -> dict[str, Any]:
    """One pass, an example a step, into `folder/model`. An interrupted run starts again, so that its time is whole."""
    note, model = folder / "training.json", folder / "model"
    if not note.exists():
        write_rows(folder / "train.jsonl", [{k: row[k] for k in ("messages", "text") if k in row} for row in examples])
        result = diffattn.finetune(start, model, data=folder / "train.jsonl", overwrite=True, **settings)
        logged = [entry for entry in read_rows(model / LOG_FILE) if "tokens_per_second" in entry]
        steps = [later - earlier for earlier, later in pairwise([0, *(entry["step"] for entry in logged)])]
        speed = harmonic_mean([entry["tokens_per_second"] for entry in logged], steps)
        seconds = result.data[0].tokens / speed  # of the steps alone, without loading and merging
        shutil.rmtree(model / "checkpoints")
        facts = {"steps": result.recipe["max_steps"], "tokens": result.data[0].tokens, "seconds": seconds}
        facts |= {"trained_parameters": result.trained_parameters, "lambda": list(result.lambda_by_layer.values())}
        write_rows(note, [facts])
    return read_object(note)
