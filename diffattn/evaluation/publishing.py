"""Writes the results as a report, and gives them to the caller."""

import filecmp
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffattn.evaluation.advice import COLLAPSE_DATA_FILE, Advice, advise
from diffattn.evaluation.answers import write_answers
from diffattn.evaluation.measuring import Scores
from diffattn.evaluation.report import render_report
from diffattn.evaluation.results_file import content_of
from diffattn.evaluation.scoring import Evaluation
from diffattn.evaluation.tables import HasScores
from diffattn.runs.state import is_finished
from diffattn.weights.json_files import write_object
from diffattn.weights.loaded import Loaded
from diffattn.weights.record import files_under, read_record


@dataclass(frozen=True)
class EvaluationResult(HasScores):
    report: Path
    verdicts: list[str]  # a sentence for each comparison
    results: dict[str, Any]  # the content of results.json
    next_step: str = ""  # the answer, and which model to ship, with the command
    answers: list[dict[str, Any]] = field(default_factory=list)  # the rows of answers.html


def publish(evaluation: Evaluation, scores: Scores, files: Mapping[str, str] | None = None) -> EvaluationResult:
    """`files` go beside the report. All ranks call this."""
    run, results = scores.run, evaluation.results
    folder = run.final_folder(scores.step)
    stored = [one for one in evaluation.entrants if not isinstance(one.model, Loaded)]
    places = {one.name: run.final_place(one.model) or one.model.name for one in stored}
    advice = advise(results, {name: _shown(place) for name, place in places.items()}, _shown(str(folder)))
    content = content_of(results, advice)
    run.ranks.first(lambda: _write(evaluation, advice, content, scores, files or {}))
    here = advise(results, places, str(folder))
    next_step = f"{' '.join([here.answer, *here.also, here.next_step])}\n  {here.command}".rstrip()
    verdicts = [found.verdict for found in results.findings]
    return EvaluationResult(folder / "report.html", verdicts, content, next_step, evaluation.answers, scores=results)


def _write(
    evaluation: Evaluation, advice: Advice, content: dict[str, Any], scores: Scores, files: Mapping[str, str]
) -> None:
    """A report that would be the same is left alone."""
    run, step = scores.run, scores.step
    texts = {**files, "report.html": render_report(evaluation.results, advice, bool(evaluation.answers))}
    if COLLAPSE_DATA_FILE in advice.command:
        texts[COLLAPSE_DATA_FILE] = "".join(json.dumps({"text": text}) + "\n" for text in scores.suite.training_texts)
    new, old = Path(tempfile.mkdtemp(dir=run.scratch)), run.folder(step)
    write_object(new / "results.json", content)
    for name, text in texts.items():
        (new / name).write_text(text, encoding="utf-8", errors="replace")
    if evaluation.answers:
        write_answers(evaluation.answers, new)
    names = files_under(new)
    if is_finished(old) and read_record(old)["files"] == names == filecmp.cmpfiles(new, old, names, shallow=False)[0]:
        return
    with run.writing(step, {}) as staged:
        for name in names:
            (new / name).rename(staged / name)


def _shown(place: str) -> str:
    """Results get shared, so they name a folder from the working directory, or else by the end of its path."""
    path = Path(place)
    if path.is_relative_to(Path.cwd()):
        return str(path.relative_to(Path.cwd()))
    return str(Path(*path.parts[-2:])) if path.is_absolute() or ".." in path.parts else place
