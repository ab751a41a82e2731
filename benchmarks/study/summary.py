"""The study's tables, with paired intervals."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.markdown import table
from benchmarks.study.arms import CANDIDATES
from benchmarks.study.runs import Run, Study
from diffattn.evaluation.comparison import CONFIDENCE, t_quantile

Scores = Sequence[Sequence[Sequence[float]]]  # by seed, context and question


def interval(scores: Scores, against: Scores | None = None) -> tuple[float, float, float]:
    """The mean, or the mean paired difference, and its 95% t-interval.

    Its variance has a part from the contexts, whose questions are not independent, and one from the seeds. The degrees
    of freedom are Satterthwaite's.
    """
    sizes = np.array([len(context) for context in scores[0]])
    sums = np.array([[sum(context) for context in seed] for seed in scores])
    if against is not None:
        sums = sums - np.array([[sum(context) for context in seed] for seed in against])
    by_seed = sums.sum(1) / sizes.sum()
    mean = by_seed.mean()
    by_context = (sums.mean(0) - mean * sizes) / sizes.mean()
    parts = [(units.var(ddof=1) / len(units), len(units) - 1) for units in (by_context, by_seed) if len(units) > 1]
    if not parts:
        return mean, -math.inf, math.inf
    variance = sum(part for part, _ in parts)
    degrees = variance**2 / sum(part**2 / count for part, count in parts) if variance else 1
    half = t_quantile(CONFIDENCE, max(1, int(degrees))) * math.sqrt(variance)
    return mean, mean - half, mean + half


def answer_loss(result: dict[str, Any]) -> float:
    return fmean(loss for context in result["answer_losses"] for loss in context)


def best_candidates(study: Study) -> dict[str, str]:
    """By kind, the one with the lowest answer loss on the development examples."""
    worst_first = sorted(CANDIDATES, key=lambda name: -answer_loss(study.result("screen", name)))
    return {CANDIDATES[name].kind: name for name in worst_first}


def _range(found: tuple[float, float, float], scale: float, style: str) -> str:
    mean, low, high = (scale * value for value in found)
    return f"{mean:{style}} ({low:{style}} to {high:{style}})"


def screening_table(study: Study) -> str:
    best = best_candidates(study)
    rows = []
    control = study.result("screen", best["lora"])["answer_losses"]
    for name in ("source", *CANDIDATES):
        result = study.result("screen", name)
        difference = _range(interval([result["answer_losses"]], [control]), 1, "+.2f")
        label = f"**{name}**" if name in best.values() else name
        rows.append([label, f"{answer_loss(result):.2f}", difference, f"{result['perplexity']:.2f}"])
    return table(["candidate", "answer loss", "over the best LoRA", "perplexity"], rows)


def final_tables(study: Study, arms: dict[str, list[Run]]) -> str:
    results = {arm: [study.result("final", run.name) for run in runs] for arm, runs in arms.items()}

    def scores(arm: str, key: str) -> Scores:
        return [[[row[key] for row in context] for context in result["answers"]] for result in results[arm]]

    def mean(arm: str, key: str) -> float:
        return fmean(result.get(key, 0) for result in results[arm])

    def percent(arm: str, key: str) -> str:
        return f"{100 * interval(scores(arm, key))[0]:.1f}"

    def lead(arm: str, key: str) -> str:
        if arm == "differential":
            return ""
        return _range(interval(scores("differential", key), scores(arm, key)), 100, "+.1f")

    def perplexity(arm: str, key: str) -> str:
        return f"{mean(arm, key):.2f} ({mean(arm, key) / mean('source', key) - 1:+.1%})"

    attention: list[list[str]] = []
    heads: list[list[str]] = []
    quality, harm, budgets = [], [], []
    for arm in arms:
        exact = scores(arm, "exact_match")
        by_seed = ", ".join(f"{100 * interval([seed])[0]:.1f}" for seed in exact)
        quality.append(
            [arm, _range(interval(exact), 100, ".1f"), by_seed, lead(arm, "exact_match"), percent(arm, "f1")]
        )
        for rows, keys in (
            (attention, ("gold", "irrelevant", "irrelevant_absolute")),
            (heads, ("gold_in_retrieval_heads", "irrelevant_in_retrieval_heads")),
        ):
            rows.append([arm, *(percent(arm, key) for key in keys), lead(arm, keys[-1])])
        texts = [perplexity(arm, key) for key in ("perplexity", "passage_perplexity")]
        harm.append([arm, *texts, percent(arm, "unsupported"), lead(arm, "unsupported")])
        candidate = results[arm][0]["candidate"] or ""
        budgets.append([arm, candidate, *(f"{mean(arm, k):,.0f}" for k in ("trained_parameters", "tokens", "seconds"))])
    tables = {
        "arm | exact match | by seed | differential minus this | F1": quality,
        "all heads | on gold | on distractors | the same, absolute | differential minus this": attention,
        "retrieval heads, absolute | on gold | on distractors | differential minus this": heads,
        "arm | perplexity, WikiText-2 | perplexity, passages | not in the context | differential minus this": harm,
        "arm | candidate | trained parameters | tokens | seconds": budgets,
    }
    return "\n".join(table(header.split(" | "), rows) for header, rows in tables.items())
