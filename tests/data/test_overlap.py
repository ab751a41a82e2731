"""What a model was trained on is counted, and never scored."""

import json
import random

import pytest

import diffattn
from diffattn.data.overlap import text_marks
from diffattn.planning.scoring import choose_tasks
from diffattn.weights.opening import open_model
from diffattn.weights.side_files import TRAINED_ON_FILE
from diffattn_settings.commands import Evaluating
from tests.support.processes import cli

SHORT = {"max_steps": 1, "seq_len": 256}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def chat(number):
    return {"prompt": f"Say {number}.", "completion": f"It is {number}."}


def question(number, **changes):
    return {"question": "Which is it?", "context": f"It is number {number}.", "answer": str(number)} | changes


def prose(seed, words):
    return " ".join(random.Random(seed).choices("the sea was cold and a gull flew over grey rocks".split(), k=words))


def turns(*contents):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]}


@pytest.mark.parametrize(
    ("trained", "held_out", "overlap"),
    [
        (chat(1), turns("say  1.", "IT IS 1.\n"), True),
        (chat(1), chat(1) | {"completion": "No."}, False),
        (turns("a", "b", "c", "d"), turns("a", "b"), True),
        (turns("Hi", "Hello", "c", "d"), turns("Hi", "Hello", "e", "f"), False),
        (question(1), question(1, context=["Another passage.", "It is number 1."]), True),
        (question(1), question(1, context="It is 1, as before."), False),
        (question(1), question(1, question="And which?"), False),
        ({"question": "Which is it?", "answer": "1"}, question(1), True),
        ({"text": "Short."}, {"text": "short."}, True),
        ({"text": prose(0, 900)}, {"text": prose(0, 900)[1001:1250].replace(" a ", "\na ")}, True),
        ({"text": prose(0, 900)}, {"text": prose(1, 50)}, False),
    ],
)
def test_what_counts_as_overlap(zoo, tmp_path, out, trained, held_out, overlap):
    files = {"data": write(tmp_path / "a.jsonl", [trained]), "eval_data": write(tmp_path / "b.jsonl", [held_out])}
    report = diffattn.finetune(zoo.smallest(), out, **files, seq_len=1024, dry_run=True).data[-1]
    assert (report.examples, report.overlap) == (1, overlap)


def test_an_instruction_that_all_rows_share_is_no_overlap(zoo, tmp_path, out):
    for words in (20, 150):
        data = write(tmp_path / "a.jsonl", ({"text": f"{prose(0, words)}\n\n{prose(n, 12)}"} for n in range(1, 101)))
        (report,) = diffattn.finetune(zoo.smallest(), out, data=data, seq_len=1024, dry_run=True).data
        assert (report.held_out, report.overlap) == (5, 0)


@pytest.mark.parametrize(("words", "between"), [(6, " "), (13, " "), (10, "\n\n")])
def test_short_training_rows_are_found_in_a_text(zoo, tmp_path, out, words, between):
    data = write(tmp_path / "a.jsonl", ({"text": prose(n, words) + between + prose(-n, words)} for n in range(1, 60)))
    diffattn.finetune(zoo.smallest(), out, data=data, held_out_examples=0, **SHORT)
    plan = choose_tasks([open_model(out)], Evaluating(tasks="perplexity", text=data, lengths=[512]))
    assert (
        plan.overlap["perplexity"] > 3 and sum(len(ids) for task in plan.tasks for ids in task.examples) <= 129
    )  # at most the text's last bit


def test_copies_do_not_make_up_for_too_few_held_out_rows(zoo, tmp_path, out):
    files = [
        "--data",
        write(tmp_path / "a.jsonl", [chat(0)]),
        "--eval-data",
        write(tmp_path / "b.jsonl", [chat(1)] * 20),
    ]
    assert "There are 1 distinct held-out examples" in cli("finetune", zoo.smallest(), out, *files, "--dry-run")


@pytest.mark.slow
def test_the_loss_is_that_of_the_other_rows_and_the_count_is_shown(zoo, tmp_path):
    def run(name, numbers):
        files = ["--data", data, "--eval-data", write(tmp_path / f"{name}.jsonl", map(chat, numbers))]
        flags = ["--max-steps", 2, "--tasks", "outliers", "--samples", 1, "--no-ablation"]
        printed = cli("retrofit", zoo.smallest(), tmp_path / name, *files, *flags)
        return printed, json.loads((tmp_path / name / "report/results.json").read_text())

    data = write(tmp_path / "train.jsonl", map(chat, range(20)))
    (printed, leaking), (_, clean) = run("leaking", range(13, 30)), run("clean", range(20, 30))
    assert leaking["means"] == clean["means"]
    assert (leaking["overlap"], clean["overlap"]) == ({"held_out": 7}, {})
    for page in (
        printed,
        *((tmp_path / "leaking" / name).read_text() for name in ("model/README.md", "report/report.html")),
    ):
        assert "7 held-out examples overlap the training data" in page


def test_a_row_that_one_source_holds_out_and_another_trains_on(zoo, tmp_path, out):
    rows = list(map(chat, range(100)))
    shouted = [{key: value.upper() for key, value in row.items()} for row in rows]
    data = [write(tmp_path / "a.jsonl", rows), write(tmp_path / "b.jsonl", shouted)]
    reports = diffattn.finetune(zoo.smallest(), out, data=data, dry_run=True).data
    assert [(report.held_out, report.overlap) for report in reports] == [(5, 5), (5, 5)]


@pytest.mark.slow
def test_evaluate_knows_what_a_model_and_its_ancestors_were_trained_on(zoo, tmp_path):
    text = prose(0, 2000)
    sources = [write(tmp_path / "a.jsonl", map(question, range(6))), write(tmp_path / "b.jsonl", [{"text": text}])]
    model = zoo.smallest_converted()
    for number, source in enumerate(sources):
        model = diffattn.finetune(model, tmp_path / str(number), data=source, held_out_examples=0, **SHORT).output
    model = diffattn.export(model, tmp_path / "exported", to="stock").output
    (tmp_path / "text.txt").write_text(text[777:] + " " + prose(1, 600))
    options = {"qa": write(tmp_path / "qa.jsonl", map(question, range(2, 9))), "text": tmp_path / "text.txt"}
    options |= {"tasks": "qa,perplexity", "lengths": [512], "distractors": [1], "samples": 9}

    evaluation = diffattn.evaluate([zoo.smallest(), model], tmp_path / "report", **options)
    results = evaluation.results
    assert results["overlap"]["qa"] == 4
    assert {row["answers"][0] for row in evaluation.answers} == {"6", "7", "8"}
    scored = results["outcomes"]["exported"]["perplexity"]["details"]["tokens"]
    (model / TRAINED_ON_FILE).unlink()
    unchecked = diffattn.evaluate(model, tmp_path / "unchecked", **options).results
    assert 0.15 < scored / unchecked["outcomes"]["exported"]["perplexity"]["details"]["tokens"] < 0.3  # of 0.24 new
    assert "overlap with it was not checked" in " ".join(unchecked["notes"])
    again = diffattn.finetune(model, tmp_path / "again", held_out_examples=0, **SHORT).output
    assert "was not checked" in " ".join(choose_tasks([open_model(again)], Evaluating(**options)).notes)
    assert "was not checked" not in " ".join(results["notes"])


@pytest.mark.slow
def test_questions_that_all_overlap_give_no_score(zoo, tmp_path, out):
    data = write(tmp_path / "a.jsonl", map(question, range(6)))
    result = diffattn.retrofit(zoo.smallest(), out, data=data, qa=data, tasks="qa", held_out_examples=0, **SHORT)
    assert result.evaluation.results["measures"] == {}
    assert "6 questions overlap the training data" in (out / "model/README.md").read_text()


@pytest.mark.slow
def test_a_question_about_a_page_is_known_wherever_the_page_was_cut(zoo, tmp_path, out):
    pages = tmp_path / "pages"
    pages.mkdir()
    for number in range(6):
        (pages / f"{number}.md").write_text(f"{prose(number, 150)} The code is X{number}. {prose(9 + number, 150)}")
    rows = [{"question": f"Code {n}?", "answer": f"X{n}", "page": f"{n}.md"} for n in range(6)]
    data, asked = write(tmp_path / "a.jsonl", rows[:4]), write(tmp_path / "b.jsonl", rows)
    settings = {"max_steps": 1, "seq_len": 400, "held_out_examples": 0}
    assert diffattn.finetune(zoo.smallest(), out, data=data, documents=pages, **settings).data[0].shortened == 4
    options = {"qa": asked, "documents": pages, "tasks": "qa", "lengths": [256], "distractors": [1]}
    assert choose_tasks([open_model(out)], Evaluating(**options)).overlap == {"qa": 4}


def test_every_kind_of_white_space_leaves_the_marks_of_one_space():
    words = ["Straße", "a" * 70, "東京"]
    for space in filter(str.isspace, map(chr, range(0x3001))):
        for joint in (space, f" {space}  {space} "):
            assert text_marks(joint.join(["", *words, ""])).decisive == text_marks(" ".join(words).upper()).decisive
    assert text_marks("".join(words)).decisive != text_marks(" ".join(words)).decisive
