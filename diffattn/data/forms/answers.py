"""The good answers among those that a row gives."""

import re
from typing import Any

from diffattn.data.forms import names
from diffattn.data.forms.cells import Cell, decoded, required
from diffattn.data.forms.fields import Fields, LeftOut, as_list, as_text, truth

_NO_ANSWER = "No Answer Present."  # in MS MARCO


def answers_of(row: Fields, passages: str = "") -> list[str]:
    """Those of a question about `passages`, the one to teach first."""
    if _is_flagged(row):
        return []
    key = row.key(*names.ANSWERS, *names.REPLY) or "answers"
    found = _good(row, key, row.take(key), passages)
    if found:
        found += _good(row, "answers", row.take("answer_aliases"), passages)
    return [answer.strip() for answer in found if answer.strip() != _NO_ANSWER]


def says_unanswerable(row: Fields) -> bool:
    """By a flag, an empty list or MS MARCO's words. A blank does not, since it may only await its answer."""
    return _is_flagged(row) or any(_says_none(decoded(row.values.get(key))) for key in names.REPLY)


def _is_flagged(row: Fields) -> bool:
    return truth(row.take("is_impossible")) is True or truth(row.take("answerable")) is False


def _says_none(value: Any) -> bool:
    if isinstance(value, dict):
        return _says_none(value.get("text"))
    if isinstance(value, list):
        return all(map(_says_none, value))
    return isinstance(value, str) and value.strip() == _NO_ANSWER


def replies_of(row: Fields) -> list[str]:
    """The one to teach first."""
    key = row.key(*names.REPLY) or "completion"
    found = _good(row, key, row.take(key), "") or [""]
    if len(found) > 1:
        row.account.note(f"only the first good answer in `{key}` is taught", minor=True)
    return found


def _good(row: Fields, key: str, value: Any, passages: str) -> list[str]:
    if key == "answers":
        value = required(value, key)
    elif key == "answer" and isinstance(value, Cell) and _lists_answers(decoded(value)):
        value = decoded(value)
    is_several = isinstance(value, list) and len(value) > 1
    if is_several and key not in names.ANSWERS and not all(isinstance(item, dict) for item in value):
        raise ValueError(f"`{key}` must be text, not {value!r:.50}.")
    rejected: list[Fields] = []
    good = _listed(row, key, value, passages, rejected)
    if rejected and not good:
        raise LeftOut("all its answers are marked as bad")
    if rejected:
        row.account.note("an answer that is marked as bad is not used", minor=True)
    return good


def _listed(row: Fields, key: str, value: Any, passages: str, rejected: list[Fields]) -> list[str]:
    """Those that are marked as bad go to `rejected`."""
    if isinstance(value, list):
        return [answer for item in value for answer in _listed(row, key, item, passages, rejected)]
    if not isinstance(value, dict):
        text = as_text(value, key)
        return [_spelled(value, text, passages)] if text else []
    if isinstance(value.get("text"), list):
        return _listed(row, key, as_list(value, key), passages, rejected)
    answer = row.inner(value, key)
    if not answer.has("text", "answer"):
        raise ValueError(f"`{key}` holds an object without `text`. To teach JSON, put it as text in `answer`.")
    if answer.bad_mark():
        rejected.append(answer)
        answer.forget()
        return []
    return _listed(row, key, answer.take("text", "answer"), passages, rejected)


def _lists_answers(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, str) or _lists_answers(item) for item in value)
    return isinstance(value, dict) and "text" in value


def _spelled(value: Any, text: str, passages: str) -> str:
    """One empty cell makes pandas write 1990 as 1990.0. The passages show which of the two is meant."""
    written = str(value)
    if re.fullmatch(r"-?\d+\.0", written):
        for spelling in (written, written.removesuffix(".0")):
            if spelling in passages:
                return spelling
    return text
