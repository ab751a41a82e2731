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
    if not row.values.keys().isdisjoint(names.POSITIVE) and not row.key(*names.PASSAGES[: -len(names.POSITIVE)]):
        found = [Passage(p.text, True) for p in _listed(row, row.key(*names.POSITIVE), set(), titles)]
        found += [p for key in names.NEGATIVE if found for p in _listed(row, key, set(), titles)]
        # These rows keep the two kinds apart. In that order, the answer would always be in the first passage.
        return random.Random(found[0].text if found else "").sample(found, len(found))
    facts = as_list(row.take("supporting_facts"), "supporting_facts")
    supporting = {
        str(fact.get("title") if isinstance(fact, dict) else (as_list(fact, "facts") or [""])[0]) for fact in facts
    }
    return _listed(row, row.key(*names.PASSAGES), supporting, titles)


def passage_texts(row: Fields, titles: bool = True) -> list[str]:
    if isinstance(given := required(row.peek("context"), "context"), str) and given:
        return [row.text("context")]
    return [passage.text for passage in passages_of(row, titles)]


def _listed(row: Fields, key: str | None, supporting: set[str], titles: bool) -> list[Passage]:
    if key is None:
        return []
    given = row.take(key)
    items: Any = required(given, key)
    if isinstance(items, dict):
        is_by_column = any(
            isinstance(items.get(name), list)
            for name in _TEXT
            if name != "sentences" or isinstance(items.get("title"), list)
        )
        items = (
            as_list(items, key)
            if is_by_column
            else [given if isinstance(given, str) and items.keys().isdisjoint(_TEXT) else items]
        )
    elif not isinstance(items, list) or not all(isinstance(item, str | dict | list) for item in items):
        items = [given]
    passages = []
    for item in items:
        if isinstance(item, list) and len(item) == 2:  # HotpotQA's title and sentences
            item = {"title": item[0], "text": item[1]}
        passage = row.inner(item if isinstance(item, dict) else {"text": item}, key)
        if passage.values.keys().isdisjoint(_TEXT):
            raise ValueError(f"a passage in `{key}` has no `text`.")
        title, text = passage.text("title") if titles else "", _joined(passage.take(*_TEXT), key)
        is_gold = bool(truth(passage.take(*_GOLD))) or str(passage.peek("title")) in supporting
        passages += [Passage(f"{title}\n{text}".strip(), is_gold)] if text else []
    return passages


def _joined(value: Any, name: str) -> str:
    if not isinstance(value, list):
        return as_text(value, name).strip()
    return " ".join(filter(None, (as_text(sentence, name).strip() for sentence in value)))
