"""Screens retrofits and plain controls, takes the best of each to finals with three seeds, and writes summary.md.

    python -m benchmarks.study OUT --data FOLDER [--model HUB_ID] [--tokens N]

FOLDER holds nq-train.jsonl, nq-test.jsonl, wikitext2-valid.txt and wikitext2-test.txt; docs/findings.md says where
they come from. Run the same command again to go on after an interruption.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

import diffattn
from benchmarks.study.arms import CANDIDATES, finals_focus
from benchmarks.study.examples import (
    TEST_PASSAGES,
    chats,
    contexts,
    read_rows,
    split_by_title,
    steps_for,
    with_text,
    write_rows,
)
from benchmarks.study.runs import Run, Study
from benchmarks.study.summary import best_candidates, final_tables, screening_table
from diffattn.data.encoding import Encoder
from diffattn.evaluation.report import render_report
from diffattn.evaluation.settings import Settings
from diffattn.evaluation.tasks.perplexity import OnText
from diffattn.runs.locking import locked
from diffattn.weights.opening import open_model
from diffattn_settings.recipe import DEFAULT_PROMPT

STAGES = ("screen", "final", "report")


def _wikitext(options: argparse.Namespace, part: str) -> Settings:
    return Settings([], 0, 0, DEFAULT_PROMPT, [], str(options.data / f"wikitext2-{part}.txt"), None)


def store_examples(study: Study, options: argparse.Namespace, stage: str) -> None:
    """The test files are first opened for the finals."""
    folder, encoder = study.out / "examples", Encoder(open_model(study.source).tokenizer)
    for name in (
        ("nq-train.jsonl", "wikitext2-valid.txt") if stage == "screen" else ("nq-test.jsonl", "wikitext2-test.txt")
    ):
        if not (options.data / name).is_file():
            raise diffattn.DataError(f"{options.data} has no {name}. See docs/findings.md.")
    built: dict[str, list[Any]]
    if stage == "screen":
        asked, rest = split_by_title(read_rows(options.data / "nq-train.jsonl"), options.development)
        name, text, count, built = "development", "valid", 4, {"train": chats(rest, encoder)}
    else:
        asked = read_rows(options.data / "nq-test.jsonl")
        name, text, count = "test", "test", 16
        built = {
            "train-with-text": with_text(study.examples("train"), _wikitext(options, "valid").corpus, encoder),
            "test-passages": [encoder.bos + encoder.tokens(row["context"]) for row in asked[:: 1 + len(asked) // 32]],
        }
    stored: dict[str, Any] = {name: list(contexts(asked, TEST_PASSAGES)), **built}
    stored[f"{name}-text"] = OnText(_wikitext(options, text), encoder, options.window, count).examples
    fingerprint = hashlib.sha256(json.dumps(stored).encode()).hexdigest()[:16]
    budget: dict[str, Any] = {"screen_tokens": options.screen_tokens}
    if stage == "final":
        budget = {"tokens": options.tokens, **best_candidates(study)}
    study.require_same(stage, budget | {"examples": fingerprint})
    for key, rows in stored.items():
        write_rows(folder / f"{key}.jsonl", rows)


def perform(study: Study, runs: list[Run], jobs: int) -> None:
    runs = [run for run in runs if not study.result_path(run.stage, run.name).exists()]
    for matched in {run.matched for run in runs if run.match}:  # here, or two jobs would both write it
        study.trained(matched)
    if jobs == 1:
        for run in runs:
            study.perform(run)
        return
    threads, fresh = max(1, (os.cpu_count() or 1) // jobs), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, fresh, torch.set_num_threads, (threads,)) as pool:
        list(pool.map(study.perform, runs))


def screen(study: Study, options: argparse.Namespace) -> None:
    steps, first = steps_for(options.screen_tokens, study.examples("train")), next(iter(CANDIDATES))
    runs = [
        Run("screen", name, name, steps, match=first if c.kind == "lora" else None) for name, c in CANDIDATES.items()
    ]
    perform(study, [Run("screen", "source")], jobs=1)  # which finds the retrieval heads
    perform(study, runs, options.jobs)


def finals(study: Study, options: argparse.Namespace) -> dict[str, list[Run]]:
    best, examples = best_candidates(study), study.training_examples("final")
    steps, focus = steps_for(options.tokens, examples), finals_focus(best)

    def runs(kind: str, steps: int, suffix: str = "") -> list[Run]:
        match, seeds = best["differential"] if kind == "lora" else None, range(options.seeds)
        return [Run("final", f"{kind}{suffix}-{seed}", best[kind], steps, seed, match, focus) for seed in seeds]

    def seconds(arm: str) -> float:
        return fmean(study.result("final", run.name)["seconds"] for run in arms[arm])

    arms = {kind: runs(kind, steps) for kind in ("differential", "lora")}
    perform(study, [*arms["differential"], *arms["lora"]], options.jobs)
    longer = round(steps * seconds("differential") / seconds("lora"))
    if longer > len(examples):
        raise diffattn.DataError(f"Equal time takes {longer} examples, and there are {len(examples)}. Lower --tokens.")
    arms["lora, equal time"] = runs("lora", longer, "-equal-time")
    arms |= {"temperature": runs("temperature", steps), "source": [Run("final", "source")]}
    perform(study, [run for members in arms.values() for run in members], options.jobs)
    return arms


def report(study: Study, options: argparse.Namespace, arms: dict[str, list[Run]]) -> None:
    """The paper's other measurements, on the first seed."""
    if not (kept := study.result_path("final", "report")).exists():
        evaluation = diffattn.evaluate(
            [study.trained(arms[arm][0])[0] for arm in ("lora", "differential")],
            study.out / "report",
            tasks="needles,attention,outliers,quantization,icl",
            text=options.data / "wikitext2-test.txt",
            lengths=[options.window, 2 * options.window],
            samples=options.samples,
        )
        write_rows(kept, [evaluation.results])
    (study.out / "report.html").write_text(render_report(study.result("final", "report")), encoding="utf-8")


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--results", type=Path, help="Where each result is kept as it arrives. OUT/results by default.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=56_000, help="For each arm and seed in the finals.")
    parser.add_argument("--screen-tokens", type=int, default=30_000, help="For each candidate.")
    parser.add_argument("--development", type=int, default=128, help="Questions on which candidates are chosen.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--window", type=int, default=512, help="Tokens, for perplexity. Needles also get twice it.")
    parser.add_argument("--samples", type=int, default=4, help="In each cell of the report.")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--attention", help="The backend for training. On a CPU in bf16, eager is the fastest.")
    parser.add_argument("--jobs", type=int, default=1, help="Runs at once. On a CPU, one for each core.")
    parser.add_argument("--until", choices=STAGES, default=STAGES[-1])
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse(arguments)
    out = Path(options.out).expanduser().resolve()
    study = Study(out, options.results or out / "results", options.model, options.precision, options.attention)
    with locked(out / "study"):  # not `out` itself, since the runs inside it take locks of their own
        store_examples(study, options, "screen")
        if 1.6 * steps_for(options.tokens, study.examples("train")) > len(study.examples("train")):
            raise diffattn.DataError("That many --tokens leave too few examples for the control at equal time.")
        screen(study, options)
        summary = screening_table(study)
        if options.until != "screen":
            store_examples(study, options, "final")
            arms = finals(study, options)
            summary += "\n" + final_tables(study, arms)
        (study.out / "summary.md").write_text(summary, encoding="utf-8")
        print(summary, flush=True)
        if options.until == "report":
            report(study, options, arms)


if __name__ == "__main__":
    try:
        main()
    except diffattn.DiffAttnError as error:
        sys.exit(f"Error: {error}")
