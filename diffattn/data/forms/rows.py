"""Tells a row's form from its fields."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffattn.core.limits import check_nesting
from diffattn.data.account import Account
from diffattn.data.documents import Documents
from diffattn.data.files import check_encoding
from diffattn.data.forms import names
from diffattn.data.forms.cells import decoded
from diffattn.data.forms.chats import chat, preference
from diffattn.data.forms.exchanges import exchange
from diffattn.data.forms.fields import Faulty, Fields, LeftOut, as_list, as_text, is_empty, normal_key, truth
from diffattn.data.forms.questions import question
from diffattn.data.records import Record, Text
from diffattn.errors import DataError, SettingsError
from diffattn_settings.commands import ReadsRows

EXPECTED_FIELDS = (
    "A row needs one of: text; messages; conversations; instruction and output; prompt and completion; "
    "question, context and answers. Name your own with --columns, as in --columns question=query,context=body."
)
STREAMED = [None]  # It stands for a list whose rows the reader has passed on already.
# Beside `text`, one of these shows that the row is more than a text.
_NOT_BESIDE_TEXT = (*sorted(names.CONTENT), "label", "labels", "summary", "translation")
_CONTENT_OR_TEXT = names.CONTENT | {"text"}
_SYNONYMS = (names.CHAT, names.QUESTION, names.REPLY, names.PASSAGES, names.PAGE, names.CHOICES, names.SYSTEM)


@dataclass(frozen=True)
class Reading:
    """How rows are to be read."""

    columns: dict[str, str] = field(default_factory=dict)  # for each of our fields, the user's; "" for none
    documents: Documents | None = None
    encoding: str | None = None  # of the text files that have no byte-order mark; by default UTF-8
    found: set[str] = field(default_factory=set)  # those of `columns` that some row has had
    opened: set[Path] = field(default_factory=set)  # the data files that have been read from

    @staticmethod
    def columns_of(options: ReadsRows) -> dict[str, str]:
        return _parse_columns(options.columns or {})

    @classmethod
    def of(cls, options: ReadsRows) -> "Reading":
        columns = cls.columns_of(options)
        check_encoding(options.encoding)
        pages = None if options.documents is None else Documents(Path(options.documents).expanduser(), options.encoding)
        return cls(columns, pages, options.encoding)

    def check_all_was_used(self) -> None:
        for name, column in self.columns.items():
            if column and name not in self.found:
                raise DataError(f"No row has the column `{column}`, which --columns names.")
        if self.documents and not self.documents.named:
            raise DataError(
                "No row names a page of --documents. Give each question a `page`, or add --columns page=YOURS."
            )

    def is_header(self, cells: Sequence[str]) -> bool:
        keys = {normal_key(cell[:200]) for cell in cells}
        keys |= {name for name, column in self.columns.items() if keys & {column, column.partition(".")[0]} - {""}}
        return _form(keys) is not None

    def rename(self, row: Fields) -> None:
        """A field that the user maps takes the place of all its other names. One that it displaces is unused."""
        mapped = {}
        for name, column in self.columns.items():
            if column:
                with suppress(KeyError):
                    mapped[name] = _follow(row.values, column)
        self.found.update(mapped)
        for name in mapped:
            row.values.pop(self.columns[name], None)
        for name, column in self.columns.items():
            if name in mapped:
                row.discard(*_synonyms(name))
            elif not column:
                row.discard(name)
        row.values |= mapped


def _parse_columns(given: Any) -> dict[str, str]:
    if not isinstance(given, Mapping):
        pairs = [pair.partition("=") for pair in str(given).split(",") if pair.strip()]
        parsed = {name: column for name, equals, column in pairs if equals}
        if len(parsed) < len(pairs):
            raise SettingsError(f"--columns takes each field once, as in question=query,context=body; not {given!r}.")
        given = parsed
    columns = {normal_key(name): normal_key(column or "") for name, column in given.items()}
    for name, column in columns.items():
        if name and column and name not in names.KNOWN:
            raise SettingsError(
                f"--columns: diffattn has no field `{name}`. Write its own name first, as in question={name}."
            )
    return columns


def _synonyms(name: str) -> tuple[str, ...]:
    for group in _SYNONYMS:
        if name in group:
            return group
    return (name,)


def _follow(values: dict[str, Any], column: str) -> Any:
    """The value of a column, or a `KeyError`. A dot leads into an object."""
    if column in values:
        return values[column]
    outer, _, rest = column.partition(".")
    inner = decoded(values[outer])
    if not isinstance(inner, dict):
        raise KeyError(column)
    return _follow({normal_key(key): value for key, value in inner.items()}, rest)


def _form(keys: set[str]) -> str | None:
    def has(*group: str) -> bool:
        return not keys.isdisjoint(group)

    if has(*names.CHAT):
        return "chat"
    if has(*names.QUESTION) and has(*names.PASSAGES, *names.PAGE):
        return "question"
    if has("instruction", *names.PROMPT) and has(*names.REPLY, "label", "answerkey"):
        return "exchange"
    if has(*names.CHOSEN):
        return "preference"
    return "text" if has("text") else None


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and not {"role", "from"}.isdisjoint(map(normal_key, value))


def may_hold_rows(key: str, first: Any) -> bool:
    """Whether a list that is kept under `key` and begins with `first` can be one of rows."""
    if not isinstance(first, dict):
        return first is None
    return "qas" in first or normal_key(key) not in names.CONTENT | {"qas"}


def records_of(where: str, row: Any, reading: Reading, account: Account) -> Iterator[Record]:
    """The records in one row. That is usually one, but an empty row has none and a SQuAD file has many."""
    account.enter(where)
    check_nesting(row)
    return _records(where, row, reading, account)


def _records(where: str, row: Any, reading: Reading, account: Account) -> Iterator[Record]:
    account.enter(where)
    if row is None or isinstance(row, str):
        if not is_empty(row):
            yield Text(as_text(row, "text"))
        return
    fields = Fields({"messages": row} if isinstance(row, list) else row, account)
    reading.rename(fields)
    filled = {key for key in fields.values if fields.key(key)}
    inner = _inner_rows(fields, filled)
    if inner:
        mark = fields.bad_mark()
        if mark and inner is STREAMED:
            raise ValueError(f"`{mark}` marks a list of rows as bad. In so large a file, remove it or mark each row")
        if mark:
            account.note(f"a list of rows is left out, because its `{mark}` marks it as bad")
            return
        fields.note_unused()
        joint = "." if ", item " in where[-40:] else ", item "  # An item of an item is written as "item 3.1".
        for number, item in enumerate(inner, 1):
            yield from _records(f"{where}{joint}{number}", item, reading, account)
    elif filled:
        try:
            record = _record(fields, filled, reading)
            if mark := fields.bad_mark():
                raise LeftOut(f"its `{mark}` marks it as bad. If that is a mistake, add --columns {mark}=")
        except LeftOut as reason:
            account.note(f"a row is left out, because {reason}")
            account.faulty += isinstance(reason, Faulty)
            return
        fields.note_unused()
        account.row = row
        yield record


def _inner_rows(fields: Fields, filled: set[str]) -> list[Any]:
    """The rows of an object that only wraps a list of them, or the questions of one of SQuAD's paragraphs.

    A wrapper of no rows gives one empty row.
    """
    if "qas" in fields.values:
        context = {"context": fields.values.pop("context", None)}
        questions = as_list(fields.values.pop("qas"), "qas")
        return [context | Fields(question, fields.account).values for question in questions] or [None]
    lists = {key for key in filled if isinstance(fields.values[key], list)}
    content = fields.values.keys() & _CONTENT_OR_TEXT
    if content in ({"documents"}, {"passages"}, {"paragraphs"}):  # Without a question, these are rows of text.
        lists &= content
    else:
        lists = {key for key in lists if may_hold_rows(key, fields.values[key][0])}
    if len(lists) == 1 and (filled - lists).isdisjoint(_CONTENT_OR_TEXT):
        return fields.take(*lists)
    is_empty_article = fields.values.keys() <= {"title", "paragraphs"} and not fields.key("paragraphs")
    return [None] if is_empty_article else []


def _record(fields: Fields, filled: set[str], reading: Reading) -> Record:
    """Tables and Parquet files give every row every column, so the filled ones say more about its form."""
    if fields.key(*names.CHOSEN):
        is_flag = truth(fields.peek(*names.CHOSEN)) is not None and fields.key(*names.REPLY, *names.CHAT)
        if not is_flag:
            return preference(fields)
    if "text" in reading.found and fields.key("text"):
        return _text(fields)

    form = _form(filled)
    form_of_columns = _form(set(fields.values))
    asks = fields.key(*names.QUESTION)
    if asks and form != "chat":
        text_is_passage = fields.key("text") and fields.text(asks) not in as_text(fields.peek("text"), "text")
        names_page = reading.documents and fields.key(*names.MAYBE_PAGE)
        if text_is_passage or names_page or form_of_columns == "question":
            return question(fields, reading.documents)
    other = fields.key(*_NOT_BESIDE_TEXT) if form == "text" else None
    if other and not isinstance(fields.peek(other), bool):
        raise ValueError(
            f"this row has `{other}` beside `text`, so it is not plain text. Say what each is, as in "
            f"--columns prompt=text,completion={other}, or train on the text alone with --columns text=text"
        )

    form = form or form_of_columns
    if form is None or form == "preference":
        raise ValueError(f"the fields {', '.join(fields.values)[:200]} fit no known form. {EXPECTED_FIELDS}")
    if filled.isdisjoint(_CONTENT_OR_TEXT):
        fields.note_unused()
        raise LeftOut("all its content is empty")
    if form == "question":
        return question(fields, reading.documents)
    if form == "chat":
        return chat(fields)
    return exchange(fields) if form == "exchange" else _text(fields)


def _text(fields: Fields) -> Text:
    if not fields.key("text"):
        raise LeftOut("its `text` is empty")
    if isinstance(fields.peek("label"), int | str) and not isinstance(fields.peek("label"), bool):
        fields.account.unused("label", minor=False)
        fields.take("label")  # It names a class, so a zero does not mark the row as bad.
    return Text(fields.text("text"))
