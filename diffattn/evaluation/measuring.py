"""Runs the tasks, one model at a time. Several ranks divide the examples among them."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import product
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
    fits_on_cpu,
)
from diffattn.conversion.collapsing.layers import Fitted
from diffattn.core.activity import doing
from diffattn.data.forms import Reading
from diffattn.data.readers import InMemory
from diffattn.data.templates import ChatTemplate
from diffattn.devices.ranks import Ranks
from diffattn.evaluation.maps.probe import NotProbeable
from diffattn.evaluation.maps.reading import observe
from diffattn.evaluation.maps.second_map import second_map
from diffattn.evaluation.settings import Outcome, Suite, Task
from diffattn.inference.sharing import Sharing, on_ranks_that_fit
from diffattn.inference.subject import Subject
from diffattn.runs.fingerprints import with_tokenizer
from diffattn.runs.plan import Scoring
from diffattn.runs.store import Run, Step
from diffattn.weights.computed import Computed
from diffattn.weights.inference import fits_one_device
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

    def takes(self, task: Task | None) -> bool:
        if task is None:
            return self.form != OFF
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

    def kept(self, part: Part, compute: Callable[[Path], Any], ranks: Ranks) -> dict[str, Any]:
        entrant, task = part
        model, form, scoring = entrant.model, entrant.form, self.scoring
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
        if task and task.revision:
            inputs["revision"] = task.revision
        if form == COLLAPSED:
            inputs["fit"] = [length, scoring.samples, fits_on_cpu(), list(self.suite.training_texts)]
        return self.run.kept(self.step, inputs, compute, ranks)

    def loss(self, task: Task, model: Checkpoint, dtype: torch.dtype) -> float:
        """One model's mean loss. The report finds it stored, if it has the same examples."""
        in_dtype = replace(self, scoring=replace(self.scoring, dtype=dtype_name(dtype)))
        return fmean(measure([Entrant("", model)], [task], in_dtype)[""][task.name]["scores"]["loss"])


def measure(entrants: list[Entrant], tasks: Sequence[Task | None], scores: Scores) -> dict[str, dict[str, Any]]:
    """The outcomes by model and by task. All ranks call this."""
    by_model: dict[tuple[int, bool], list[Part]] = {}
    for entrant, task in product(entrants, tasks):
        if entrant.takes(task):
            by_model.setdefault((id(entrant.model), entrant.form == COLLAPSED), []).append((entrant, task))
    outcomes: dict[str, dict[str, Any]] = {entrant.name: {} for entrant in entrants}
    for number, parts in enumerate(by_model.values(), 1):
        first, ranks = parts[0][0], scores.run.ranks
        # A model is collapsed only once, and so on the first rank.
        is_shared = first.form != COLLAPSED and fits_one_device(first.model, scores.dtype, scores.scoring.load_in_4bit)
        with doing(f"scoring {first.name}, model {number} of {len(by_model)}" if first.name else "scoring a model"):
            found = on_ranks_that_fit(ranks, is_shared, partial(_measure_model, parts, scores))
        for (entrant, task), outcome in zip(parts, found, strict=True):
            outcomes[entrant.name][_name(task)] = outcome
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
def _measure_model(parts: list[Part], scores: Scores, ranks: Ranks) -> list[dict[str, Any]]:
    """The model is loaded only if something is left to do."""
    suite, first, scratch = scores.suite, parts[0][0], scores.run.scratch
    loading = ExitStack()

    @cache
    def collapse() -> tuple[Checkpoint, dict[str, Any]]:
        logger.info("Fitting %s.", first.name)
        with doing("fitting one map"):
            return Sharing().each(lambda: _collapsed(first.model, suite, Path(tempfile.mkdtemp(dir=scratch))))[0]

    @cache
    def subject() -> Subject:
        model = collapse()[0] if first.form == COLLAPSED else first.model
        opened = Subject.opened(model, scores.dtype, scores.scoring.load_in_4bit, suite.batch_size, ranks, scratch)
        return loading.enter_context(opened)

    def run(entrant: Entrant, task: Task | None, journal: Path) -> dict[str, Any]:
        subject().sharing = Sharing(ranks, journal)
        if task is None:
            model, details = collapse() if entrant.form == COLLAPSED else (entrant.model, {})
            return subject().sharing.each(lambda: _described(subject(), model))[0] | details
        started = time.perf_counter()
        try:
            with doing(task.name), second_map(subject().model, 0) if entrant.form == OFF else nullcontext():
                outcome = task.run(subject())
        except NotProbeable as reason:
            outcome = Outcome(note=f"Not measured: {reason}.")
        if entrant.name:  # a training reports its own losses
            logger.info(f"{entrant.name}: {task.name} took {time.perf_counter() - started:.0f} s. {outcome.note or ''}")
        ranks.first(entrant.model.require_unchanged)  # its weights may be mapped from its files
        return asdict(outcome)

    with loading:
        return [scores.kept(part, partial(run, *part), ranks) for part in parts]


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
