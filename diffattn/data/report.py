"""What became of a source's rows, and how that is told to the user."""

import logging
from dataclasses import dataclass, field
from typing import Any

from diffattn.data.account import Account
from diffattn.data.answer_forms import AnswerForms
from diffattn.errors import DataError

logger = logging.getLogger(__name__)


@dataclass
class DataReport:
    """What became of one source's rows."""

    source: str

    # The rows that were read.
    rows: int = 0
    questions: int = 0
    has_turns: bool = False
    forms: AnswerForms = field(default_factory=AnswerForms, repr=False)  # of those that were kept

    # The rows that were dropped.
    too_long: int = 0
    nothing_to_learn: int = 0  # no assistant turn has content
    first_dropped: str | None = None

    # The rows that were changed.
    cut: int = 0  # lost distractors in order to fit
    short_of_distractors: int = 0  # got fewer than were asked for
    shortened: int = 0  # had their gold passages cut to the part with the answer
    excerpt_chars: int = 0  # the most that one of those kept
    account: Account = field(default_factory=Account)  # all else that was not used as it stands

    # The examples that were kept. A long text gives several.
    examples: int = 0  # including those held out
    held_out: int = 0
    overlap: int = 0  # held out, but in the training data too, and so not scored
    tokens: int = 0
    supervised_tokens: int = 0
    needed_len: int = 0  # the least `seq_len` that gives these same examples
    fingerprint: str = ""  # of the tokens, so it ignores how the file was saved
    previews: list[list[tuple[str, bool]]] = field(default_factory=list)  # the first examples: (text, supervised)

    @property
    def left_out(self) -> str:
        return "".join(f" {line}" for _, line in self.account.lines(self.source) if "left out" in line)

    def refuse_losing_most(self, seq_len: int) -> None:
        faulty = self.account.faulty
        rows = self.rows + faulty
        if 2 * (self.too_long + self.nothing_to_learn + faulty) <= rows:
            return
        if faulty > max(self.too_long, self.nothing_to_learn):
            cure = f"Correct or remove the rows that are left out.{self.left_out}"
        elif self.too_long:
            cure = "Raise --seq-len if the model's context and the memory allow, or shorten the rows."
        else:
            cure = "Each chat needs an assistant turn that says something."
        first = f" (first at {self.first_dropped})" if self.first_dropped else ""
        raise DataError(
            f"Most of {self.source} would be lost. Of its {rows} rows, {self.too_long} are longer than {seq_len} "
            f"tokens and {self.nothing_to_learn + faulty} have nothing to learn from{first}. {cure}"
        )

    def log(self, settings: Any) -> None:
        """`settings` are those of a corpus, or a recipe."""
        logger.info(
            f"{self.source}: {self.rows:,} rows gave {self.examples:,} examples ({self.held_out:,} held out) "
            f"with {self.tokens:,} tokens, {self.supervised_tokens:,} of them supervised."
        )
        self.account.log(self.source)
        if self.overlap:
            logger.warning(
                f"{self.source}: {self.overlap} held-out examples overlap the training data, "
                "and are left out of the held-out loss."
            )
        if self.short_of_distractors:
            logger.warning(
                f"{self.source}: {self.short_of_distractors} questions got fewer than {settings.distractors} "
                "distractors, because the other rows have too few passages to lend."
            )
        if self.shortened:
            logger.info(
                f"{self.source}: {self.shortened} rows had their passages cut to the part with the answer, "
                f"of up to {self.excerpt_chars} characters."
            )
        if self.cut:
            logger.warning(f"{self.source}: {self.cut} rows lost distractors to fit {settings.seq_len} tokens.")
        if self.first_dropped:
            logger.warning(
                f"Dropped {self.too_long} rows longer than {settings.seq_len} tokens (see --seq-len) and "
                f"{self.nothing_to_learn} with nothing to learn from. The first: {self.first_dropped}."
            )
