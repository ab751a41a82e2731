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
from diffattn.evaluation.settings import Outcome, Suite, Task
from diffattn.evaluation.subject import Subject
from diffattn.runs.fingerprints import with_tokenizer
from diffattn.runs.plan import Scoring
from diffattn.runs.store import Run, Step
from diffattn.weights.computed import Computed
from diffattn.weights.inference import fits_one_device, on_own_device
from diffattn.weights.loaded import Loaded
from diffattn.weights.loading import free_memory, is_out_of_memory
from diffattn.weights.model import Checkpoint
from diffattn.weights.tensors import dtype_name

logger = logging.getLogger(__name__)

COSTS = "costs"
OFF = "off"
COLLAPSED = "collapsed"


@dataclass(frozen=True)
class Entrant:
    """A model to be scored: as it is, with its second map off, or collapsed to one map."""

    name: str
    model: Checkpoint
    arm: str = ""  # in the results. The name of its first seed is the same.
    seed: str = ""
    form: str = ""  # or OFF or COLLAPSED

    def takes(self, task: Task) -> bool:
        measures_quality = any(measure.better for measure in task.measures.values())
        return task.ablated if self.form else (measures_quality or self.name == self.arm)

    def in_form(self, form: str) -> "Entrant":
        name = f"{self.name}, {'second map off' if form == OFF else form}"
        return Entrant(name, self.model, name, self.seed, form)


Part = tuple[Entrant, Task | None]  # `None` stands for the model's costs


@dataclass(frozen=True)
class Scores:
    """Each score is stored under all that decides it, so a rerun measures only what is new."""

    run: Run
    step: Step
    scoring: Scoring
    suite: Suite

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.scoring.dtype)

    def kept(self, model: Checkpoint, form: str, task: Task | None, compute: Callable[[], Any]) -> dict[str, Any]:
        """Without a task, the model's costs."""
        scoring = self.scoring
        length = min(scoring.lengths)
        inputs: dict[str, Any] = {
            "model": with_tokenizer(model),
            "form": form,
            "task": _name(task),
            "examples": task.fingerprint if task else length,
            "prompt": scoring.prompt,
            "may_think": ChatTemplate(model.tokenizer).may_think,
            "dtype": scoring.dtype,
            "load_in_4bit": scoring.load_in_4bit,
        }
        if form == COLLAPSED:
            inputs["fit"] = [length, scoring.samples, Hardware.detect().on_cpu, list(self.suite.training_texts)]
        return self.run.kept(self.step, inputs, compute)

    def loss(self, task: Task, model: Checkpoint, dtype: torch.dtype) -> float:
        """One model's mean loss on this rank's device. The report finds it stored, if it has the same examples."""
        in_dtype = replace(self, scoring=replace(self.scoring, dtype=dtype_name(dtype)))
        (outcome,) = _measure_model([(Entrant("", model), task)], in_dtype, self.run.ranks.count).values()
        return fmean(outcome["scores"]["loss"])


def measure(entrants: list[Entrant], scores: Scores) -> dict[str, dict[str, Any]]:
    """The outcomes by model and by task. Each also has an entry `costs`, unless its second map is off."""
    suite, ranks = scores.suite, scores.run.ranks
    fitting = (fits_one_device(entrant.model, scores.dtype, scores.scoring.load_in_4bit) for entrant in entrants)
    workers = ranks.count if ranks.count > 1 and all(fitting) else 1
    if workers < ranks.count:
        logger.info("A model does not fit one device, so the first process evaluates alone, on all of its GPUs.")
    parts: list[Part] = [(entrant, task) for entrant in entrants for task in suite.tasks if entrant.takes(task)]
    parts += [(entrant, None) for entrant in entrants if entrant.form != OFF]
    # A model is collapsed only once, and so on the first rank.
    own = [part for n, part in enumerate(parts) if ranks.index == (0 if part[0].form == COLLAPSED else n % workers)]

    by_model: dict[tuple[int, bool], list[Part]] = {}
    for entrant, task in own:
        by_model.setdefault((id(entrant.model), entrant.form == COLLAPSED), []).append((entrant, task))

    def work() -> list[dict[tuple[str, str], Any]]:
        try:
            return [_measure_model(its, scores, workers) for its in by_model.values()]
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            cure = "Lower --lengths; `diffattn evaluate` also has --batch-size and --load-in-4bit."
            raise SettingsError(f"Out of memory while evaluating. {cure}") from error

    found = ChainMap(*chain.from_iterable(ranks.each(work)))
    outcomes: dict[str, dict[str, Any]] = {entrant.name: {} for entrant in entrants}
    for entrant, task in parts:
        outcomes[entrant.name][_name(task)] = found[entrant.name, _name(task)]
    return outcomes


def _name(task: Task | None) -> str:
    return task.name if task else COSTS


def _collapsed(model: Checkpoint, suite: Suite, scratch: Path) -> tuple[Checkpoint, dict[str, Any]]:
    """The model with one map in every layer, and what the report says of that. No example that is scored is fitted."""
    length = min(suite.settings.lengths)
    tokens = max(min(2 * suite.settings.samples * length, default_tokens()), FEWEST_TOKENS)
    has_data = len(set(suite.training_texts)) >= FEWEST_EXAMPLES
    rows = InMemory("the training data", [{"text": text} for text in suite.training_texts])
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
    suite, checkpoint = scores.suite, parts[0][0].model
    borrowing = ExitStack()
    free_memory()  # of the model before

    @cache
    def collapse() -> tuple[Checkpoint, dict[str, Any]]:
        logger.info("Fitting %s.", parts[0][0].name)
        return _collapsed(checkpoint, suite, Path(tempfile.mkdtemp(dir=scores.run.scratch)))

    @cache
    def subject() -> Subject:
        if isinstance(checkpoint, Loaded):
            return borrowing.enter_context(Subject.borrowed(checkpoint, suite.batch_size))
        loading = {"scratch": scores.run.scratch} | (on_own_device(workers) if workers > 1 else {})
        loaded = collapse()[0] if parts[0][0].form == COLLAPSED else checkpoint
        return Subject.load(loaded, scores.dtype, scores.scoring.load_in_4bit, suite.batch_size, **loading)

    def run(entrant: Entrant, task: Task | None) -> dict[str, Any]:
        if task is None and entrant.form == COLLAPSED:
            return _described(subject(), collapse()[0]) | collapse()[1]
        if task is None:
            return _described(subject(), checkpoint)
        started = time.perf_counter()
        try:
            with second_map(subject().model, 0) if entrant.form == OFF else nullcontext():
                outcome = task.run(subject())
        except NotProbeable as reason:
            outcome = Outcome(note=f"Not measured: {reason}.")
        if entrant.name:  # a training reports its own losses
            logger.info(f"{entrant.name}: {task.name} took {time.perf_counter() - started:.0f} s. {outcome.note or ''}")
        checkpoint.require_unchanged()  # its weights may be mapped from its files
        return asdict(outcome)

    with borrowing:
        return {
            (entrant.name, _name(task)): scores.kept(entrant.model, entrant.form, task, partial(run, entrant, task))
            for entrant, task in parts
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
