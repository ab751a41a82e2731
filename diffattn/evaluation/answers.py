"""Each question of the `qa` task beside the models' replies.

These are the user's own rows. They have files of their own, since the report and `results.json` get passed around.
"""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diffattn.data.prompts import NO_ANSWER
from diffattn.evaluation.pages import template
from diffattn.evaluation.tasks.qa import words


def answer_rows(questions: list[dict[str, Any]], replies: dict[str, list[str]], rivals: set[str]) -> list[Any]:
    """A row says whether the `rivals` differ, since the source differs from both on nearly every question."""
    rows = []
    for number, question in enumerate(questions):
        gold = question["answers"] or [NO_ANSWER]
        given = {name: all_replies[number] for name, all_replies in replies.items()}
        right = {name: words(reply) in map(words, gold) for name, reply in given.items()}
        differ = len({tuple(words(given[name])) for name in rivals}) > 1
        rows.append(question | {"answers": gold, "replies": given, "right": right, "differ": differ})
    return rows


def write_answers(rows: list[dict[str, Any]], folder: Path) -> None:
    page = template(Path(__file__).with_name("answers.html.jinja")).render(answers=rows)
    (folder / "answers.html").write_text(page, "utf-8", "replace")
    with (folder / "answers.csv").open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(_as_text, cells) for cells in _table(rows))


def _table(rows: list[dict[str, Any]]) -> Iterator[list[str]]:
    by_model = [heading for name in rows[0]["replies"] for heading in (name, f"{name} is right")]
    yield ["question", "passages", "gold answers", "models differ", *by_model]
    for row in rows:
        passages = "\n\n".join(passage for passage, _ in row["passages"])
        by_model = [cell for name, reply in row["replies"].items() for cell in (reply, str(row["right"][name]))]
        yield [row["question"], passages, " | ".join(row["answers"]), str(row["differ"]), *by_model]


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    is_formula = cell.lstrip().startswith(tuple("=+-@＝＋－＠")) or cell.startswith(("\t", "\r"))
    return "'" + cell if is_formula else cell
