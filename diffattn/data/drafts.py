"""What one record becomes by itself. Nothing here depends on the other records, so workers can share them out."""

import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import NamedTuple

from diffattn.data.account import Account
from diffattn.data.documents import Documents
from diffattn.data.encoding import Encoder, Example
from diffattn.data.excerpts import shortened
from diffattn.data.holding_out import Keys
from diffattn.data.overlap import Marks, as_stored, chat_marks, question_marks, text_leaves
from diffattn.data.packing import stored
from diffattn.data.prompts import as_chat
from diffattn.data.records import Chat, Question, Record, Text, contains_answer
from diffattn.data.templates import Lesson
from diffattn.errors import DataError

PAGE_DISTRACTORS = 3
_USUAL_CHARS_PER_TOKEN = 3
_MOST_CHARS_PER_TOKEN = 40
_SHORTEST_EXCERPT = 20


@dataclass(frozen=True)
class CorpusSettings:
    seq_len: int
    prompt: str
    distractors: int
    pack: bool
    seed: int
    documents: Documents | None = None
    pack_len: int | None = None  # if examples are packed, and texts and pages are cut, to less than `seq_len`

    @property
    def usual_len(self) -> int:
        return self.pack_len or self.seq_len

    def passage_chars(self, tokens: int) -> int:
        """The length of a passage that leaves room for the prompt and a few distractors. More do not shorten it."""
        room = max(_USUAL_CHARS_PER_TOKEN * tokens - len(self.prompt), tokens)
        return room // (1 + min(self.distractors, PAGE_DISTRACTORS))


class Draft(NamedTuple):
    """An example before the split. A question that may gain or lose distractors gets its tokens only after it."""

    keys: Keys
    tokens: bytes  # as they are stored
    leaves: bytes  # the hashes that training on it leaves
    details: bytes = b""  # pickled, since most drafts pass through the first process with no need of them

    def opened(self) -> tuple[Marks | None, Question | Chat | None]:
        """A text has no marks yet."""
        return pickle.loads(self.details) if self.details else (None, None)

    def with_details(self, marks: Marks | None, record: Question | Chat | None) -> "Draft":
        return Draft(self.keys, self.tokens, self.leaves, pickle.dumps((marks, record)))


@dataclass
class Drafted:
    """What one record gave."""

    drafts: list[Draft] = field(default_factory=list)
    notes: dict[str, bool] = field(default_factory=dict)  # for the account, each with whether it is minor
    too_long: bool = False
    excerpt: tuple[int, int] | None = None  # if its passages were cut: to so many characters, to fit so many tokens
    fault: str | None = None  # for which the data is refused


def draft_batch(encoder: Encoder, settings: CorpusSettings, batch: list[tuple[str, Record]]) -> list[Drafted]:
    """All the records are rendered first, so that they can be tokenized in one call."""
    drafters = [_Drafter(encoder, settings, record) for _, record in batch]
    encoder.tokenize_ahead(chain.from_iterable(drafter.begin() for drafter in drafters))
    return [drafter.finish() for drafter in drafters]


class _Drafter:
    def __init__(self, encoder: Encoder, settings: CorpusSettings, record: Record) -> None:
        self.encoder = encoder
        self.settings = settings
        self.record = record
        self.account = Account()
        self.drafted = Drafted()
        self.lessons = self._lessons()

    def begin(self) -> Sequence[str | Lesson]:
        """What it will have tokenized first."""
        if isinstance(self.record, Text):
            return [self.record.text]
        try:
            first = list(islice(self.lessons, 1))
        except (ValueError, DataError) as error:
            self.drafted.fault = str(error)
            return []
        self.lessons = chain(first, self.lessons)
        return first

    def finish(self) -> Drafted:
        record, drafted = self.record, self.drafted
        examples = map(self.encoder.example, self.lessons)
        try:
            if isinstance(record, Text):
                drafted.drafts = self._text(record)
            elif isinstance(record, Chat):
                drafted.drafts = self._chat(record, examples)
            elif not drafted.fault:
                drafted.drafts = self._question(record, next(examples, None))
        except (ValueError, DataError) as error:
            drafted.fault = str(error)
        drafted.notes = {what: note.minor for what, note in self.account.notes.items()}
        return drafted

    def _lessons(self) -> Iterator[Lesson]:
        """For a question, that with its gold passages whole, unless they are plainly too long."""
        record = self.record
        if isinstance(record, Question) and _gold_chars(record) <= _MOST_CHARS_PER_TOKEN * self._limit(record):
            record = as_chat(replace(record, passages=record.gold), self.settings.prompt)
        return self.encoder.template.lessons(record, self.account) if isinstance(record, Chat) else iter(())

    def _limit(self, row: Question) -> int:
        return self.settings.usual_len if any(passage.page for passage in row.passages) else self.settings.seq_len

    def _keeps(self, examples: list[Example]) -> bool:
        if not any(any(example.supervised) for example in examples):
            return False
        self.drafted.too_long = any(len(example.ids) > self.settings.seq_len for example in examples)
        return not self.drafted.too_long

    def _text(self, text: Text) -> list[Draft]:
        examples = list(self.encoder.text(text, self.settings.usual_len))
        drafts = []
        for example in examples if self._keeps(examples) else ():
            tokens = stored(example)
            drafts.append(Draft(Keys.of_tokens(tokens), tokens, text_leaves(self.encoder.decode(example.ids))))
        return drafts

    def _chat(self, chat: Chat, encoded: Iterator[Example]) -> list[Draft]:
        examples = []
        for example in encoded:  # from the last answer to the first
            examples.append(example)
            if len(example.ids) > self.settings.seq_len:
                break
        if not self._keeps(examples):
            return []
        tokens, marks = list(map(stored, examples)), chat_marks(chat)
        keys = Keys.of_tokens(tokens[0])  # The same keys keep all of a chat's answers on one side.
        last, *earlier = (Draft(keys, own, as_stored(marks.leaves)) for own in tokens)
        return [*(draft.with_details(marks, None) for draft in reversed(earlier)), last.with_details(marks, chat)]

    def _question(self, given: Question, whole: Example | None) -> list[Draft]:
        row, example = self._fit(given, whole)
        if not self._keeps([example]):
            return []
        gold = [passage.text for passage in row.gold]
        keys = Keys.of([gold, row.question], group=gold)
        is_final = len(gold) == len(row.passages) and not self.settings.distractors
        marks = question_marks(given, self.settings.prompt)
        return [Draft(keys, stored(example) if is_final else b"", as_stored(marks.leaves)).with_details(marks, row)]

    def _fit(self, row: Question, whole: Example | None) -> tuple[Question, Example]:
        """The row, with its gold passages cut if they are too long, and its example without distractors."""
        settings, limit = self.settings, self._limit(row)

        def encode(row: Question) -> Example:
            return self.encoder.question(replace(row, passages=row.gold), settings.prompt, limit, self.account)[0]

        if whole and len(whole.ids) <= limit:
            return row, whole
        chars = min(settings.passage_chars(limit), _gold_chars(row))
        while chars >= _SHORTEST_EXCERPT and (cut := shortened(row, chars)):
            example = encode(cut)
            if len(example.ids) <= limit:
                self.drafted.excerpt = chars, limit
                if row.answers and not any(contains_answer(passage.text, row.answers) for passage in cut.passages):
                    self.account.note("the answer is not in its long passage, which was cut by their common words")
                return cut, example
            chars = chars * 3 // 4
        return row, whole or encode(row)


def _gold_chars(row: Question) -> int:
    return sum(len(passage.text) for passage in row.gold)
