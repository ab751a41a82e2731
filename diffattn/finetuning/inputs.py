"""Prepares a run's `--data` and `--eval-data`, or generates examples when there is none."""

import logging
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import fmean
from typing import Any

from diffattn.data.account import Account
from diffattn.data.corpus import Corpus, build_corpus
from diffattn.data.drafts import CorpusSettings
from diffattn.data.encoding import Encoder, Example
from diffattn.data.forms import Reading
from diffattn.data.generated import generated_questions
from diffattn.data.holding_out import HELD_OUT_SHARE
from diffattn.data.keeping import Keeper
from diffattn.data.overlap import TrainedOn
from diffattn.data.packing import Packs
from diffattn.data.parallel import worker_count
from diffattn.data.readers import InMemory, read_records
from diffattn.data.records import Question, Records
from diffattn.data.report import DataReport
from diffattn.data.splits import Purpose
from diffattn.errors import SettingsError
from diffattn.finetuning.batching import look_ahead, pack_len_for
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe

logger = logging.getLogger(__name__)

Source = str | InMemory
GENERATED = "generated retrieval examples"
# With fewer, one model is better on all of them by chance more than one time in twenty.
FEWEST_HELD_OUT = 6
MOST_SCORED = 1000  # of --eval-data, unless `held_out_examples` is more


@dataclass(frozen=True)
class Inputs:
    train: list[Packs]
    weights: list[float] | None
    held_out: list[Packs]
    reports: list[DataReport]
    trained_on: TrainedOn  # by this run, and by those that made its starting model
    scored: int  # the examples in `held_out`
    end_token: int | None  # which ends the assistant's turn, if the data has turns
    held_out_questions: dict[tuple[int, ...], Question]  # the user's own, by their tokens
    pack_len: int | None = None  # if it was fitted to the data

    def held_out_examples(self) -> Iterator[Example]:
        return chain.from_iterable(packs.examples() for packs in self.held_out)

    def unscored(self) -> "Inputs":
        """For a run that may have trained on any part of its data."""
        return self if self.has_eval_data else replace(self, held_out=[], scored=0)

    def some_training_texts(self, tokenizer: Any, most: int) -> list[str]:
        per_source = most // len(self.train)
        examples = chain.from_iterable(islice(packs.examples(), per_source) for packs in self.train)
        return [tokenizer.decode(example.ids, clean_up_tokenization_spaces=False) for example in examples]

    @property
    def shares(self) -> list[float]:
        return self.weights or [len(packs) for packs in self.train]

    @property
    def tokens_per_sequence(self) -> float:
        return fmean([packs.lengths.mean() for packs in self.train], self.shares)

    @property
    def tokens_per_example(self) -> float:
        reports = self.reports[: len(self.train)]
        return sum(report.tokens for report in reports) / sum(report.examples for report in reports)

    @property
    def overlap(self) -> int:
        return sum(report.overlap for report in self.reports)

    @property
    def has_eval_data(self) -> bool:
        return len(self.reports) > len(self.train)

    def refuse_losing_most(self, seq_len: int) -> None:
        for report in self.reports:
            report.refuse_losing_most(seq_len)


def split_weights(data: Sequence[Source]) -> tuple[list[Source], list[float] | None]:
    """Parse each `SOURCE=WEIGHT`. If only some sources have a weight, the others get 1."""
    sources = []
    weights = []
    for entry in data:
        source, _, text = str(entry).rpartition("=")
        try:
            weight = None if os.path.exists(str(entry)) or not source else float(text)
        except ValueError:
            weight = None
        if weight is not None and not 0 < weight < math.inf:
            raise SettingsError(f"The weight in --data {entry} must be a number above 0.")
        sources.append(entry if weight is None else source)
        weights.append(weight)
    if not any(weights):
        return sources, None
    return sources, [weight or 1.0 for weight in weights]


def prepare_inputs(
    data: Sequence[Source],
    eval_data: Source | None,
    model: Checkpoint,
    recipe: Recipe,
    folder: Path,
    reading: Reading,
    most_tokens: float = math.inf,
    fits_pack_len: bool = False,
    keeps: bool = False,
) -> Inputs:
    """Read and pack all the data, or as much of each source as a run of `most_tokens` can use.

    What an earlier run has prepared is used again. With `keeps`, later runs can use what this one prepares.
    """
    documents = reading.documents
    sources, weights = split_weights(data)

    def rows(source: Source, purpose: Purpose, account: Account) -> Records:
        return islice(read_records(source, purpose, reading, account), recipe.max_rows)

    # The first source's account also lists the pages that were left out.
    accounts = [documents.account if documents and not index else Account() for index in range(len(sources))]
    records = [rows(source, "train", account) for source, account in zip(sources, accounts, strict=True)]
    pack_len = recipe.pack_len
    if fits_pack_len:
        seen = list(map(look_ahead, records))
        records = [again for _, again in seen]
        pack_len = min(pack_len, pack_len_for(sum(chars for chars, _ in seen)))

    settings = CorpusSettings(
        recipe.seq_len, recipe.prompt, recipe.distractors, recipe.pack, recipe.seed, documents, pack_len
    )
    encoder = Encoder(model.tokenizer, model.vocabulary)
    corpora: list[Corpus] = []
    folder = Path(tempfile.mkdtemp(dir=folder))

    purposes: list[tuple[Source, Purpose]] = [(source, "train") for source in sources or [InMemory(GENERATED, ())]]
    keeper = Keeper(
        [*purposes, (eval_data, "validation")] if eval_data else purposes, encoder, reading, settings, keeps
    )

    def add(name: str, records: Records, account: Account, **limits: Any) -> None:
        place, workers = folder / str(len(corpora)), worker_count(recipe.data_workers)
        build = partial(
            build_corpus, name, records, encoder, settings, place, account=account, workers=workers, **limits
        )
        corpora.append(keeper.corpus(len(corpora), [limits, recipe.max_rows], place, build))

    most_held_out = 0 if eval_data else math.ceil(recipe.held_out_examples / max(len(sources), 1))
    spare_sequences = recipe.batch_size + max(most_held_out, min(most_held_out, 2 * FEWEST_HELD_OUT) / HELD_OUT_SHARE)
    for index, source in enumerate(sources):
        share = weights[index] / sum(weights) if weights else 1
        wanted = share * most_tokens + spare_sequences * recipe.seq_len
        add(str(source), records[index], accounts[index], most_held_out=most_held_out, most_tokens=wanted)
    if not sources:
        count = max(2 * recipe.max_steps * recipe.batch_size + most_held_out, math.ceil(most_held_out / HELD_OUT_SHARE))
        generated = generated_questions(count, recipe.pack_len, recipe.seed)
        placed = ((GENERATED, row) for row in islice(generated, recipe.max_rows))
        add(GENERATED, placed, Account(), most_held_out=most_held_out)
    training = list(corpora)
    trained_on = sum((corpus.trained_on for corpus in training), TrainedOn.by([model]))
    if eval_data:
        account = Account()
        add(str(eval_data), rows(eval_data, "validation", account), account, most_held_out=0, only_scored=True)

    most_scored = max(MOST_SCORED, recipe.held_out_examples)
    held_out = [corpus.held_out(trained_on, most_scored if eval_data else None) for corpus in corpora]
    reports = [corpus.report for corpus in corpora]
    candidates = min(reports[-1].examples, most_scored) if eval_data else sum(report.held_out for report in reports)
    questions = {ids: row for own in corpora if own.report.source != GENERATED for ids, row in own.questions.items()}
    return Inputs(
        train=[corpus.train for corpus in training],
        weights=weights,
        held_out=[packs for packs in held_out if len(packs)],
        reports=reports,
        trained_on=trained_on,
        scored=candidates - sum(report.overlap for report in reports),
        end_token=encoder.end_token if any(corpus.report.has_turns for corpus in training) else None,
        held_out_questions=questions,
        pack_len=pack_len if fits_pack_len else None,
    )


def log_inputs(inputs: Inputs, recipe: Recipe) -> None:
    """Report what became of the data, and warn if the held-out examples are too few to tell anything."""
    enough = FEWEST_HELD_OUT
    if inputs.reports[0].source == GENERATED:
        logger.info("No --data was given, so this trains on %s: one fact to find among distractors.", GENERATED)
    for report in inputs.reports:
        report.log(recipe)
    sampled = inputs.scored + inputs.overlap
    if inputs.has_eval_data and sampled < inputs.reports[-1].examples:
        logger.info(f"An even sample of {sampled:,} of them is scored. For more, raise `held_out_examples`.")
    distinct = len({tuple(example.ids) for example in islice(inputs.held_out_examples(), 1000)})
    if distinct < enough and (recipe.held_out_examples or inputs.has_eval_data):
        if inputs.has_eval_data or inputs.overlap or distinct < inputs.scored:
            cure = "Give --eval-data that many examples which are not in the training data"
        elif recipe.held_out_examples < enough:
            cure = f"Add --set held_out_examples={enough}"
        else:
            cure = f"Holding out that many takes {int((enough - 1) / HELD_OUT_SHARE) + 1} examples, or give --eval-data"
        logger.warning(
            f"There are {distinct} distinct held-out examples, which is too few samples to tell whether training "
            f"helped. It takes at least {enough}. {cure}."
        )
