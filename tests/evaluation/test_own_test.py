"""`--test` and `--metric`: the user's rows and measure decide."""

import json
from pathlib import Path

import pytest
import torch

import diffattn
from diffattn.data.answer_forms import AnswerForms
from diffattn.data.readers import InMemory, read_records
from diffattn.evaluation.metrics import metric_for
from diffattn.inference.replies import Reply
from diffattn.inference.subject import Subject
from tests.support import tiny
from tests.support.browser import opened
from tests.support.processes import cli, cli_error

MARKUP = "<img src=x>"
LABELS = ["post", "bill", f"fix {MARKUP}"]
TICKETS = [{"prompt": f"Ticket {n}.", "completion": LABELS[n % 3]} for n in range(12)]
PAIRS = [{"prompt": f"Say {n}.", "chosen": f"It is {n}.", "rejected": f"No, {n * 7}!"} for n in range(12)]
SUMS = [{"question": f"{n} + 1?", "answers": [str(n + 1), "more"], "own": n} for n in range(12)]
LONG = [{"prompt": f"Tell {n}.", "completion": f"Story {n} goes on and on. " * 4} for n in range(12)]
CHOICES = [
    {"question": f"Which {n}?", "choices": ["red", f"blue {n}", "tan"], "answer": "ABC"[n % 3]} for n in range(12)
]
QUESTIONS = [{"question": f"Who {n}?", "context": f"Ann {n} did.", "answer": f"Ann {n}"} for n in range(12)]
QUICK = {"max_steps": 2, "batch_size": 1, "seq_len": 128, "ablation": False}


def turns(prompt, answer):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]


def loss_of(model, chat):
    """Of the last answer with its end of turn, from the tokenizer's own rendering."""
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True).input_ids
    answer = [*tokenizer(chat[-1]["content"], add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none").detach()


@pytest.fixture
def models(zoo):
    return {"control": zoo.source("llama"), "retrofit": zoo.perturbed()}


@pytest.fixture
def judge(models, out):
    return lambda rows, **options: diffattn.evaluate(
        models, out, test=rows, **{"tasks": [], "ablation": False} | options
    )


def scores_of(result, arm, measure):
    return result.results["outcomes"][arm]["test"]["scores"][measure]


@pytest.mark.parametrize(
    ("rows", "metric"),
    [
        (TICKETS, "choice"),
        ([row | {"completion": f" {row['completion'].upper()}"} for row in TICKETS[:3]] + TICKETS[3:6], "choice"),
        (CHOICES, "choice"),
        ([row | {"answer": "yes" if n % 2 else "no"} for n, row in enumerate(QUESTIONS)], "choice"),
        (PAIRS, "preference"),
        ([{side: turns(row["prompt"], row[side]) for side in ("chosen", "rejected")} for row in PAIRS], "preference"),
        ([*PAIRS, PAIRS[0] | {"rejected": None}], "preference"),
        (SUMS, "f1"),
        (QUESTIONS, "f1"),
        (TICKETS[:3], "f1"),
        (LONG, "loss"),
        ([{"messages": turns("Hi", "Hello") + turns(f"{n}?", "No")} for n in range(9)], "loss"),
        ([{"text": "Plain text."}] * 9, "loss"),
    ],
)
def test_the_form_of_the_rows_chooses_the_measure(rows, metric):
    forms = AnswerForms()
    for _, record in read_records(InMemory("rows", rows)):
        forms.add(record)
    assert metric_for(forms).name == metric


def test_a_label_is_offered_in_its_commonest_spelling():
    spellings = {"CAFÉ": 1, "café.": 1, "cafe\u0301": 1, "café": 2, "1.5": 1, "15": 1, ".": 1}
    assert AnswerForms(rows=8, answers=spellings).distinct == [".", "1.5", "15", "café"]


def test_a_choice_is_the_likeliest_answer_with_its_end_of_turn(judge, models, out):
    result = judge(TICKETS + TICKETS[:2])
    assert set(result.to_pandas().measure) == {"test.choice"}
    assert result.results["headline"]["reason"] == "the answers are 3 short labels"
    assert "2 rows of the test repeat an earlier one, and are left out." in result.results["notes"]
    for arm, model in ((arm, tiny.load(folder)) for arm, folder in models.items()):
        picked = [min(LABELS, key=lambda label: loss_of(model, turns(row["prompt"], label)).sum()) for row in TICKETS]
        assert [row["replies"][arm] for row in result.answers] == picked
        assert scores_of(result, arm, "choice") == [
            own == row["completion"] for own, row in zip(picked, TICKETS, strict=True)
        ]
        confused = result.results["outcomes"][arm]["test"]["details"]["confused"]
        assert sum(one["rows"] for one in confused) == scores_of(result, arm, "choice").count(0) > 0
    assert all("Ticket" not in (out / name).read_text() for name in ("report.html", "results.json"))


def test_rows_with_choices_of_their_own(judge, out):
    result = judge(CHOICES)
    for n, row in enumerate(result.answers):
        assert row["replies"]["control"] in ("A. red", f"B. blue {n}", "C. tan")
        assert row["right"]["control"] == row["replies"]["control"].startswith("ABC"[n % 3])
    assert "blue" not in (out / "results.json").read_text()


@pytest.mark.parametrize("as_turns", [False, True])
def test_a_pair_is_right_if_its_chosen_answer_is_likelier(judge, models, as_turns):
    pairs = [
        row | {"chosen": row["rejected"], "rejected": row["chosen"]} if n % 3 else row for n, row in enumerate(PAIRS)
    ]
    sides = [{side: turns(row["prompt"], row[side]) for side in ("chosen", "rejected")} for row in pairs]
    model = tiny.load(models["retrofit"])
    expected = [bool(loss_of(model, row["chosen"]).sum() < loss_of(model, row["rejected"]).sum()) for row in sides]
    assert (
        scores_of(judge(sides if as_turns else pairs), "retrofit", "preference") == expected and len(set(expected)) == 2
    )


def test_the_loss_is_on_what_training_would_supervise(judge, models):
    result = judge(LONG, samples=2)
    for arm, model in ((arm, tiny.load(folder)) for arm, folder in models.items()):
        expected = torch.cat([loss_of(model, turns(*row.values())) for row in LONG]).mean().item()
        assert result.results["means"][arm]["test.loss"] == pytest.approx(expected, rel=1e-5)
    assert len(result.answers) == 12 and not any(row["replies"]["control"] for row in result.answers[2:])


def test_a_text_is_scored_in_blocks(judge, tmp_path):
    (tmp_path / "book.txt").write_text("".join(f"It rained on day {n}. " for n in range(60)))
    assert len(scores_of(judge(tmp_path / "book.txt"), "control", "loss")) > 6


@pytest.fixture
def replying(monkeypatch):
    """Every model replies with the first number of its prompt, plus one if that is even."""

    def complete(subject, requests):
        asked.append(len(requests))
        numbers = (int(subject.encoder.decode(own.prompt).split(" + ")[0].split()[-1]) for own in requests)
        return [Reply("More!" if n == 1 else str(n + (n % 2 == 0))) for n in numbers]

    asked = []
    monkeypatch.setattr(Subject, "complete", complete)
    return asked


def test_any_of_a_rows_answers_is_right(judge, replying):
    result = judge(SUMS, metric="exact_match")
    assert result.results["headline"]["measure"] == "test.exact_match"
    assert scores_of(result, "control", "exact_match") == [1, 1, *[1, 0] * 5]


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: None, lambda: "1", lambda: float("nan"), lambda: [1, 2]])
def test_a_function_gets_the_files_own_row_and_its_fault_names_that(judge, replying, tmp_path, fault):
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in SUMS))
    with pytest.raises(diffattn.SettingsError, match=r"sums.jsonl, line 5: for the reply '5', the metric lambda r"):
        judge(tmp_path / "sums.jsonl", metric=lambda reply, row: fault() if row["own"] == 4 else 0)
    for factor in (1, 10):
        result = judge(tmp_path / "sums.jsonl", metric=lambda reply, row, factor=factor: factor * row["own"])
        assert scores_of(result, "retrofit", "lambda") == [factor * n for n in range(12)]
    assert replying == [12, 12]


def test_the_command_finds_a_function_in_the_working_directory(models, tmp_path, monkeypatch, replying):
    monkeypatch.chdir(tmp_path)
    Path("my_judge.py").write_text("def digits(reply, row):\n    return reply.isdigit()\n")
    Path("sums.json").write_text(json.dumps(SUMS))
    command = ["evaluate", *models.values(), "--test", "sums.json", "--tasks", "none", "--no-ablation", "--metric"]
    for name in ("my_judge:digits", "my_judge.py:digits"):
        assert "scores 0.9167 and" in cli(*command, name, "--out", "report")
    wrong = {"my_judge:other": "cannot import", "bleu": "--metric takes", "preference": "needs a `chosen`"}
    for name, words in wrong.items():
        assert words in cli_error(*command, name, "--out", "refused")
    assert "no rows for the metric" in cli_error(*command[:3], *command[5:], "choice", "--out", "refused")


def test_rows_that_are_too_long_or_of_another_form_are_counted(judge):
    notes = " ".join(judge([*PAIRS, PAIRS[0] | {"prompt": "long " * 4000}, TICKETS[0]]).results["notes"])
    assert "1 rows of the test lack a `chosen`" in notes and "1 rows of the test do not fit" in notes


@pytest.mark.slow
def test_held_out_labels_are_judged_by_accuracy_and_the_report_shows_the_mistakes(zoo, out, browser):
    rows = [{"prompt": f"Ticket {n}.", "completion": LABELS[n % 3]} for n in range(150)]
    result = diffattn.retrofit(zoo.smallest(), out, data=rows, control=True, seeds=2, tasks="perplexity", **QUICK)
    assert (result.plan.measure, result.plan.scored.test) == ("test.choice", "held out from the training data")
    assert all("test.choice" in result.results["means"][arm] for arm in ("source", "control", "retrofit"))
    with opened(browser, result.evaluation.report, 390) as page:
        assert "because the answers are 3 short labels" in page.locator("#setup").inner_text()
        assert f"fix {MARKUP}" in page.locator("#confused").inner_text()
        assert "0.5" in page.locator("#lambdas").inner_text()
        page.click("a[href='answers.html']")
        page.wait_for_selector("article")
        assert page.locator("article").count() == 8 and "✓ is a full score" in page.inner_text("body")


@pytest.mark.slow
def test_the_test_chooses_no_rate_and_loses_what_was_trained_on(zoo, out):
    data = [{"prompt": f"Ticket {n}.", "completion": LABELS[n % 3]} for n in range(8, 80)]
    options = {"data": data, "lr": [1e-3, 1e-2], "tasks": []} | QUICK
    first = diffattn.retrofit(zoo.smallest(), out, test=TICKETS, **options)
    assert first.results["overlap"]["test"] >= 3 and set(first.to_pandas().measure) == {"test.choice"}
    other = diffattn.retrofit(zoo.smallest(), out, test=PAIRS, **options)
    assert other.results["arms"] == first.results["arms"] and other.plan.measure == "test.preference"
    twice = diffattn.retrofit(zoo.smallest(), out.with_name("twice"), test=PAIRS, eval_data=PAIRS, **options)
    assert twice.results["overlap"] == {"test": 6}


@pytest.mark.slow
def test_a_failing_function_on_held_out_rows_loses_no_training(zoo, out, tmp_path, caplog):
    rows = [{"question": f"{n} + 1?", "answer": str(n + 1), "own": n} for n in range(130)]
    (tmp_path / "sums.json").write_text(json.dumps(rows))
    options = {"data": tmp_path / "sums.json", "tasks": []} | QUICK
    with pytest.raises(diffattn.SettingsError, match="KeyError"):
        diffattn.retrofit(zoo.smallest(), out, metric=lambda reply, row: row["missing"], **options)
    assert not (out / "converted").exists()
    with pytest.raises(diffattn.SettingsError, match=r"sums.json, line 1, item \d+: .* raised ZeroDivisionError"):
        diffattn.retrofit(zoo.smallest(), out, metric=lambda reply, row: 1 / (reply == row["answer"]), **options)
    assert (out / "model/config.json").exists()
    caplog.set_level("INFO")
    caplog.clear()
    result = diffattn.retrofit(zoo.smallest(), out, metric=lambda reply, row: row["own"], **options)
    assert "Training model" not in caplog.text and "test took" not in caplog.text
    assert [row["scores"]["source"] + 1 for row in result.evaluation.answers] == [
        int(row["answers"][0]) for row in result.evaluation.answers
    ]


@pytest.mark.slow
def test_each_question_is_counted_once_and_shows_its_distractors(models, out, browser, monkeypatch):
    monkeypatch.setattr(Subject, "complete", lambda subject, requests: [Reply("Ann") for _ in requests])
    (out.parent / "qa.json").write_text(json.dumps(QUESTIONS))
    result = diffattn.evaluate(models, out, tasks="qa", qa=out.parent / "qa.json", distractors=[0, 2], ablation=False)
    with opened(browser, out / "answers.html", 390) as page:
        text = page.inner_text("body")
        assert "0 of 12 questions" in text and text.count("with 2 distractors") == 12 and "67% Ann" in text
    assert "place of the gold" not in result.report.read_text()
