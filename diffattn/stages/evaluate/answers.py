"""Each question of the `qa` task beside the models' replies."""

import csv
import io
from typing import Any

from diffattn.data.prompts import NO_ANSWER
from diffattn.stages.evaluate.tasks.qa import words


def answer_rows(results: dict[str, Any]) -> list[dict[str, Any]]:
    """The replies of the models themselves, without their ablations."""
    given = {
        name: results["outcomes"][name].get("qa", {}).get("details", {}).get("answers") for name in results["models"]
    }
    rows = []
    for number, question in enumerate(results.get("questions", [])):
        gold = question["answers"] or [NO_ANSWER]
        replies = {name: answers[number]["prediction"] for name, answers in given.items() if answers}
        right = {name: words(reply) in map(words, gold) for name, reply in replies.items()}
        differ = len({tuple(words(reply)) for reply in replies.values()}) > 1
        rows.append(question | {"answers": gold, "replies": replies, "right": right, "differ": differ})
    return rows


def answers_csv(results: dict[str, Any]) -> str:
    rows, text = answer_rows(results), io.StringIO()
    header = ["question", "passages", "gold answers", "models differ"]
    table = [header + [column for name in rows[0]["replies"] for column in (name, f"{name} is right")]]
    for row in rows:
        passages = "\n\n".join(passage for passage, _ in row["passages"])
        replies = [cell for name, reply in row["replies"].items() for cell in (reply, row["right"][name])]
        table.append([row["question"], passages, " | ".join(row["answers"]), row["differ"], *replies])
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows([_as_text(str(cell)) for cell in cells] for cells in table)
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" + cell if cell.lstrip()[:1] in tuple("=+-@＝＋－＠") or cell[:1] in ("\t", "\r") else cell
