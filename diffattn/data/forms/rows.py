"""Tells a row's form from its fields."""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
from diffattn.data.forms.fields import Faulty, Fields, LeftOut, as_list, as_text, normal_key, truth
from diffattn.data.forms.questions import question
from diffattn.data.records import Record, Text
from diffattn.errors import DataError, SettingsError
from diffattn_settings.commands import ReadsRows

EXPECTED_FIELDS = (
    "A row needs one of: text; messages; conversations; instruction and output; prompt and completion; "
    "question, context and answers. Name your own with --columns, as in --columns question=query,context=body."
)
# Beside `text`, one of these shows that the row is more than a text.
_NOT_BESIDE_TEXT = (*sorted(names.CONTENT), "label", "labels", "summary", "translation")


@dataclass(frozen=True)
class Reading:
    """How rows are to be read."""

    columns: dict[str, str] = field(default_factory=dict)  # for each of our fields, the user's; "" for none
    documents: Documents | None = None
    encoding: str | None = None  # of the text files that have no byte-order mark; by default UTF-8
    found: set[str] = field(default_factory=set)  # those of `columns` that some row has had

    @classmethod
    def of(cls, options: ReadsRows) -> "Reading":
        given = options.columns or {}
        if not isinstance(given, Mapping):
            pairs = [pair.partition("=") for pair in str(given).split(",") if pair.strip()]
            if not all(equals for _, equals, _ in pairs) or len({name for name, _, _ in pairs}) < len(pairs):
                raise SettingsError(
                    f"--columns takes each field once, as in question=query,context=body; not {given!r}."
                )
            given = {name: column for name, _, column in pairs}
        columns = {normal_key(name): normal_key(column or "") for name, column in given.items()}
        if unknown := next((name for name in columns if columns[name] and name not in names.KNOWN), None):
            raise SettingsError(
                f"--columns: diffattn has no field `{unknown}`. Write its own name first, as in question={unknown}."
            )
        check_encoding(options.encoding)
        pages = None if options.documents is None else Documents(Path(options.documents).expanduser(), options.encoding)
        return cls(columns, pages, options.encoding)

    def check_all_was_used(self) -> None:
        if missing := [column for name, column in self.columns.items() if column and name not in self.found]:
            raise DataError(f"No row has the column `{missing[0]}`, which --columns names.")
        if self.documents and not self.documents.named:
            raise DataError(
                "No row names a page of --documents. Give each question a `page`, or add --columns page=YOURS."
            )

    def is_header(self, cells: Sequence[str]) -> bool:
        keys = {normal_key(cell[:200]) for cell in cells}
        keys |= {name for name, column in self.columns.items() if keys & {column, column.partition(".")[0]} - {""}}
        return _form(keys) is not None

    def renamed(self, row: Fields) -> None:
        """A field that the user maps takes the place of all its other names. One that it displaces is unused."""
        given = {name: _follow(row.values, column) for name, column in self.columns.items() if column}
        given = {name: found[0] for name, found in given.items() if found}
        self.found.update(given)
        for name in given:
            row.values.pop(self.columns[name], None)
        groups = (names.CHAT, names.QUESTION, names.REPLY, names.PASSAGES, names.PAGE, names.CHOICES, names.SYSTEM)
        for name in (name for name, column in self.columns.items() if name in given or not column):
            for key in next((group for group in groups if name in group and name in given), (name,)):
                if row.key(key):
                    row.account.unused(key, minor=True)
                row.values.pop(key, None)
        row.values |= given


def _follow(values: dict[str, Any], column: str) -> list[Any]:
    """The value of a column, in a list that is empty if there is none. A dot leads into an object."""
    if column in values:
        return [values[column]]
    outer, _, rest = column.partition(".")
    inner = decoded(values.get(outer))
    return _follow({normal_key(key): value for key, value in inner.items()}, rest) if isinstance(inner, dict) else []


def _form(keys: set[str]) -> str | None:
    def has(*group: str) -> bool:
        return not keys.isdisjoint(group)

    if has(*names.CHAT):
        return "chat"
    if has(*names.QUESTION) and has(*names.PASSAGES, *names.PAGE):
        return "question"
    if has("instruction", *names.PROMPT) and (has(*names.REPLY) or has("label", "answerkey")):
        return "exchange"
    return "preference" if has(*names.CHOSEN) else "text" if has("text") else None


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and not {"role", "from"}.isdisjoint(map(normal_key, value))


def may_hold_rows(key: str, first: Any) -> bool:
    """Whether a list that is kept under `key` and begins with `first` can be one of rows."""
    is_squad = isinstance(first, dict) and "qas" in first
    return first is None or is_squad or (isinstance(first, dict) and normal_key(key) not in names.CONTENT | {"qas"})


def records_of(where: str, row: Any, reading: Reading, account: Account) -> Iterator[Record]:
    """The records in one row. That is usually one, but an empty row has none and a SQuAD file has many."""
    account.enter(where)
    check_nesting(row)
    return _records(where, row, reading, account)


def _records(where: str, row: Any, reading: Reading, account: Account) -> Iterator[Record]:
    account.enter(where)
    if row is None or isinstance(row, str):
        yield from [Text(text)] if (text := as_text(row, "text")) else []
        return
    fields = Fields({"messages": row} if isinstance(row, list) else row, account)
    reading.renamed(fields)
    filled = {key for key in fields.values if fields.key(key)}
    if inner := _inner_rows(fields, filled):
        if mark := fields.bad_mark():
            account.note(f"a list of rows is left out, because its `{mark}` marks it as bad")
            return
        _note_unused(fields)
        for number, item in enumerate(inner, 1):
            yield from _records(
                f"{where}{'.' if ', item ' in where[-40:] else ', item '}{number}", item, reading, account
            )
    elif filled:
        try:
            record = _builder(fields, filled, reading)(fields)
            if mark := fields.bad_mark():
                raise LeftOut(f"its `{mark}` marks it as bad. If that is a mistake, add --columns {mark}=")
        except LeftOut as reason:
            account.note(f"a row is left out, because {reason}")
            account.faulty += isinstance(reason, Faulty)
            return
        _note_unused(fields)
        yield record


def _note_unused(fields: Fields) -> None:
    for name, _, minor in fields.unread():
        fields.account.unused(name, minor)


def _inner_rows(fields: Fields, filled: set[str]) -> list[Any]:
    """The rows of an object that only wraps a list of them, or the questions of one of SQuAD's paragraphs."""
    if "qas" in fields.values:
        context = {"context": fields.values.pop("context", None)}
        return [
            context | inner.values for inner in (Fields(q, fields.account) for q in as_list(fields.take("qas"), "qas"))
        ] or [None]
    lists = [key for key in filled if isinstance(value := fields.values[key], list) and may_hold_rows(key, value[0])]
    if (only := fields.values.keys() & {*names.CONTENT, "text"}) in ({"documents"}, {"passages"}, {"paragraphs"}):
        lists = [key for key in only & filled if isinstance(fields.values[key], list)]  # with no question in sight
    if len(lists) == 1 and (filled - set(lists)).isdisjoint((*names.CONTENT, "text")):
        return fields.take(*lists)
    return [None] if fields.values.keys() <= {"title", "paragraphs"} and not fields.key("paragraphs") else []


def _builder(fields: Fields, filled: set[str], reading: Reading) -> Callable[[Fields], Record]:
    """Tables and Parquet files give every row every column, so the filled ones say more."""
    if fields.key(*names.CHOSEN) and (
        truth(fields.peek(*names.CHOSEN)) is None or not fields.key(*names.REPLY, *names.CHAT)
    ):
        return preference
    if "text" in reading.found and fields.key("text"):
        return _text
    asks, form = fields.key(*names.QUESTION), _form(filled)
    if asks and form != "chat":
        is_passage = fields.key("text") and fields.text(asks) not in as_text(fields.peek("text"), "text")
        names_page = reading.documents and fields.key(*names.MAYBE_PAGE)
        if is_passage or names_page or _form(set(fields.values)) == "question":
            return lambda fields: question(fields, reading.documents)
    if form == "text" and (other := fields.key(*_NOT_BESIDE_TEXT)) and not isinstance(fields.peek(other), bool):
        raise ValueError(
            f"this row has `{other}` beside `text`, so it is not plain text. Say what each is, as in "
            f"--columns prompt=text,completion={other}, or train on the text alone with --columns text=text"
        )
    form = form or _form(set(fields.values))
    if form is None or form == "preference":
        raise ValueError(f"the fields {', '.join(fields.values)[:200]} fit no known form. {EXPECTED_FIELDS}")
    if filled.isdisjoint((*names.CONTENT, "text")):
        _note_unused(fields)
        return _nothing
    if form == "question":
        return lambda fields: question(fields, reading.documents)
    return chat if form == "chat" else exchange if form == "exchange" else _text


def _text(fields: Fields) -> Text:
    if not fields.key("text"):
        raise LeftOut("its `text` is empty")
    if isinstance(fields.peek("label"), int | str) and not isinstance(fields.peek("label"), bool):
        fields.account.unused("label", minor=False)
        fields.take("label")  # a class, and no verdict
    return Text(fields.text("text"))


def _nothing(fields: Fields) -> Record:
    raise LeftOut("all its content is empty")
