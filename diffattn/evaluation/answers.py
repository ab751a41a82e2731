"""Each question of the `qa` task beside the models' replies.

These are the user's own rows. They have files of their own, since the report and `results.json` get passed around.
"""

import csv
import io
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
    (folder / "answers.csv").write_text(_as_csv(rows), "utf-8-sig", "replace", newline="")


def _as_csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    header = ["question", "passages", "gold answers", "models differ"]
    for name in rows[0]["replies"]:
        header += [name, f"{name} is right"]
    writer.writerow(map(_as_text, header))
    for row in rows:
        passages = "\n\n".join(passage for passage, _ in row["passages"])
        cells = [row["question"], passages, " | ".join(row["answers"]), str(row["differ"])]
        for name, reply in row["replies"].items():
            cells += [reply, str(row["right"][name])]
        writer.writerow(map(_as_text, cells))
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    is_formula = cell.lstrip().startswith(tuple("=+-@＝＋－＠")) or cell.startswith(("\t", "\r"))
    return "'" + cell if is_formula else cell
