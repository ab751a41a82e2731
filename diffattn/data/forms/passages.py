"""A row's passages, as SQuAD, HotpotQA, MuSiQue, MS MARCO and DPR lay them out."""

import random
from typing import Any

from diffattn.data.forms import names
from diffattn.data.forms.cells import required
from diffattn.data.forms.fields import Fields, as_list, as_text, truth
from diffattn.data.records import Passage

_TEXT = ("text", "content", "paragraph_text", "passage_text", "page_content", "sentences", *names.PASSAGES)
_GOLD = ("gold", "is_gold", "isgold", "is_supporting", "is_selected")


def passages_of(row: Fields, titles: bool = True) -> list[Passage]:
    """Those that the row marks are gold."""
    if row.has(*names.POSITIVE) and not row.key(*names.UNSORTED):
        found = [Passage(passage.text, True) for passage in _listed(row, row.key(*names.POSITIVE), set(), titles)]
        if not found:
            return []
        for key in names.NEGATIVE:
            found += _listed(row, key, set(), titles)
        # These rows keep the two kinds apart. In that order, the answer would always be in the first passage.
        return random.Random(found[0].text).sample(found, len(found))
    facts = as_list(row.take("supporting_facts"), "supporting_facts")
    supporting = {
        str(fact.get("title") if isinstance(fact, dict) else (as_list(fact, "facts") or [""])[0]) for fact in facts
    }
    return _listed(row, row.key(*names.PASSAGES), supporting, titles)


def passage_texts(row: Fields, titles: bool = True) -> list[str]:
    if isinstance(required(row.peek("context"), "context"), str):
        return [row.text("context")]
    return [passage.text for passage in passages_of(row, titles)]


def _listed(row: Fields, key: str | None, supporting: set[str], titles: bool) -> list[Passage]:
    if key is None:
        return []
    passages = []
    for item in _items(row.take(key), key):
        if isinstance(item, list) and len(item) == 2:  # HotpotQA's title and sentences
            item = {"title": item[0], "text": item[1]}
        passage = row.inner(item if isinstance(item, dict) else {"text": item}, key)
        if not passage.has(*_TEXT):
            raise ValueError(f"a passage in `{key}` has no `text`.")
        title = passage.text("title") if titles else ""
        text = _joined(passage.take(*_TEXT), key)
        is_gold = bool(truth(passage.take(*_GOLD))) or str(passage.peek("title")) in supporting
        if text:
            passages.append(Passage(f"{title}\n{text}".strip(), is_gold))
    return passages


def _items(given: Any, key: str) -> list[Any]:
    """A field's passages, one by one. A text that is JSON of another kind is one passage."""
    value = required(given, key)
    if isinstance(value, list) and all(isinstance(item, str | dict | list) for item in value):
        return value
    if not isinstance(value, dict) or value.keys().isdisjoint(_TEXT):
        return [given]
    columns = {name for name in _TEXT if isinstance(value.get(name), list)}
    if not isinstance(value.get("title"), list):
        columns.discard("sentences")  # They are those of a single passage.
    return as_list(value, key) if columns else [value]


def _joined(value: Any, name: str) -> str:
    if not isinstance(value, list):
        return as_text(value, name).strip()
    return " ".join(filter(None, (as_text(sentence, name).strip() for sentence in value)))
