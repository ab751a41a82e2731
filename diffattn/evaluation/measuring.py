"""Runs the tasks, one model at a time. Several ranks divide the tasks among them."""

import logging
import math
import tempfile
import time
from collections import ChainMap
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from diffattn.conversion.collapsing.calibration import (
    FEWEST_EXAMPLES,
    FEWEST_TOKENS,
    Calibration,
    calibration_corpus,
    default_tokens,
)
from diffattn.conversion.collapsing.layers import Fitted
from diffattn.data.forms import Reading
from diffattn.data.readers import InMemory
from diffattn.data.templates import ChatTemplate
from diffattn.devices.hardware import Hardware
from diffattn.errors import SettingsError
from diffattn.evaluation.maps.probe import NotProbeable
from diffattn.evaluation.maps.reading import observe
from diffattn.evaluation.maps.second_map import second_map
from diffattn.evaluation.planning import EvaluationPlan
from diffattn.evaluation.results import COLLAPSED, OFF, Arm
from diffattn.evaluation.settings import Outcome, Task
from diffattn.evaluation.subject import Subject
from diffattn.runs.fingerprints import with_tokenizer
from diffattn.runs.store import Run, Step
from diffattn.weights.computed import Computed
from diffattn.weights.inference import fits_one_device, on_own_device
from diffattn.weights.loaded import Loaded
from diffattn.weights.loading import free_memory, is_out_of_memory
from diffattn.weights.model import Checkpoint
from diffattn.weights.tensors import dtype_name

logger = logging.getLogger(__name__)

COSTS = "costs"
Part = tuple[Arm, Task | None]  # `None` stands for the model's costs


@dataclass(frozen=True)
class Scores:
    """Each score is stored under all that decides it, so a rerun measures only what is new."""

    run: Run
    step: Step
    plan: EvaluationPlan

    def kept(self, model: Checkpoint, form: str, task: Task | None, compute: Callable[[], Any]) -> dict[str, Any]:
        """Without a task, the model's costs."""
        plan = self.plan
        length = min(plan.settings.lengths)
        inputs: dict[str, Any] = {
            "model": with_tokenizer(model),
            "form": form,
            "task": _name(task),
            "examples": task.fingerprint if task else length,
            "prompt": plan.settings.prompt,
            "may_think": ChatTemplate(model.tokenizer).may_think,
            "dtype": dtype_name(plan.dtype),
            "load_in_4bit": plan.options.load_in_4bit,
        }
        if form == COLLAPSED:
            inputs["fit"] = [length, plan.settings.samples, Hardware.detect().on_cpu, list(plan.training_texts)]
        return self.run.kept(self.step, inputs, compute)

    def loss(self, task: Task, model: Checkpoint, dtype: torch.dtype) -> float:
        """One model's mean loss on this rank's device. The report finds it stored, if it has the same examples."""
        in_dtype = replace(self, plan=replace(self.plan, dtype=dtype))
        (outcome,) = _measure_model([(Arm("", model), task)], in_dtype, self.run.ranks.count).values()
        return fmean(outcome["scores"]["loss"])


def measure(arms: list[Arm], scores: Scores) -> dict[str, dict[str, Any]]:
    """The outcomes by model and by task. Each also has an entry `costs`, unless its second map is off."""
    plan, ranks = scores.plan, scores.run.ranks
    fitting = (fits_one_device(arm.model, plan.dtype, plan.options.load_in_4bit) for arm in arms)
    workers = ranks.count if ranks.count > 1 and all(fitting) else 1
    if workers < ranks.count:
        logger.info("A model does not fit one device, so the first process evaluates alone, on all of its GPUs.")
    parts: list[Part] = [(arm, task) for arm in arms for task in plan.tasks if arm.takes(task)]
    parts += [(arm, None) for arm in arms if arm.form != OFF]
    # A model is collapsed only once, and so on the first rank.
    own = [part for n, part in enumerate(parts) if ranks.index == (0 if part[0].form == COLLAPSED else n % workers)]

    by_model: dict[tuple[int, bool], list[Part]] = {}
    for arm, task in own:
        by_model.setdefault((id(arm.model), arm.form == COLLAPSED), []).append((arm, task))

    def work() -> list[dict[tuple[str, str], Any]]:
        try:
            return [_measure_model(its, scores, workers) for its in by_model.values()]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            cure = "Lower --lengths; `diffattn evaluate` also has --batch-size and --load-in-4bit."
            raise SettingsError(f"Out of memory while evaluating. {cure}") from error

    found = ChainMap(*chain.from_iterable(ranks.each(work)))
    outcomes: dict[str, dict[str, Any]] = {arm.name: {} for arm in arms}
    for arm, task in parts:
        outcomes[arm.name][_name(task)] = found[arm.name, _name(task)]
    return outcomes


def _name(task: Task | None) -> str:
    return task.name if task else COSTS


def _collapsed(model: Checkpoint, plan: EvaluationPlan, scratch: Path) -> tuple[Checkpoint, dict[str, Any]]:
    """The model with one map in every layer, and what the report says of that. No example that is scored is fitted."""
    length = min(plan.settings.lengths)
    tokens = max(min(2 * plan.settings.samples * length, default_tokens()), FEWEST_TOKENS)
    has_data = len(set(plan.training_texts)) >= FEWEST_EXAMPLES
    rows = InMemory("the training data", [{"text": text} for text in plan.training_texts])
    examples = calibration_corpus(model, rows, Reading(), length, scratch).train.examples() if has_data else None
    calibration = Calibration.of(model, examples, tokens, length, scratch)
    fitted = Fitted(model, calibration, scratch)
    (found,) = fitted.measure([list(fitted.errors)], calibration.reporting)
    by_layer = [(layer, math.sqrt(error)) for layer, error in fitted.errors.items()]
    details = {"kl": found.kl, "agreement": found.agreement, "error_by_layer": by_layer}
    details |= {"tokens": tokens, "seq_len": length, "has_data": has_data}  # for `collapse`, to make the same model
    return Computed.of(model, *fitted.checkpoint(list(fitted.errors))), details


@torch.no_grad()
def _measure_model(parts: list[Part], scores: Scores, workers: int) -> dict[tuple[str, str], Any]:
    """The model is loaded only if something is left to do."""
    plan, checkpoint = scores.plan, parts[0][0].model
    borrowing = ExitStack()
    free_memory()  # of the model before

    @cache
    def collapse() -> tuple[Checkpoint, dict[str, Any]]:
        logger.info("Fitting %s.", parts[0][0].name)
        return _collapsed(checkpoint, plan, Path(tempfile.mkdtemp(dir=scores.run.scratch)))

    @cache
    def subject() -> Subject:
        if isinstance(checkpoint, Loaded):
            return borrowing.enter_context(Subject.borrowed(checkpoint, plan.options.batch_size or 1))
        loading = {"scratch": scores.run.scratch} | (on_own_device(workers) if workers > 1 else {})
        loaded = collapse()[0] if parts[0][0].form == COLLAPSED else checkpoint
        return Subject.load(loaded, plan.dtype, plan.options.load_in_4bit, plan.options.batch_size or 1, **loading)

    def run(arm: Arm, task: Task | None) -> dict[str, Any]:
        if task is None and arm.form == COLLAPSED:
            return _described(subject(), collapse()[0]) | collapse()[1]
        if task is None:
            return _described(subject(), checkpoint)
        started = time.perf_counter()
        try:
            with second_map(subject().model, 0) if arm.form == OFF else nullcontext():
                outcome = task.run(subject())
        except NotProbeable as reason:
            outcome = Outcome(note=f"Not measured: {reason}.")
        if arm.name:  # a training reports its own losses
            logger.info(f"{arm.name}: {task.name} took {time.perf_counter() - started:.0f} s. {outcome.note or ''}")
        return asdict(outcome)

    with borrowing:
        return {
            (arm.name, _name(task)): scores.kept(arm.model, arm.form, task, partial(run, arm, task))
            for arm, task in parts
        }


def _described(subject: Subject, checkpoint: Checkpoint) -> dict[str, Any]:
    """It has no speeds, since a model that is timed by itself on a busy machine can be off by a factor of three."""
    ids = subject.encoder.bos + subject.encoder.tokens("The river runs to the sea.")
    logits, cache = subject.extend(ids)
    cached = [getattr(layer, name, None) for layer in getattr(cache, "layers", []) for name in ("keys", "values")]
    maps = {}
    if checkpoint.is_differential or checkpoint.is_diffllama:
        with suppress(NotProbeable):
            maps = observe(subject.model, subject.tensor([ids]), None, range(len(ids)))
    return {
        "model_type": checkpoint.config.model_type,
        "variant": checkpoint.variant,
        "finite": not logits.isnan().any().item(),
        "parameters": subject.model.num_parameters(),
        "cache_bytes_per_token": sum(tensor[..., :1, :].nbytes for tensor in cached if tensor is not None),
        "lambda_by_layer": [(n, found.lambdas.mean().item()) for n, found in maps.items() if found.lambdas is not None],
    }
