"""Checks an evaluation's input and builds its examples, before any model is loaded."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from diffattn.checkpoint.inference import scoring_dtype
from diffattn.checkpoint.loading import require_bitsandbytes
from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.tensors import dtype_name
from diffattn.data.encoding import Encoder
from diffattn.data.overlap import TrainedOn, has_all_hashes
from diffattn.data.prompts import DEFAULT_PROMPT, check_prompt
from diffattn.errors import CheckpointError, SettingsError
from diffattn.evaluate.comparison import fewest_units, interval_level
from diffattn.evaluate.settings import Settings, Task
from diffattn.evaluate.tasks.attention import Attention
from diffattn.evaluate.tasks.icl import ICL
from diffattn.evaluate.tasks.needles import Needles
from diffattn.evaluate.tasks.numerics import Outliers, Quantization
from diffattn.evaluate.tasks.perplexity import HeldOut, Perplexity
from diffattn.evaluate.tasks.qa import QA

logger = logging.getLogger(__name__)

MAX_SAMPLES = 10_000
TASKS: dict[str, type[Task]] = {t.name: t for t in (Perplexity, Needles, QA, Attention, Outliers, Quantization, ICL)}
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Plan:
    settings: Settings
    tasks: list[Task]
    dtype: torch.dtype
    load_in_4bit: bool
    batch_size: int
    ablation: bool
    notes: list[str]  # where the examples are not what was asked for
    overlap: dict[str, int]  # by task, the examples that were left out because a model was trained on them

    @property
    def fewest_units(self) -> int:
        """For a verdict on a measure of quality."""
        return fewest_units(interval_level(measure for task in self.tasks for measure in task.measures.values()))

    def announce(self) -> None:
        """Say before the long work what the report will not be able to tell."""
        for task in self.tasks:
            if isinstance(task, HeldOut):
                continue  # `finetune` speaks for its data
            if task.units < self.fewest_units and any(measure.better for measure in task.measures.values()):
                logger.warning(
                    "The %s task has %d samples, which is too few samples to tell. It takes at least %d. %s.",
                    *(task.name, task.units, self.fewest_units, task.more_units),
                )
        for note in self.notes:
            logger.warning("%s", note)

    def record(self) -> dict[str, Any]:
        """All that decides the numbers. Files appear by name alone, since results get shared."""
        files = {key: Path(path).name for key in ("text", "qa") if (path := getattr(self.settings, key))}
        given = {f.name: getattr(self.settings, f.name) for f in fields(self.settings) if f.name != "trained_on"}
        loading = {"dtype": dtype_name(self.dtype), "load_in_4bit": self.load_in_4bit}
        return given | files | loading | {"tasks": [t.name for t in self.tasks], "ablation": self.ablation}

    def fingerprints(self) -> dict[str, str]:
        return {task.name: hashlib.sha256(repr(task.examples).encode()).hexdigest() for task in self.tasks}


def make_plan(
    checkpoints: Sequence[Checkpoint],
    *,
    tasks: str | Sequence[str] | None = None,
    text: PathLike | None = None,
    qa: PathLike | None = None,
    lengths: str | Sequence[int] | None = None,
    distractors: str | Sequence[int] | None = None,
    samples: int | None = None,
    seed: int = 0,
    prompt: str | None = None,
    batch_size: int | None = None,
    load_in_4bit: bool = False,
    ablation: bool = True,
    trained_on: TrainedOn | None = None,
    held_out: HeldOut | None = None,
) -> Plan:
    """The first checkpoint is the baseline, whose tokenizer sizes the examples.

    `trained_on` and `held_out` come from a training run that is yet to make some of the models.
    """
    names = list(TASKS) if tasks is None else list(dict.fromkeys(_items(tasks)))
    for name in names or [""]:
        if name not in TASKS:
            raise SettingsError(f"There is no task {name!r}. The tasks are {', '.join(TASKS)}.")
    for flag, value in (("--samples", samples), ("--batch-size", batch_size)):
        if value is not None and not 1 <= value <= MAX_SAMPLES:
            raise SettingsError(f"{flag} must be from 1 to {MAX_SAMPLES:,}.")
    for flag, path, readers in (
        ("--qa", qa, {"qa"}),
        ("--text", text, {n for n, t in TASKS.items() if t.counts_tokens}),
    ):
        if path is not None and not readers & set(names):
            raise SettingsError(f"No chosen task reads {flag}. Add {' or '.join(sorted(readers))} to --tasks.")
    if load_in_4bit:
        require_bitsandbytes()
    for checkpoint in checkpoints:
        if type(checkpoint.config) not in MODEL_FOR_CAUSAL_LM_MAPPING or checkpoint.tokenizer is None:
            raise CheckpointError(f"{checkpoint.name} must be a causal language model with its tokenizer files.")

    on_cpu = not torch.accelerator.is_available()
    shortest = min(checkpoints, key=_context)
    usual = {min(length, _context(shortest)) for length in ((512, 1024) if on_cpu else (1024, 4096))}
    settings = Settings(
        lengths=sorted(usual) if lengths is None else _numbers(lengths, "--lengths", least=16),
        samples=samples or (4 if on_cpu else 20),
        seed=seed,
        prompt=_prompt(prompt, checkpoints),
        distractors=_numbers((3, 9) if distractors is None else distractors, "--distractors", least=0),
        text=None if text is None else os.fspath(text),
        qa=None if qa is None else os.fspath(qa),
        trained_on=trained_on or TrainedOn.by(checkpoints),
    )
    if max(settings.lengths) > _context(shortest):
        raise SettingsError(
            f"--lengths asks for {max(settings.lengths)} tokens, and the context of {shortest.name} is "
            f"{_context(shortest)}."
        )
    built = [TASKS[name](settings, Encoder(checkpoints[0].tokenizer)) for name in TASKS if name in names]
    built = [held_out, *built] if held_out else built
    usable = [task for task in built if task.examples]
    for checkpoint in checkpoints:
        _check_fits(checkpoint, checkpoints[0], usable, settings)
    notes = [note for task in built for note in task.notes]
    notes += [f"The {task.name} task has no examples left." for task in built if task.overlap and not task.examples]
    if (text or qa) and not all(map(has_all_hashes, checkpoints)):
        notes.append("Some of the fine-tuning data is not on record, so overlap with it was not checked.")
    overlap = {task.name: task.overlap for task in built if task.overlap}
    return Plan(settings, usable, scoring_dtype(checkpoints), load_in_4bit, batch_size or 1, ablation, notes, overlap)


def _check_fits(checkpoint: Checkpoint, baseline: Checkpoint, tasks: list[Task], settings: Settings) -> None:
    encoder, first = Encoder(checkpoint.tokenizer), Encoder(baseline.tokenizer)
    if per_token := [task.name for task in tasks if task.counts_tokens]:
        sample = settings.corpus[:100_000]
        if encoder.bos + encoder.tokens(sample) != first.bos + first.tokens(sample):
            others = ",".join(name for name, task in TASKS.items() if not task.counts_tokens)
            raise SettingsError(
                f"{checkpoint.name} and {baseline.name} have different tokenizers, so {', '.join(per_token)} "
                f"cannot be compared. Use --tasks {others}."
            )
    for task in tasks:
        if (needed := task.longest(encoder)) > _context(checkpoint):
            flag = "--distractors" if task.name == "qa" else "--lengths"
            raise SettingsError(
                f"The {task.name} task needs {needed} tokens, and the context of {checkpoint.name} is "
                f"{_context(checkpoint)}. Lower {flag}."
            )


def _context(checkpoint: Checkpoint) -> int:
    return getattr(checkpoint.config.get_text_config(), "max_position_embeddings", None) or 1 << 30


def _prompt(given: str | None, checkpoints: Sequence[Checkpoint]) -> str:
    """By default, the one that the models were fine-tuned with."""
    trained = {step["recipe"]["prompt"] for c in checkpoints for step in c.record.get("steps", []) if "recipe" in step}
    if given is None and len(trained) > 1:
        raise SettingsError("The models were fine-tuned with different prompts. Choose one for all with --prompt.")
    try:
        return check_prompt(next(iter(trained), DEFAULT_PROMPT) if given is None else given)
    except ValueError as error:
        raise SettingsError(f"--prompt: {error}.") from None


def _items(value: str | Sequence[Any]) -> list[str]:
    return [
        item for part in (value.split(",") if isinstance(value, str) else value) if (item := str(part).strip().lower())
    ]


def _numbers(value: str | Sequence[int], flag: str, least: int) -> list[int]:
    items = _items(value)
    if not items or not all(item.isdecimal() and len(item) < 9 and int(item) >= least for item in items):
        raise SettingsError(f"{flag} takes whole numbers of at least {least}, separated by commas; not {value!r}.")
    return sorted(set(map(int, items)))
