"""Checks an evaluation's input and builds its examples, before any model is loaded."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from diffattn.checkpoint.loading import has_bf16, require_bitsandbytes
from diffattn.checkpoint.model import Checkpoint
from diffattn.data.encoding import Encoder
from diffattn.data.prompts import DEFAULT_PROMPT, check_prompt
from diffattn.errors import CheckpointError, SettingsError
from diffattn.evaluate.settings import Settings, Task
from diffattn.evaluate.tasks.attention import Attention
from diffattn.evaluate.tasks.icl import ICL
from diffattn.evaluate.tasks.needles import Needles
from diffattn.evaluate.tasks.numerics import Outliers, Quantization
from diffattn.evaluate.tasks.perplexity import Perplexity
from diffattn.evaluate.tasks.qa import QA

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

    def record(self) -> dict[str, Any]:
        """All that decides the numbers. Files appear by name alone, since results get shared."""
        files = {key: Path(path).name for key in ("text", "qa") if (path := getattr(self.settings, key))}
        loading = {"dtype": str(self.dtype).removeprefix("torch."), "load_in_4bit": self.load_in_4bit}
        return (
            asdict(self.settings) | files | loading | {"tasks": [t.name for t in self.tasks], "ablation": self.ablation}
        )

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
) -> Plan:
    """The first checkpoint is the baseline, whose tokenizer sizes the examples."""
    names = list(TASKS) if tasks is None else list(dict.fromkeys(_items(tasks)))
    for name in names or [""]:
        if name not in TASKS:
            raise SettingsError(f"There is no task {name!r}. The tasks are {', '.join(TASKS)}.")
    for flag, value in (("--samples", samples), ("--batch-size", batch_size)):
        if value is not None and value < 1:
            raise SettingsError(f"{flag} must be at least 1.")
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
    )
    if max(settings.lengths) > _context(shortest):
        raise SettingsError(
            f"--lengths asks for {max(settings.lengths)} tokens, and the context of {shortest.name} is "
            f"{_context(shortest)}."
        )
    built = [TASKS[name](settings, Encoder(checkpoints[0].tokenizer)) for name in TASKS if name in names]
    for checkpoint in checkpoints:
        _check_fits(checkpoint, checkpoints[0], built, settings)
    dtype = torch.bfloat16 if has_bf16() else torch.float32
    return Plan(settings, built, dtype, load_in_4bit, batch_size or 1, ablation)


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
