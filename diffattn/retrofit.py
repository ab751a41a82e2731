"""Convert, fine-tune and evaluate in a row, with a control if asked."""

import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from transformers.utils import is_bitsandbytes_available

from diffattn.checkpoint.location import CONFIG_FILE
from diffattn.checkpoint.model import Checkpoint, open_checkpoint
from diffattn.checkpoint.output import Output
from diffattn.checkpoint.run_state import RunState
from diffattn.checkpoint.tensors import total_bytes
from diffattn.convert.conversion import convert, plan_conversion
from diffattn.errors import CheckpointError, OutputError, SettingsError
from diffattn.evaluate.pipeline import EvaluationResult, run_plan
from diffattn.evaluate.planning import make_plan
from diffattn.evaluate.tasks.perplexity import HeldOut
from diffattn.finetune.hardware import Hardware, check_recipe_fits, complete
from diffattn.finetune.inputs import as_sources, prepare_inputs
from diffattn.finetune.pipeline import FinetuneResult, PathLike, finetune
from diffattn.finetune.recipe import Recipe, load_recipe
from diffattn.finetune.sizing import count_trained, disk_needed
from diffattn.hub_configs.folder import note_evaluation
from diffattn.hub_configs.upload import finish_push, prepare_push

logger = logging.getLogger(__name__)

STAGES = ("converted", "model", "control", "report")  # the folders in OUTPUT
_MOST_HELD_OUT = 1000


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
        control: Also train plain LoRA on the source, with the same data, steps and number of trained parameters.
        recipe: By default `lora`, or `qlora` if the model would not fit the GPU.
    """
    hardware = Hardware.detect()
    if hardware.ranks > 1:
        raise SettingsError("retrofit runs as one process. For several GPUs, launch `diffattn finetune` on its own.")
    start = open_checkpoint(source, revision)
    target = Output.at(output)
    state = RunState(target, "retrofit")
    if (target.path / CONFIG_FILE).exists():
        raise OutputError(f"{target.path} holds a model. Give retrofit a folder of its own.")
    target.check(overwrite or state.exists(), [start.location.folder])
    planned = plan_conversion(start, variant, layers, lambda_init)
    if start.tokenizer is None:
        raise CheckpointError(f"{start.name} has no tokenizer files, and fine-tuning needs them.")
    chosen = load_recipe(recipe or _default_recipe(planned), settings)
    check_recipe_fits(chosen, planned)
    sources, held_out_source = as_sources(data), None if eval_data is None else os.fspath(eval_data)
    if state.exists() and not overwrite:
        chosen = chosen.or_saved_lr(state.saved_settings())
    chosen = complete(chosen, planned, hardware, generated=not sources)
    plan = make_plan(
        [start],
        tasks=tasks,
        text=text,
        qa=qa,
        lengths=lengths,
        samples=samples,
        ablation=ablation,
        seed=chosen.seed,
        prompt=chosen.prompt,
        load_in_4bit=chosen.load_in_4bit,
    )
    with tempfile.TemporaryDirectory() as scratch:
        inputs = prepare_inputs(sources, held_out_source, start.tokenizer, chosen, Path(scratch))
        if examples := list(islice(chain.from_iterable(packs.examples() for packs in inputs.held_out), _MOST_HELD_OUT)):
            plan = replace(plan, tasks=[HeldOut(examples), *plan.tasks])

    budget, control_recipe = count_trained(planned, chosen), _control_recipe(chosen)
    needs = {"converted": total_bytes(planned.tensors), "model": disk_needed(planned, chosen)}
    needs |= {"control": disk_needed(start, control_recipe, budget)} if control else {}
    stages = {name: Output(target.path / name) for name in STAGES}
    target.require_space(
        sum(n for name, n in needs.items() if overwrite or not (stages[name].path / CONFIG_FILE).exists())
    )
    conversion = {
        "variant": variant,
        "layers": planned.config.diff_layers,
        "lambda_init": planned.config.diff_lambda_init,
    }
    identity = {
        "settings": conversion | chosen.outcome_settings() | {"control": control},
        "source": start.fingerprint(),
        "data": [[report.fingerprint for report in inputs.reports], inputs.weights],
    }
    destination = prepare_push(push_to_hub, private, start)

    def train(stage: str, model: PathLike, with_recipe: Recipe, **options: Any) -> FinetuneResult:
        logger.info("Training the %s.", stage)
        begun = RunState(stages[stage], "finetune").exists()
        values: dict[str, Any] = asdict(with_recipe) | ({"lora_rank": None} if "match" in options else {})
        return finetune(
            model,
            stages[stage].path,
            data=sources,
            eval_data=eval_data,
            resume=begun,
            overwrite=not begun,
            **options,
            **values,
        )

    with target.locked():
        if state.exists() and not overwrite:
            state.resume(identity)
        else:
            for stage in stages.values():  # before the new identity is written, so that nothing old is taken for new
                _clear(stage)
            state.start(identity)
        converted, commit = stages["converted"].path, start.location.commit
        if not (converted / CONFIG_FILE).exists():
            result = convert(source, converted, **conversion, revision=commit, verify=verify, overwrite=True)
            checked = f" Its logits are within {result.logit_difference:.2g} of the source's." if verify else ""
            logger.info("Converted %s.%s", start.name, checked)
        tuned = train("model", converted, chosen)
        matched = train("control", source, control_recipe, match=tuned.output, revision=commit) if control else None

        models = {"source": start, "retrofit": open_checkpoint(tuned.output)}
        models |= {"control": open_checkpoint(matched.output)} if matched else {}
        restart = not RunState(stages["report"], "evaluate").exists()
        pairs = [("retrofit", "control")] if control else []
        evaluation = run_plan(plan, models, stages["report"], restart, pairs, restart_if_changed=True)
        note_evaluation(models["retrofit"], evaluation.verdicts)
    return RetrofitResult(tuned, matched, evaluation, finish_push(tuned.output, destination))


def _default_recipe(model: Checkpoint) -> str:
    if not (torch.cuda.is_available() and is_bitsandbytes_available()):
        return "lora"
    weights = sum(tensor.nbytes // tensor.dtype.itemsize * 2 for tensor in model.tensors.values())
    return "qlora" if weights > 0.6 * torch.cuda.get_device_properties(0).total_memory else "lora"


def _control_recipe(recipe: Recipe) -> Recipe:
    """All stays as it is, the KL term included. Only a recipe that is not LoRA gives way, with its learning rate."""
    return recipe if recipe.trains == "lora" else replace(recipe, trains="lora", lr=None)


def _clear(stage: Output) -> None:
    with stage.locked():
        stage.check(overwrite=True)
        if (state := RunState(stage, "")).exists():
            state.remove()
        stage.clear()
