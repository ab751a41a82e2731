"""Writes a finished run's model, and reads the result back from it."""

import json
import math
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from diffattn.data.corpus import DataReport
from diffattn.data.overlap import has_all_hashes
from diffattn.errors import DivergedError
from diffattn.finetuning.held_out import held_out_losses
from diffattn.finetuning.inputs import GENERATED
from diffattn.finetuning.job import Job
from diffattn.finetuning.run_folder import RunFolder
from diffattn.finetuning.turn_end import save_turn_files
from diffattn.hub_configs.model_folder import new_record, write_card, write_model
from diffattn.modeling_diff.diff_mix import BLEND_NAME
from diffattn.runs.output import Output
from diffattn.runs.ownership import TRAINER_STATE
from diffattn.weights.json_files import read_object
from diffattn.weights.location import ADAPTER_CONFIG_FILE, ADAPTER_FOLDER, ADAPTER_WEIGHTS, CONFIG_FILE
from diffattn.weights.record import read_record
from diffattn.weights.tensors import total_bytes
from diffattn.weights.trained import merged_tensors, trained_tensors
from diffattn.weights.training_log import LOG_FILE, read_lambdas


@dataclass(frozen=True)
class FinetuneResult:
    output: Path
    recipe: dict[str, Any]  # every setting, as used
    data: list[DataReport]
    # The rest is empty after a dry run.
    trained_parameters: int | None = None
    loss_before: float | None = None  # held-out, per supervised token, of the starting model and of the saved one
    loss_after: float | None = None
    lambda_by_layer: dict[int, float] = field(default_factory=dict)
    commit_url: str | None = None
    loss_precision: str | None = None  # in which both losses were measured
    estimated_memory: int | None = None  # bytes at the peak, on each device; a dry run has it too


def write_result(job: Job, run: RunFolder) -> None:
    start, recipe, inputs, saved = job.start, job.recipe, job.inputs, run.checkpoints()[-1]
    history = read_object(saved / TRAINER_STATE)["log_history"]
    if not math.isfinite(next((entry["eval_loss"] for entry in reversed(history) if "eval_loss" in entry), 0)):
        raise DivergedError(
            "The last step left the held-out loss not finite. Start again with --overwrite and a lower --lr."
        )
    trained = trained_tensors(saved, recipe)
    details = {
        "steps": recipe.max_steps,
        "start": run.saved()["model"],
        "trained_parameters": sum(math.prod(t.shape) for n, t in trained.items() if not n.endswith(BLEND_NAME)),
        "loss_before": None,
        "loss_after": None,
        "held_out": inputs.scored,
        "overlap": inputs.overlap,
        "all_data_hashed": has_all_hashes(start),
        "pages_hashed": True,
        "recipe": asdict(recipe),
        "processes": job.hardware.ranks,
        "sharding": job.hardware.sharding,
        "data": [
            {key: getattr(report, key) for key in ("fingerprint", "rows", "examples", "tokens")}
            for report in inputs.reports
        ],
        "data_weights": inputs.weights,
        "asked": "questions"
        if any(report.questions for report in inputs.reports)
        else "chats"
        if inputs.end_token is not None
        else None,
        "generated_data": inputs.reports[0].source == GENERATED,
    }
    record, tensors = new_record(start, "finetune", details), merged_tensors(start, trained, recipe)
    run.output.require_space(total_bytes(tensors))
    with run.output.staged(record, keep_run=True) as folder:
        write_model(folder, start, start.raw_config, tensors, record, inputs.trained_on)
        save_turn_files(folder, start, inputs.end_token)
        (folder / LOG_FILE).write_text("".join(json.dumps(entry) + "\n" for entry in history), encoding="utf-8")
        if recipe.trains == "lora":
            (folder / ADAPTER_FOLDER).mkdir()
            for name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS):
                shutil.copyfile(saved / name, folder / ADAPTER_FOLDER / name)
            save_turn_files(folder / ADAPTER_FOLDER, start, inputs.end_token)
        record["steps"][-1] |= held_out_losses(job, folder, run.output.scratch())
        write_card(folder, start, start.config, record)


def is_result_of(job: Job, folder: Path, start: str | None = None) -> bool:
    """Whether `folder` holds this job's finished model. `start` is the fingerprint of the model that it began from."""
    step = (read_record(folder).get("steps") or [{}])[-1]
    if step.get("command") != "finetune" or not (folder / CONFIG_FILE).exists():
        return False
    settings = job.recipe.outcome_settings()
    known_as = ([report.fingerprint for report in job.inputs.reports], RunFolder(Output(folder)).earlier_data)
    return (
        all(settings.get(key, value) == value for key, value in step["recipe"].items())
        and [data["fingerprint"] for data in step["data"]] in known_as
        and step["data_weights"] == job.inputs.weights
        and start in (None, step["start"])
    )


def read_result(job: Job, folder: Path) -> FinetuneResult:
    step = read_record(folder)["steps"][-1]
    return FinetuneResult(
        folder,
        step["recipe"],
        job.inputs.reports,
        step["trained_parameters"],
        step["loss_before"],
        step["loss_after"],
        next(reversed(read_lambdas(folder).values()), {}),
        loss_precision=step.get("loss_precision"),
        estimated_memory=job.memory.peak,
    )
