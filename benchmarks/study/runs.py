"""One run: train an arm, score it, and keep the result."""

import math
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.study.arms import BY_KIND, CANDIDATES, COMMON, retrieval_layers, starting_model, train
from benchmarks.study.examples import read_rows, write_rows
from benchmarks.study.focus import focusing, retrieval_heads
from benchmarks.study.scoring import answer_losses, ask, gold_while_copying
from diffattn.errors import SettingsError
from diffattn.evaluation.subject import Subject
from diffattn.weights.json_files import read_object
from diffattn.weights.loading import free_memory
from diffattn.weights.opening import open_model


@dataclass(frozen=True)
class Run:
    stage: str  # "screen" is scored on the development examples, and "final" on the test examples
    name: str
    candidate: str | None = None  # None: the source as it is
    steps: int = 0
    seed: int = 0
    match: str | None = None  # a candidate with as many trained parameters
    focus: bool = False  # add the focus loss, whatever the candidate

    @property
    def matched(self) -> "Run":
        """One step of that candidate, which is enough for `finetune` to count them."""
        return Run("match", str(self.match), self.match, steps=1)


@dataclass(frozen=True)
class Study:
    """Examples and models are in `out`, and are made again if they are lost. What must last is in `results`."""

    out: Path
    results: Path
    source: str
    precision: str
    backend: str | None = None  # for training

    def result_path(self, stage: str, name: str) -> Path:
        return self.results / stage / f"{name}.json"

    def result(self, stage: str, name: str) -> dict[str, Any]:
        return read_object(self.result_path(stage, name))

    def examples(self, name: str) -> list[Any]:
        return read_rows(self.out / "examples" / f"{name}.jsonl")

    def training_examples(self, stage: str) -> list[Any]:
        return self.examples("train-with-text" if stage == "final" else "train")

    def require_same(self, stage: str, settings: dict[str, Any]) -> None:
        """Note a stage's settings, or refuse to mix its results with those of others."""
        path = self.result_path(stage, "settings")
        settings = settings | {"model": self.source, "precision": self.precision, "attention": self.backend}
        if not path.exists():
            write_rows(path, [settings])
        for key, value in read_object(path).items():
            if settings.get(key) != value:
                raise SettingsError(
                    f"{path.parent} has results for which `{key}` was {value!r}, and it is now {settings.get(key)!r}. "
                    "Restore that, or choose another folder."
                )

    def perform(self, run: Run) -> None:
        model, training = self.trained(run) if run.candidate else (self.source, {})
        free_memory()
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        subject = Subject.load(open_model(model), dtype, four_bit=False, batch_size=1)
        scores = self._screen(subject, run) if run.stage == "screen" else self._final(subject)
        write_rows(self.result_path(run.stage, run.name), [{"candidate": run.candidate} | training | scores])
        print(f"Finished {run.stage} {run.name}.", flush=True)

    def trained(self, run: Run) -> tuple[Path, dict[str, Any]]:
        """The model, and the facts of its training."""
        candidate, examples = CANDIDATES[str(run.candidate)], self.training_examples(run.stage)[: run.steps]
        focus = run.focus or candidate.focus
        folder = self.out / "runs" / run.stage / f"{run.candidate}-{run.steps}-steps-seed-{run.seed}"
        gold = self.result("screen", "source")["gold"] if candidate.retrieval_layers or focus else []
        settings = COMMON | BY_KIND[candidate.kind] | candidate.settings
        settings |= {"seed": run.seed, "precision": self.precision}
        settings |= {"attn_implementation": "eager" if focus else self.backend}
        settings |= {"match": self.trained(run.matched)[0], "lora_rank": None} if run.match else {}
        start = starting_model(candidate, self.source, retrieval_layers(gold), folder)
        with focusing(retrieval_heads(gold), examples) if focus else nullcontext():
            return folder / "model", train(start, folder, examples, settings)

    def _screen(self, subject: Subject, run: Run) -> dict[str, Any]:
        contexts = self.examples("development")
        losses = [[round(loss, 4) for loss in answer_losses(subject, context)] for context in contexts]
        scores: dict[str, Any] = {"answer_losses": losses}
        if run.candidate is None:
            scores["gold"] = (
                torch.stack([gold_while_copying(subject, context) for context in contexts[:4]])
                .mean(0)
                .double()
                .round(decimals=5)
                .tolist()
            )
        return scores | {"perplexity": _perplexity(subject, self.examples("development-text"))}

    def _final(self, subject: Subject) -> dict[str, Any]:
        heads = retrieval_heads(self.result("screen", "source")["gold"])
        return {
            "answers": [ask(subject, context, heads) for context in self.examples("test")],
            "perplexity": _perplexity(subject, self.examples("test-text")),
            "passage_perplexity": _perplexity(subject, self.examples("test-passages")),
        }


@torch.no_grad()
def _perplexity(subject: Subject, windows: list[list[int]]) -> float:
    return math.exp(torch.cat([scored.losses for scored in subject.score(windows)]).mean())
