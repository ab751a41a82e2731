"""Prepares a run's `--data` and `--eval-data`, or generates examples when there is none."""

import logging
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from diffattn.data.corpus import HELD_OUT_SHARE, Corpus, CorpusSettings, DataReport, build_corpus
from diffattn.data.encoding import Encoder
from diffattn.data.forms import Record
from diffattn.data.generated import generated_questions
from diffattn.data.packing import Packs
from diffattn.data.readers import read_records
from diffattn.errors import SettingsError

logger = logging.getLogger(__name__)

GENERATED = "generated retrieval examples"


@dataclass(frozen=True)
class Inputs:
    train: list[Packs]
    weights: list[float] | None
    held_out: list[Packs]
    reports: list[DataReport]


def as_sources(data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None) -> list[str]:
    return [os.fspath(entry) for entry in ([data] if isinstance(data, str | os.PathLike) else data or [])]


def split_weights(data: Sequence[str]) -> tuple[list[str], list[float] | None]:
    """`SOURCE=WEIGHT`. Where only some have a weight, the others count 1."""
    sources, weights = [], []
    for entry in data:
        source, _, text = entry.rpartition("=")
        try:
            weight = None if os.path.exists(entry) or not source else float(text)
        except ValueError:
            weight = None
        if weight is not None and not 0 < weight < math.inf:
            raise SettingsError(f"The weight in --data {entry} must be a number above 0.")
        sources.append(entry if weight is None else source)
        weights.append(weight)
    return sources, [weight or 1.0 for weight in weights] if any(weights) else None


def prepare_inputs(data: Sequence[str], eval_data: str | None, tokenizer: Any, recipe: Any, folder: Path) -> Inputs:
    """`recipe` has its sizes filled in."""
    settings = CorpusSettings(recipe.seq_len, recipe.prompt, recipe.distractors, recipe.pack, recipe.seed)
    encoder = Encoder(tokenizer)
    corpora: list[Corpus] = []

    def add(name: str, records: Iterable[tuple[str, Record]], most_held_out: int) -> None:
        rows = islice(records, recipe.max_rows)
        corpora.append(build_corpus(name, rows, encoder, settings, folder / str(len(corpora)), most_held_out))

    sources, weights = split_weights(data)
    most_held_out = 0 if eval_data else math.ceil(recipe.held_out_examples / max(len(sources), 1))
    for source in sources:
        add(source, read_records(source), most_held_out)
    if not sources:
        count = max(2 * recipe.max_steps * recipe.batch_size + most_held_out, math.ceil(most_held_out / HELD_OUT_SHARE))
        add(
            GENERATED,
            ((GENERATED, row) for row in generated_questions(count, recipe.seq_len, recipe.seed)),
            most_held_out,
        )
    train = [corpus.train for corpus in corpora]
    if eval_data:
        add(eval_data, read_records(eval_data), 0)
    held_out = [corpora[-1].train] if eval_data else [corpus.held_out for corpus in corpora if corpus.report.held_out]
    return Inputs(train, weights, held_out, [corpus.report for corpus in corpora])


def log_inputs(inputs: Inputs, recipe: Any) -> None:
    if inputs.reports[0].source == GENERATED:
        logger.info("No --data was given, so this trains on %s: one fact to find among distractors.", GENERATED)
    for report in inputs.reports:
        _log(report, recipe.seq_len)
    if not inputs.held_out and recipe.held_out_examples:
        logger.warning("There is too little data to hold any out, so no held-out loss will be shown.")


def _log(report: DataReport, seq_len: int) -> None:
    logger.info(
        "%s: %s rows gave %s examples (%s held out) with %s tokens, %s of them supervised.",
        report.source,
        *(f"{n:,}" for n in (report.rows, report.examples, report.held_out, report.tokens, report.supervised_tokens)),
    )
    if report.cut:
        logger.info("%s: %d rows lost distractors to fit %d tokens.", report.source, report.cut, seq_len)
    if report.first_dropped:
        logger.warning(
            "Dropped %d rows longer than %d tokens (see --seq-len) and %d with nothing to learn from. The first: %s.",
            *(report.too_long, seq_len, report.nothing_to_learn, report.first_dropped),
        )
