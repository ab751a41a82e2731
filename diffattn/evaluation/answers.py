"""Each row of a test beside the models' replies.

These are the user's own rows. They have files of their own, since the report and `results.json` get passed around.
"""

import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from diffattn.evaluation.grading import words
from diffattn.evaluation.pages import template
from diffattn.evaluation.results import Results
from diffattn.evaluation.settings import Task


def answer_rows(
    results: Results, tasks: Sequence[Task], replies: Mapping[str, Mapping[str, list[Any]]]
) -> list[dict[str, Any]]:
    """`replies` go by task and model. Only the verdict's models can `differ`, since the source nearly always does."""
    rivals = {name for comparison in results.plan.deciding for name in (comparison.arm, comparison.against)}
    rows = []
    for task in tasks:
        by_arm = {name: own for name in results.arms if (own := replies[task.name].get(name))}
        deciding, _, key = str(results.plan.measure).partition(".")
        key = key if deciding == task.name else "f1" if "f1" in task.measures else next(iter(task.measures))
        measure = task.measures[key]
        for number, row in enumerate(task.listed() if by_arm else ()):
            given = {name: own[number]["prediction"] for name, own in by_arm.items()}
            scores = {name: own[number]["scores"][key] for name, own in by_arm.items()}
            rows.append(
                {"task": task.name, "number": number, **row, "measure": measure.label}
                | {"replies": given, "scores": scores, "right": {name: score == 1 for name, score in scores.items()}}
                | {"differ": len({tuple(words(given[name])) for name in rivals & given.keys()}) > 1}
            )
    return rows


def write_answers(rows: list[dict[str, Any]], folder: Path) -> None:
    page = template(Path(__file__).with_name("answers.html.jinja")).render(answers=rows, by_task=_by_task(rows))
    (folder / "answers.html").write_text(page, "utf-8", "replace")
    with (folder / "answers.csv").open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(_as_text, cells) for cells in _table(rows))


def _by_task(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """A question that is asked with several numbers of distractors has its rows together."""
    by_task: dict[str, dict[int, list[Any]]] = {}
    for row in rows:
        by_task.setdefault(row["task"], {}).setdefault(row["number"], []).append(row)
    return {task: list(by_number.values()) for task, by_number in by_task.items()}


def _table(rows: list[dict[str, Any]]) -> Iterator[list[str]]:
    names = list(rows[0]["replies"])
    by_model = [heading for name in names for heading in (name, f"{name} is right")]
    later = ["task", "distractors", "measure", *(f"{name} scores" for name in names)]
    yield ["question", "passages", "gold answers", "models differ", *by_model, *later]
    for row in rows:
        passages = "\n\n".join(passage for passage, _ in row["passages"])
        by_model = [cell for name in names for cell in (row["replies"][name], str(row["right"][name]))]
        later = [row["task"], row.get("distractors", ""), row["measure"], *row["scores"].values()]
        yield [row["question"], passages, " | ".join(row["answers"]), str(row["differ"]), *by_model, *map(str, later)]


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    is_formula = cell.lstrip().startswith(tuple("=+-@＝＋－＠")) or cell.startswith(("\t", "\r"))
    return "'" + cell if is_formula else cell
