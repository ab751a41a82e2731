"""Writes a finished run's model, and reads the result back from it."""

import json
import math
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from diffattn.data.overlap import TrainedOn, has_all_hashes
from diffattn.data.report import DataReport
from diffattn.devices.cards import Estimate
from diffattn.errors import DivergedError
from diffattn.finetuning.held_out import held_out_losses
from diffattn.finetuning.job import Job
from diffattn.finetuning.turn_end import save_turn_files
from diffattn.hub_configs.model_folder import new_record, renew_card, write_card, write_model
from diffattn.modeling_diff.diff_mix import BLEND_NAME
from diffattn.runs.disk import require_space
from diffattn.runs.store import Run, Step
from diffattn.weights.json_files import read_object
from diffattn.weights.location import ADAPTER_CONFIG_FILE, ADAPTER_FOLDER, ADAPTER_WEIGHTS, TRAINER_STATE
from diffattn.weights.record import history_in, read_record
from diffattn.weights.tensors import Tensors, total_bytes
from diffattn.weights.trained import merge_checkpoint, trained_tensors
from diffattn.weights.training_log import LOG_FILE, lambda_by_layer, read_curves

_UNSCORED = "awaits_scoring"


@dataclass(frozen=True)
class FinetuneResult:
    output: Path
    recipe: dict[str, Any]  # every setting, as used
    data: list[DataReport]
    estimated_memory: int  # bytes at the peak, on each device
    # The rest is empty after a dry run.
    trained_parameters: int | None = None
    loss_before: float | None = None  # held-out, per supervised token, of the starting model and of the saved one
    loss_after: float | None = None
    lambda_by_layer: dict[int, float] = field(default_factory=dict)
    loss_precision: str | None = None  # in which both losses were measured
    commit_url: str | None = None
    estimate: Estimate | None = None  # only after a dry run with a card


def write_result(job: Job, saved: Path, run: Run, step: Step) -> None:
    """Merge the last checkpoint, which is `saved`, into the starting model."""
    start, recipe, end_token = job.start, job.recipe, job.data.index.end_token
    log = read_object(saved / TRAINER_STATE)["log_history"]
    held_out = [entry["eval_loss"] for entry in log if "eval_loss" in entry]
    if held_out and not math.isfinite(held_out[-1]):
        raise DivergedError(
            "The last step left the held-out loss not finite. Start again with --overwrite and a lower --lr."
        )
    trained = trained_tensors(saved, recipe)
    tensors = merge_checkpoint(start, saved, recipe)
    record = new_record(start, "finetune", _details(job, trained))
    require_space(run.root, total_bytes(tensors))
    with run.writing(step, record) as folder:
        write_model(folder, start, start.raw_config, tensors, record, TrainedOn.by([start]) + job.data.trained_on)
        save_turn_files(folder, start, end_token)
        (folder / LOG_FILE).write_text("".join(json.dumps(entry) + "\n" for entry in log), encoding="utf-8")
        if recipe.method.is_lora:
            (folder / ADAPTER_FOLDER).mkdir()
            for name in (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS):
                shutil.copyfile(saved / name, folder / ADAPTER_FOLDER / name)
            save_turn_files(folder / ADAPTER_FOLDER, start, end_token)
        write_card(folder, start, start.config, record)


def awaits_scoring(run: Run, step: Step) -> bool:
    """Whether a model that is written has yet to get its held-out losses."""
    return run.ranks.first(lambda: _UNSCORED in history_in(read_record(run.folder(step)))[-1])


def score_result(job: Job, run: Run, step: Step) -> None:
    """Add the held-out losses to the record and the card of a model that is written. All ranks call this."""
    if not awaits_scoring(run, step):
        return
    folder = run.folder(step)
    losses = held_out_losses(job, folder, run)

    def note() -> None:
        record = read_record(folder)
        entry = history_in(record)[-1]
        entry |= losses
        del entry[_UNSCORED]
        renew_card(folder, job.start, record, run.scratch)

    run.ranks.first(note)


def _details(job: Job, trained: Tensors) -> dict[str, Any]:
    data = job.data
    asked = None if data.index.end_token is None else "chats"
    if any(report.questions for report in data.reports):
        asked = "questions"
    return {
        "steps": job.recipe.max_steps,
        "start": job.start.fingerprint,
        "trained_parameters": sum(math.prod(t.shape) for n, t in trained.items() if not n.endswith(BLEND_NAME)),
        "loss_before": None,
        "loss_after": None,
        **({_UNSCORED: True} if job.held_out.count else {}),
        "held_out": job.held_out.count,
        "overlap": sum(job.held_out.overlaps),
        "all_data_hashed": has_all_hashes(job.start),
        "pages_hashed": True,
        "recipe": asdict(job.recipe),
        "processes": job.hardware.ranks,
        "sharding": job.hardware.sharding,
        "data": [
            {key: getattr(report, key) for key in ("fingerprint", "rows", "examples", "tokens")}
            for report in data.reports
        ],
        "data_weights": data.index.weights,
        "asked": asked,
        "generated_data": data.is_generated,
    }


def read_result(job: Job, run: Run, step: Step) -> FinetuneResult:
    folder = run.folder(step)
    details = history_in(read_record(folder))[-1]
    is_measured = "loss_precision" in details  # on the model as it is saved
    return FinetuneResult(
        output=run.final_folder(step),
        recipe=details["recipe"],
        data=job.reports,
        estimated_memory=job.memory.peak,
        trained_parameters=details["trained_parameters"],
        lambda_by_layer=lambda_by_layer({key: points[-1][1] for key, points in read_curves(folder).items()}),
        **{key: details[key] for key in ("loss_before", "loss_after", "loss_precision") if is_measured},
    )
