"""The settings of an evaluation, and what a task is."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from diffattn.data.account import Account
from diffattn.data.encoding import Encoder
from diffattn.data.forms import Reading
from diffattn.data.overlap import TrainedOn
from diffattn.data.readers import read_records
from diffattn.data.records import Question, Text
from diffattn.errors import DataError
from diffattn.inference.subject import Subject

SAMPLE_TEXT = Path(__file__).with_name("sample_text.txt")
HELD_OUT = "held_out.loss"
TEXT = "perplexity.loss"
_MOST_TEXT_CHARS = 5_000_000


@dataclass(frozen=True)
class Settings:
    lengths: list[int]
    samples: int
    seed: int
    prompt: str
    distractors: list[int]
    text: str | None
    qa: str | None
    trained_on: TrainedOn = field(default_factory=TrainedOn)  # by any of the models; such examples are left out
    reading: Reading = field(default_factory=Reading)
    as_is: bool = False  # each question is asked once, with its own passages in their order
    questions: Sequence[Question] = ()  # held out of a training. They are asked unless `qa` names others.
    most_questions: int = 1000  # of the user's own
    has_test: bool = False

    @cached_property
    def corpus(self) -> str:
        """The start of `--text`, or the packaged text."""
        if self.text is None:
            return SAMPLE_TEXT.read_text("utf-8").strip()
        parts = []
        size = 0
        account = Account()
        columns_are_for_others = self.qa or self.has_test
        reading = Reading(encoding=self.reading.encoding) if columns_are_for_others else self.reading
        for where, record in read_records(self.text, "test", reading, account):
            if not isinstance(record, Text):
                raise DataError(f"{where}: --text takes plain text, and this row is a chat or a question.")
            parts.append(record.text)
            size += len(record.text)
            if size > _MOST_TEXT_CHARS:
                break
        account.log(self.text)
        if size < 100:
            raise DataError(f"{self.text} holds too little text to measure anything.")
        return "\n\n".join(parts)


@dataclass(frozen=True)
class Measure:
    label: str
    better: int = 0  # +1 or −1 for a measure of quality; 0 for a diagnostic, which has no part in the verdict
    style: str = ".1%"
    says: str = ""  # of a model with a given mean, as in `answers {} rightly`
    unit: str = "samples"
    has_own_scale: bool = False  # a user's, of which we know neither the range nor what counts as a tie


@dataclass
class Outcome:
    # By measure, one value for each independent unit, in the same order for every model.
    scores: dict[str, list[float]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    note: str | None = None  # what could not be measured, and why


class Task:
    name: ClassVar[str]
    measures: Mapping[str, Measure]
    revision: ClassVar[int] = 0  # raised when a change of the method makes stored scores wrong
    ablated: ClassVar[bool] = False  # also run with the second map off, and collapsed
    counts_tokens: ClassVar[bool] = False  # its scores are per token, and so need one tokenizer for all models
    writes: ClassVar[bool] = False  # a reply to each example
    cuts_to_fit: ClassVar[bool] = False  # so an example may be longer than a model's context

    examples: Sequence[Any]  # as text or ids; their `repr` identifies them
    overlap = 0  # examples that were left out because a model was trained on them
    notes: Sequence[str] = ()  # where the examples are not what was asked for

    def __init__(self, settings: Settings, encoder: Encoder) -> None:
        """Build the examples. `encoder` is the baseline's, and sizes them."""
        raise NotImplementedError

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.examples).encode()).hexdigest()

    def sizes(self, encoder: Encoder) -> list[int]:
        """The tokens of each example, for a model with this tokenizer."""
        raise NotImplementedError

    def run(self, subject: Subject) -> Outcome:
        """The outcome is stored. `details["answers"]` may hold a `prediction` and `scores` for each of `listed`."""
        raise NotImplementedError

    def judged(self, outcome: Outcome) -> Outcome:
        """With the scores that are never stored, since the user may have edited what gives them."""
        return outcome

    def listed(self) -> list[dict[str, Any]]:
        """The examples for `answers.html`, each with its `question`, right `answers` and `passages`."""
        return []


@dataclass(frozen=True)
class Suite:
    """The tasks of a plan, with their examples built."""

    settings: Settings
    tasks: list[Task]
    notes: list[str]  # where the examples are not what was asked for
    overlap: dict[str, int]  # by task, the examples that were left out because a model was trained on them
    batch_size: int | None = None
    training_texts: Sequence[str] = ()  # to fit a collapsed model on; without them, general text serves
    tokens: int = 0  # that one model reads for all the tasks
    measure: str | None = None  # the one that would decide, as `task.measure`
    reason: str = ""  # for that choice
    test: str | None = None  # the name of the rows of the `test` task

    @property
    def measures(self) -> dict[str, Measure]:
        found = {f"{task.name}.{key}": measure for task in self.tasks for key, measure in task.measures.items()}
        if TEXT in found and not self.settings.text:
            found[TEXT] = replace(found[TEXT], label="forgetting (loss on packaged text)")
        return found
