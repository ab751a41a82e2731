"""The tokens on which collapsed layers are fitted, chosen and judged. No example serves two of those purposes."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from diffattn.data.account import Account
from diffattn.data.corpus import Corpus, build_corpus
from diffattn.data.drafts import CorpusSettings
from diffattn.data.encoding import Encoder, Example
from diffattn.data.forms import Reading
from diffattn.data.generated import generated_questions
from diffattn.data.packing import IGNORED, Packs, PackWriter, collate, stored
from diffattn.data.readers import InMemory, read_records
from diffattn.data.records import Text
from diffattn.devices.hardware import Hardware
from diffattn.errors import DataError
from diffattn.weights.model import Checkpoint
from diffattn_settings.recipe import DEFAULT_PROMPT

FEWEST_EXAMPLES = 3
MOST_EXAMPLES = 2000
FEWEST_TOKENS = 64


@dataclass(frozen=True)
class Rows:
    inputs: dict[str, Tensor]  # for the model
    real: Tensor  # [rows, tokens]: not padding

    @classmethod
    def of(cls, sequences: Sequence[Any]) -> "Rows":
        batch = collate(list(sequences))
        labels = batch.pop("labels")
        return cls(batch, labels != IGNORED)

    def __len__(self) -> int:
        return len(self.real)

    def on(self, device: torch.device, copies: int = 1) -> dict[str, Any]:
        return {name: value.repeat(copies, 1).to(device) for name, value in self.inputs.items()}


@dataclass(frozen=True)
class Calibration:
    fitting: Rows  # it ends with the rows of `choosing`, which tell when to stop
    choosing: Rows
    reporting: Rows

    @classmethod
    def of(
        cls, model: Checkpoint, examples: Iterable[Example] | None, tokens: int, seq_len: int, scratch: Path
    ) -> "Calibration":
        """Half of the tokens are for fitting, and a quarter each for the rest. Without `examples`, general ones serve.

        A third of the fitting is on general examples in any case, so that narrow data cannot make a layer forget.
        """
        general = _general(Encoder(model.tokenizer), seq_len)
        given = islice(general, 8 + tokens // 50) if examples is None else islice(examples, MOST_EXAMPLES)
        distinct = list({tuple(example.ids): example for example in given}.values())
        if len(distinct) < FEWEST_EXAMPLES:
            raise DataError(f"Collapsing takes {FEWEST_EXAMPLES} different examples, and the data has {len(distinct)}.")
        random.Random(0).shuffle(distinct)

        def packed(part: Iterable[Example], budget: int) -> list[Any]:
            path = scratch / "calibration.tokens"
            shares_rows = model.layout.family.packs
            with PackWriter(path, seq_len, shares_rows) as writer:
                for example in part:
                    ids = example.ids[:seq_len]
                    writer.add(stored(Example(ids, [True] * len(ids))))
                    budget -= len(example.ids) if shares_rows else seq_len
                    if budget <= 0:
                        break
            packs = Packs(path)
            return [packs[index] for index in range(len(packs))]

        choosing = packed(distinct[0::4], tokens // 4)
        reporting = packed(distinct[1::4], tokens // 4)
        fitting = packed(distinct[2::4] + distinct[3::4], tokens // 3) + packed(general, tokens // 6)
        return cls(Rows.of(fitting + choosing), Rows.of(choosing), Rows.of(reporting))


def calibration_corpus(
    model: Checkpoint, source: str | InMemory, reading: Reading, seq_len: int, scratch: Path
) -> Corpus:
    """The first rows of a source. One that is longer than `seq_len` is kept, and its start is used."""
    prompt = (model.last_finetune or {}).get("recipe", {}).get("prompt", DEFAULT_PROMPT)
    account = Account()
    settings = CorpusSettings(model.context, prompt, 0, False, 0, reading.documents, pack_len=seq_len)
    records = islice(read_records(source, "train", reading, account), MOST_EXAMPLES)
    encoder = Encoder(model.tokenizer, rows=model.vocabulary)
    return build_corpus(str(source), records, encoder, settings, scratch / "data", 0, account=account)


def fits_on_cpu() -> bool:
    """Only CUDA takes the fit, since it needs float64."""
    return Hardware.detect().type != "cuda"


def default_tokens() -> int:
    return 8192 if fits_on_cpu() else 32768


def _general(encoder: Encoder, seq_len: int) -> Iterator[Example]:
    """Pieces of the language reference that comes with Python, in turn with generated questions."""
    pieces = (" ".join(topics[name].split())[: 8 * seq_len] for name in sorted(topics))
    texts = (next(encoder.text(Text(piece), seq_len)) for piece in pieces)
    rows = generated_questions(MOST_EXAMPLES, seq_len, seed=1)
    questions = (encoder.question(row, DEFAULT_PROMPT, seq_len)[0] for row in rows)
    return chain.from_iterable(zip(cycle(texts), questions))
