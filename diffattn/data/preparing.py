"""Finds the tokens that a run has prepared already, or else reads its data and prepares them."""

import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from diffattn.core.stamps import file_digest
from diffattn.core.typed_json import to_json
from diffattn.data.account import Account
from diffattn.data.corpus import Corpus, build_corpus
from diffattn.data.drafts import CorpusSettings
from diffattn.data.encoding import Encoder
from diffattn.data.generated import generated_questions
from diffattn.data.holding_out import HELD_OUT_SHARE
from diffattn.data.overlap import TrainedOn
from diffattn.data.parallel import worker_count
from diffattn.data.prepared import INDEX_FILE, DataSettings, Index, Prepared
from diffattn.data.readers import read_records
from diffattn.data.records import Records, chars_in
from diffattn.data.sources import GENERATED, Found, Sources, still_same
from diffattn.errors import DataError, NoSuchData
from diffattn.runs.fingerprints import digest_of
from diffattn.weights.json_files import write_object
from diffattn.weights.record import files_under
from diffattn.weights.side_files import TRAINED_ON_FILE

logger = logging.getLogger(__name__)

# With fewer, one model is better on all of them by chance more than one time in twenty.
FEWEST_HELD_OUT = 6
MOST_SCORED = 1000  # of --eval-data, unless `held_out_examples` is more
COUNTED_CHARS = 1 << 18


@dataclass(frozen=True)
class Preparation:
    """Only one rank uses this."""

    sources: Sources
    settings: Callable[[int], DataSettings]  # given the characters in the data, as far as they are counted
    encoder: Callable[[], Encoder]  # which may have to be made from the data
    tokenizer: str | None  # as in the `Index`
    workers: int | None = None
    saves_tokenizer: bool = False

    def prepared(self, places: Sequence[Path], scratch: Path, is_kept: bool = True) -> Prepared:
        """The tokens in one of `places` if they are still right, or else new ones in `scratch`."""
        found = self.sources.look()
        earlier = [
            one for one in map(Prepared.at, [*places, *scratch.glob("data-*")]) if one and self._is_alike(one.index)
        ]
        for one in earlier:
            versions = [still_same(*pair) for pair in zip(one.index.versions, found, strict=True)]
            if None in versions:
                continue
            if not (damaged := one.damaged()):
                return self._renamed(replace(one, index=replace(one.index, versions=versions)))
            logger.warning("%s is damaged, so the data is prepared again.", damaged[0])
        try:
            new = self.read(
                Path(tempfile.mkdtemp(prefix="data-", dir=scratch)), earlier[0].index.stops if earlier else None
            )
        except NoSuchData as error:
            return self._without_raw_data(earlier, found, error)
        if all(getattr(self.sources.options, name, None) is None for name in ("qa", "test")):  # or those may use them
            self.sources.reading.check_all_was_used()
        if not is_kept:
            return new
        files = {name: file_digest(new.folder / name) for name in files_under(new.folder)}
        index = replace(new.index, versions=self.sources.as_read(found), files=files)
        write_object(new.folder / INDEX_FILE, to_json(index))
        return replace(new, index=index)

    def _is_alike(self, index: Index) -> bool:
        is_read_alike = index.manner == self.sources.manner and index.tokenizer == self.tokenizer
        return is_read_alike and index.settings == self.settings(index.chars)

    def _renamed(self, one: Prepared) -> Prepared:
        """Where the data lies does not matter."""
        names = [str(source) for source, _ in self.sources.with_purposes]
        names = names if self.sources.training else [GENERATED, *names]
        reports = [replace(report, source=name) for report, name in zip(one.reports, names, strict=True)]
        return replace(one, index=replace(one.index, reports=reports, names=digest_of(self.sources.names)))

    def _without_raw_data(self, earlier: list[Prepared], found: list[Found], error: NoSuchData) -> Prepared:
        """Data that is not on this machine is taken to be as it was, if it was prepared under the same names."""
        for one in earlier:
            if one.index.names != digest_of(self.sources.names):
                raise NoSuchData(f"{error} To go on from {one.folder}, name the data as you did to prepare it.")
            present = [pair for pair in zip(one.index.versions, found, strict=False) if None not in pair]
            if any(still_same(*pair) is None for pair in present):
                continue
            if damaged := one.damaged():
                raise DataError(f"{damaged[0]} is damaged or incomplete. Copy it again, or bring the raw data.")
            logger.info("The raw data is not here, so the run goes on from %s.", one.folder)
            return one
        raise error

    def read(self, folder: Path, stops: list[int] | None = None) -> Prepared:
        """Of each source as much as a run can use, or as `stops` say if that is more."""
        sources, encoder, documents = self.sources, self.encoder(), self.sources.reading.documents
        # The first source's account also lists the pages that were left out.
        accounts = [documents.account if documents and not n else Account() for n in range(len(sources.training))]
        most_rows = self.settings(COUNTED_CHARS).max_rows
        opened = [
            _counted(islice(read_records(source, "train", sources.reading, account), most_rows))
            for source, account in zip(sources.training, accounts, strict=True)
        ]
        chars = sum(count for count, _ in opened)
        settings = self.settings(chars)
        corpora: list[Corpus] = []

        def add(name: Any, records: Records, account: Account, most_held_out: int, **limits: Any) -> None:
            own = (settings.seq_len, settings.prompt, settings.distractors, settings.pack, settings.seed)
            shape, place = CorpusSettings(*own, documents, settings.pack_len), folder / str(len(corpora))
            limits |= {"account": account, "workers": worker_count(self.workers)}
            corpora.append(build_corpus(str(name), records, encoder, shape, place, most_held_out, **limits))

        most_held_out = 0 if sources.held_out else math.ceil(settings.held_out_examples / max(len(opened), 1))
        for n, needed in enumerate(self._needed_tokens(settings, most_held_out)):
            most_tokens = max(needed, stops[n] if stops else 0)
            add(sources.training[n], opened[n][1], accounts[n], most_held_out, most_tokens=most_tokens)
        if settings.generated:
            count = max(2 * settings.generated + most_held_out, math.ceil(most_held_out / HELD_OUT_SHARE))
            rows = islice(generated_questions(count, settings.pack_len, settings.seed), most_rows)
            add(GENERATED, ((GENERATED, row) for row in rows), Account(), most_held_out)
        training = len(corpora)
        if sources.held_out:
            account = Account()
            records = islice(read_records(sources.held_out, "validation", sources.reading, account), most_rows)
            add(sources.held_out, records, account, 0, only_scored=True)

        _gather(corpora, training, max(MOST_SCORED, settings.held_out_examples) if sources.held_out else None, folder)
        if self.saves_tokenizer:
            encoder.tokenizer.save_pretrained(folder)
        index = Index(
            settings=settings,
            tokenizer=self.tokenizer,
            manner=sources.manner,
            names=digest_of(sources.names),
            versions=[],
            chars=chars,
            sources=training,
            weights=sources.weights,
            end_token=encoder.end_token if any(corpus.report.has_turns for corpus in corpora[:training]) else None,
            reports=[corpus.report for corpus in corpora],
            files={},
            stops=stops,
        )
        return Prepared(folder, index)

    def _needed_tokens(self, settings: DataSettings, most_held_out: int) -> list[float]:
        spare = (1 + max(most_held_out, min(most_held_out, 2 * FEWEST_HELD_OUT) / HELD_OUT_SHARE)) * settings.seq_len
        weights = self.sources.weights
        shares = [weight / sum(weights) for weight in weights] if weights else [1] * len(self.sources.training)
        return [share * (settings.tokens or math.inf) + spare for share in shares]


def _counted(records: Records) -> tuple[int, Records]:
    """Count a source's first characters, and give its records back. It may be readable only once."""
    rest = iter(records)
    seen = []
    chars = 0
    for where, record in rest:
        seen.append((where, record))
        chars += chars_in(record)
        if chars >= COUNTED_CHARS:
            break
    return chars, chain(seen, rest)


def _gather(corpora: list[Corpus], training: int, most_scored: int | None, folder: Path) -> None:
    """Move the files of each source into `folder`. Its held-out examples lose those that any source trains on."""
    trained_on = sum((corpus.trained_on for corpus in corpora[:training]), TrainedOn())
    trained_on.save(folder / TRAINED_ON_FILE)
    for number, corpus in enumerate(corpora):
        rows = corpus.held_out(trained_on, most_scored)
        if corpus.report.source == GENERATED:  # only the user's own questions are asked
            rows = (replace(row, record=None) for row in rows)
        with (folder / f"held_out-{number}.jsonl").open("w", encoding="utf-8") as lines:
            lines.writelines(row.line() for row in rows)
    for number, corpus in enumerate(corpora):
        for suffix in (".tokens", ".ends") if number < training else ():
            corpus.train.path.with_suffix(suffix).rename(folder / f"train-{number}{suffix}")
        shutil.rmtree(corpus.folder)
