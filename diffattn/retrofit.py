"""Convert, fine-tune and evaluate in a row, with a control if asked."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils import is_bitsandbytes_available

from diffattn.checkpoint.fingerprints import fingerprint
from diffattn.checkpoint.location import CONFIG_FILE
from diffattn.checkpoint.model import Checkpoint, open_checkpoint
from diffattn.checkpoint.output import Output
from diffattn.checkpoint.ownership import holds_result
from diffattn.checkpoint.run_state import RunState, as_asked
from diffattn.checkpoint.tensors import total_bytes
from diffattn.convert.conversion import convert, plan_conversion
from diffattn.errors import CheckpointError, OutputError, SettingsError
from diffattn.evaluate.pipeline import EvaluationResult, run_plan
from diffattn.evaluate.planning import Plan, make_plan
from diffattn.evaluate.tasks.perplexity import HeldOut
from diffattn.finetune.effects import Effects
from diffattn.finetune.hardware import Hardware, check_recipe_fits, complete
from diffattn.finetune.inputs import as_sources, log_inputs, prepare_inputs
from diffattn.finetune.job import Job, with_steps
from diffattn.finetune.matching import Match
from diffattn.finetune.pipeline import PathLike, run_job, start_processes
from diffattn.finetune.recipe import Recipe, read_request
from diffattn.finetune.result import FinetuneResult, is_result_of, read_result
from diffattn.finetune.run_folder import RunFolder
from diffattn.finetune.sizing import count_trained, disk_needed
from diffattn.hub_configs.folder import note_evaluation
from diffattn.hub_configs.upload import finish_push, prepare_push

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RetrofitResult:
    model: FinetuneResult
    control: FinetuneResult | None
    evaluation: EvaluationResult
    commit_url: str | None


def retrofit(
    source: PathLike,
    output: PathLike,
    *,
    control: bool = False,
    variant: str = "split",
    layers: str | Sequence[int] | None = None,
    lambda_init: float | str | None = None,
    revision: str | None = None,
    verify: bool = True,
    data: PathLike | Sequence[PathLike] | None = None,
    eval_data: PathLike | None = None,
    recipe: PathLike | None = None,
    tasks: str | Sequence[str] | None = None,
    text: PathLike | None = None,
    qa: PathLike | None = None,
    lengths: str | Sequence[int] | None = None,
    samples: int | None = None,
    ablation: bool = True,
    push_to_hub: str | None = None,
    private: bool = False,
    overwrite: bool = False,
    **settings: Any,
) -> RetrofitResult:
    """Write `converted/`, `model/`, `report/` and perhaps `control/` in `output`.

    All input is checked first, and the same call again goes on where the last one stopped. The arguments are those of
    `convert`, `finetune` and `evaluate`, and these two:

    Args:
        control: Also train the source with the same data and recipe, so that only the attention differs.
        recipe: By default `lora`, or `qlora` if the model would not fit the GPU.
    """
    hardware = Hardware.detect()
    if hardware.ranks > 1:
        raise SettingsError("retrofit runs as one process. For several GPUs, launch `diffattn finetune` on its own.")
    start = open_checkpoint(source, revision)
    target = Output.at(output)
    home = RunState(target, "retrofit")
    if (target.path / CONFIG_FILE).exists():
        raise OutputError(f"{target.path} holds a model. Give retrofit a folder of its own.")
    planned = plan_conversion(start, variant, layers, lambda_init)
    if start.tokenizer is None:
        raise CheckpointError(f"{start.name} has no tokenizer files, and fine-tuning needs them.")
    sources, held_out = as_sources(data), None if eval_data is None else os.fspath(eval_data)
    config = planned.config
    conversion = {"variant": variant, "layers": config.diff_layers, "lambda_init": config.diff_lambda_init}
    evaluating: dict[str, Any] = {"tasks": tasks, "text": text, "qa": qa, "lengths": lengths, "samples": samples}
    evaluating["ablation"] = ablation
    request = read_request(recipe or "lora", settings)
    own = conversion | {"control": control}
    by_default = {"load_in_4bit": None} if recipe is None and "load_in_4bit" not in request.given else {}
    asked = as_asked(own | request.recipe.outcome_settings() | by_default, start.name, sources, held_out)
    target.check(overwrite or home.any_exists(), [start.location.folder])

    with target.locked():
        begun = None if overwrite else home.begun(asked)
        saved, format_1 = (begun.defaults(), begun.is_format_1) if begun else ({}, False)
        if by_default and saved.get("load_in_4bit", _needs_4_bits(planned)):
            request = read_request("qlora", settings)
        check_recipe_fits(request.recipe, planned)
        effects = Effects(request, resumed=begun is not None)
        effects.check_model(planned, matched=False, has_data=bool(sources), has_eval_data=bool(held_out))
        chosen = complete(request.recipe.or_saved(saved), planned, hardware, generated=not sources)
        match = _match(chosen, planned, start) if control else None
        plan_report = partial(make_plan, [start], **evaluating, seed=chosen.seed, prompt=chosen.prompt)
        asks_questions = any(task.name == "qa" for task in plan_report().tasks)  # fails before the data is read

        inputs = prepare_inputs(sources, held_out, start, chosen, target.scratch(), format_1)
        effects.check_data(inputs, prompt_is_used_later=asks_questions)
        plan = plan_report(trained_on=inputs.trained_on, held_out=HeldOut(inputs.held_out_examples(), inputs.overlap))
        log_inputs(inputs, chosen, plan.fewest_units)
        plan.announce()

        identity = {
            "settings": own | chosen.outcome_settings(),
            "asked": asked,
            "source": fingerprint(start, format_1),
            "data": [[report.fingerprint for report in inputs.reports], inputs.weights],
        }
        if begun := begun or home.interrupted(identity):
            begun.require_same(identity)
            logger.info("Going on with the run in %s.", begun.output.path)
        job = Job(planned, with_steps(chosen, inputs), hardware, inputs, base_folder=str(target.path / "converted"))
        jobs = {"model": job}
        if control:  # `match` chooses its ranks
            jobs["control"] = Job(start, replace(job.recipe, lora_rank=Recipe.lora_rank), hardware, inputs, match)
        _require_space(target, begun, jobs)
        destination = prepare_push(push_to_hub, private, start)

        with home.running(identity, begun) as run:
            folder = run.output.path
            _convert(start, folder / "converted", verify, conversion)
            jobs["model"] = replace(job, start=open_checkpoint(folder / "converted"))
            for stage, stage_job in jobs.items():
                # In format 1 a control was LoRA, whatever the recipe.
                _train(stage_job, Output(folder / stage), format_1 and stage == "control" and chosen.trains != "lora")
            evaluation = _evaluate(plan, start, folder, control)
            _note_in_card(evaluation, read_result(job, folder / "model"))
        results = {stage: read_result(stage_job, target.path / stage) for stage, stage_job in jobs.items()}

    evaluation = replace(evaluation, report=target.path / evaluation.report.relative_to(folder))
    url = finish_push(results["model"].output, destination)
    return RetrofitResult(results["model"], results.get("control"), evaluation, url)


def _needs_4_bits(model: Checkpoint) -> bool:
    if not (torch.cuda.is_available() and is_bitsandbytes_available()):
        return False
    weights = sum(tensor.nbytes // tensor.dtype.itemsize * 2 for tensor in model.tensors.values())
    return weights > 0.6 * torch.cuda.get_device_properties(0).total_memory


def _match(recipe: Any, converted: Checkpoint, source: Checkpoint) -> Match | None:
    """The other recipes name tensors that a plain model has too, so its control needs nothing more."""
    if recipe.trains not in ("lora", "second-map"):
        return None
    match = Match.of(converted, count_trained(converted, recipe))
    match.check(recipe, source)
    return match


def _require_space(target: Output, begun: RunState | None, jobs: dict[str, Job]) -> None:
    needs = {stage: disk_needed(job.start, job.recipe, job.match) for stage, job in jobs.items()}
    needs["converted"] = total_bytes(jobs["model"].start.tensors)
    done = [stage for stage in needs if begun and (begun.output.path / stage / CONFIG_FILE).exists()]
    target.require_space(sum(size for stage, size in needs.items() if stage not in done))


def _convert(source: Checkpoint, folder: Path, verify: bool, conversion: dict[str, Any]) -> None:
    with Output(folder).locked():  # which clears what a kill left, even if the conversion was finished
        if (folder / CONFIG_FILE).exists():
            return
    result = convert(source.name, folder, **conversion, revision=source.location.commit, verify=verify, overwrite=True)
    checked = f" Its logits are within {result.logit_difference:.2g} of the source's." if verify else ""
    logger.info("Converted %s.%s", source.name, checked)


def _train(job: Job, stage: Output, may_replace: bool) -> None:
    home = RunFolder(stage, how_to_go_on="run the same command again")
    with stage.locked():
        if is_result_of(job, stage.path):
            return
        logger.info("Training the %s.", stage.path.name)
        stage.check(overwrite=True)
        begun = home.begun(job.call())
        if not (begun or may_replace) and holds_result(stage.path):
            raise OutputError(f"{stage.path} holds a model that this run did not train. Move it away.")
        if may_replace and begun and begun.saved()["settings"]["trains"] == "lora":
            logger.warning("%s was trained with another recipe than the retrofit, so it is trained again.", stage.path)
            begun = None
        run_job(job, start_processes(job.recipe, job.hardware, home), home, begun)


def _evaluate(plan: Plan, source: Checkpoint, folder: Path, control: bool) -> EvaluationResult:
    models = {"source": source, "retrofit": open_checkpoint(folder / "model")}
    models |= {"control": open_checkpoint(folder / "control")} if control else {}
    pairs = [("retrofit", "control")] if control else []
    report = Output(folder / "report")
    return run_plan(plan, models, report, not RunState(report, "evaluate").own_runs(), pairs, restart_if_changed=True)


def _note_in_card(evaluation: EvaluationResult, model: FinetuneResult) -> None:
    notes = list(evaluation.results["notes"])
    if model.loss_after is not None and model.loss_precision is None and any(data.overlap for data in model.data):
        notes.append("The held-out loss under History still includes the overlap, and is too low.")
    note_evaluation(model.output, [*evaluation.verdicts, *notes])
