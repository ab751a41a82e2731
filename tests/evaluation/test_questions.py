"""The `qa` task asks what it was told to, or says how it differs."""

import json
from dataclasses import replace

import pytest

from diffattn.data.encoding import Encoder
from diffattn.data.records import Passage, Question
from diffattn.evaluation.settings import Settings
from diffattn.evaluation.tasks.qa import QA, grade
from diffattn.inference.replies import reply_in
from diffattn_settings.recipe import DEFAULT_PROMPT
from tests.support import tiny

SETTINGS = Settings(lengths=[700], samples=2, seed=0, prompt=DEFAULT_PROMPT, distractors=[2, 5], text=None, qa=None)


class Reader:
    """A model whose reply is a function of its prompt, cut at the limit as a real one's is."""

    def __init__(self, reply):
        self.encoder, self.reply, self.prompts = Encoder(tiny.tokenizer()), reply, []

    def complete(self, requests):
        self.prompts = [self.encoder.decode(request.prompt) for request in requests]
        replies = [self.encoder.tokens(self.reply(prompt)) for prompt in self.prompts]
        return [reply_in(ids, True, request, self.encoder) for ids, request in zip(replies, requests, strict=True)]


def task_on(tmp_path, answers, **changes):
    rows = [{"question": f"Q{n}?", "context": f"Page {n}: {answer}", "answer": answer} for n, answer in answers]
    (tmp_path / "qa.json").write_text(json.dumps(rows))
    return QA(replace(SETTINGS, qa=str(tmp_path / "qa.json"), **changes), Encoder(tiny.tokenizer()))


@pytest.mark.parametrize(
    ("prediction", "answers", "expected"),
    [
        ("the Eiffel tower!", ["Louvre", "Eiffel Tower"], (1, 1, 1, 0)),
        ("Tower stands in Paris", ["Eiffel Tower"], (0, 1 / 3, 0, 0)),
        ("It is the Eiffel Tower", ["Eiffel Tower"], (0, 2 / 3, 1, 1)),
        ("Par", ["Paris"], (0, 0, 0, 1)),
        ("", ["Paris"], (0, 0, 0, 0)),
        ("Unanswerable.", [], (1, 1, 1, 0)),
    ],
)
def test_grades(prediction, answers, expected):
    row = Question("?", [Passage("The Eiffel Tower stands in Paris.", True)], answers)
    assert tuple(grade(prediction, row).values()) == pytest.approx(expected)


def test_a_reader_of_only_the_first_passage():
    task = QA(SETTINGS, Encoder(tiny.tokenizer()))
    replies = iter(e.row.answers[0] + "\nMore." if e.row.passages[0].gold else "Atlantis" for e in task.examples)
    outcome = task.run(Reader(lambda prompt: next(replies)))
    found = [(c["distractors"], c["questions"], c["exact_match"], c["unsupported"]) for c in outcome.details["cells"]]
    assert found == [(n, 6, 1 / 3, 2 / 3) for n in (2, 5)]
    assert all(e.row.passages[-1].gold for e in task.examples if e.position == "last")
    assert not task.notes and "0 were cut" in outcome.note and "4 were read only" in outcome.note


@pytest.mark.parametrize(
    "answer", ["Open the valve, wait, and close it again. " * 5 + "Done.", "First this.\n\nThen that."]
)
def test_a_long_answer_can_match_and_a_cut_reply_is_counted(tmp_path, answer):
    task = task_on(tmp_path, [(0, answer)], distractors=[0])
    right, endless = (task.run(Reader(lambda prompt, reply=reply: reply)) for reply in (answer, "so " * 999))
    assert (right.scores["exact_match"], right.note) == ([1], None)
    assert endless.scores["exact_match"] == [0] and "1 were cut" in endless.note


def test_missing_distractors_are_reported(tmp_path):
    task = task_on(tmp_path, [(n, f"A{n}") for n in range(4)], distractors=[3, 9])
    (note,) = task.notes
    assert "9 distractors were asked for" in note and "down to 3" in note


@pytest.mark.parametrize(("distractors", "prompts"), [([0], 20), ([0, 3], 40)])
def test_no_prompt_is_generated_twice_and_no_question_counts_twice(tmp_path, distractors, prompts):
    task = task_on(tmp_path, [(n, f"A{n}.") for n in range(20)] * 2, distractors=distractors, samples=1)
    outcome = task.run(reader := Reader(lambda prompt: "A1"))
    assert len(reader.prompts) == len(set(reader.prompts)) == prompts
    assert len(outcome.scores["f1"]) == 20
