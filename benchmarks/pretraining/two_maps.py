"""Whether a model needs its two maps: one that was born with them, and one that was converted midway."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import diffattn
from benchmarks.pretraining.protocol import TEXT_STEP
from diffattn.experiments.experiment import CONTROL
from diffattn.experiments.pretrain.prepared import Prepared
from diffattn.finetuning.held_out import mean_loss
from diffattn.finetuning.sizing import flops_per_token
from diffattn.modeling_diff.diff_mix import TWIN_NAME
from diffattn.runs.state import checkpoint_folders
from diffattn.weights.inference import load_for_scoring
from diffattn.weights.opening import open_model

DATA = {"text": "text-inputs/first.jsonl", "recall": "recall-inputs/recall.jsonl"}
POINTS, STEPS_BETWEEN, MIDWAY_ROWS, COLLAPSE_TOKENS = 5, 195, 900, 16_384


def kept(path: Path, measure: Callable[[], Any]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".partial").write_text(json.dumps(measure()))
        path.with_suffix(".partial").replace(path)
    return json.loads(path.read_text())


def arms_of(out: Path, task: str) -> list[dict[str, Any]]:
    return json.loads((out / task / "report/results.json").read_text())["arms"]


def loss_of(model: Path, out: Path, task: str) -> float:
    loaded = load_for_scoring(open_model(model), torch.float32)
    return mean_loss(loaded, Prepared(out / task / "data").test.examples())


def collapsed(model: Path, out: Path, task: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        found = diffattn.collapse(model, Path(scratch, "one"), data=out / DATA[task], all=True, tokens=COLLAPSE_TOKENS)
        return {"loss": loss_of(model, out, task), "collapsed_loss": loss_of(found.output, out, task), "kl": found.kl}


def collapse_all(out: Path, task: str) -> list[dict[str, Any]]:
    return [
        {"size": arm["size"], "arm": arm["arm"], "seed": run["seed"]}
        | kept(
            out / f"collapsed/{task}-{run['folder']}.json", partial(collapsed, out / task / run["folder"], out, task)
        )
        for arm in arms_of(out, task)
        if arm["arm"] != CONTROL
        for run in arm["runs"]
    ]


def convert_far(control: Path, folder: Path, seed: int) -> None:
    """A conversion whose second group is drawn afresh, with the spread of the first."""
    diffattn.convert(control, folder, variant="split", lambda_init=0.2, overwrite=True)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    generator = torch.Generator().manual_seed(seed)
    for tensor in (tensors[name] for name in sorted(tensors) if f".{TWIN_NAME}." in name):
        tensor.normal_(std=tensor.std().item(), generator=generator)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def go_on(out: Path, run: dict[str, Any], lr: float, scale: float) -> dict[str, Any]:
    control, folder = out / "text" / run["folder"], out / f"midway/seed{run['seed']}"
    convert_far(control, folder / "start", run["seed"])
    length = Prepared(out / "text/data").inputs.tokens_per_example
    ours, plain = (flops_per_token(open_model(m), length) for m in (folder / "start", control))
    settings: dict[str, Any] = TEXT_STEP | {"recipe": "full", "scheduler": "constant_with_warmup", "lr": lr / 2}
    settings |= {"weight_decay": 0.1, "adam_beta2": 0.95, "micro_batch_size": 8, "seed": run["seed"]}
    settings |= {"data": out / "text-inputs/second.jsonl", "max_rows": round(MIDWAY_ROWS * scale) + 1}
    between, checkpoints = max(round(STEPS_BETWEEN * scale), 1), {}
    for name, start, steps, own in (
        ("converted", folder / "start", between, {"lambda_lr": lr / 2}),
        ("control", control, round(between * ours / plain), {}),
    ):
        length_of_run = {"max_steps": POINTS * steps, "save_every": steps, "keep_checkpoints": POINTS}
        diffattn.finetune(start, folder / name, held_out_examples=0, **settings, **length_of_run, **own)
        checkpoints[name] = checkpoint_folders(folder / name)
    per_point = between * TEXT_STEP["batch_size"] * Prepared(out / "text/data").inputs.tokens_per_sequence
    pairs = zip([folder / "start", *checkpoints["converted"]], [control, *checkpoints["control"]], strict=True)
    points = [
        {"tokens": number * per_point, "control_loss": loss_of(other, out, "text")} | collapsed(model, out, "text")
        for number, (model, other) in enumerate(pairs)
    ]
    return {"seed": run["seed"], "flops_ratio": ours / plain, "points": points}


def convert_midway(out: Path, scale: float) -> list[dict[str, Any]]:
    controls = [arm for arm in arms_of(out, "text") if arm["arm"] == CONTROL]
    arm = controls[len(controls) // 2]
    return [kept(out / f"midway/seed{r['seed']}.json", partial(go_on, out, r, arm["lr"], scale)) for r in arm["runs"]]
