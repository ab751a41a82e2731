"""Questions in the layouts that data sets have, and over a folder of pages."""

import json
import random

import pyarrow
import pyarrow.parquet
import pytest

import diffattn
from diffattn import DataError, SettingsError
from diffattn.data.readers import read_records
from tests.support.processes import cli, cli_error
from tests.support.rows import Lesson

Q, GOLD, OTHER = "Where is the key?", "The key is in the shed. It is old.", "No shed is green."
SENTENCES = ["The key is in the shed.", " It is old."]
ASKED = {"question": Q, "answer": "shed"}
MARCO = {
    "query": Q,
    "answers": ["shed"],
    "passages": [{"is_selected": 0, "passage_text": OTHER}, {"is_selected": 1, "passage_text": GOLD}],
}
LAYOUTS = {
    "hotpotqa": ASKED | {"supporting_facts": [["K", 0]], "context": [["S", [OTHER]], ["K", SENTENCES]]},
    "hotpotqa on the hub": ASKED
    | {
        "supporting_facts": {"title": ["K"], "sent_id": [0]},
        "context": {"title": ["S", "K"], "sentences": [[OTHER], SENTENCES]},
    },
    "musique": ASKED
    | {
        "answerable": True,
        "paragraphs": [{"paragraph_text": text, "is_supporting": text == GOLD} for text in (OTHER, GOLD)],
    },
    "ms marco": {column: {"0": value} for column, value in MARCO.items()},
    "ms marco in lines": MARCO,
    "ms marco on the hub": MARCO
    | {"passages": {"is_selected": [0, 1], "passage_text": [OTHER, GOLD], "url": ["a", "b"]}},
    "dpr": ASKED
    | {"positive_ctxs": [{"title": "K", "text": GOLD}], "negative_ctxs": [], "hard_negative_ctxs": [{"text": OTHER}]},
    "dpr on the hub": {
        "query": Q,
        "answers": ["shed"],
        "positive_passages": [{"text": GOLD}],
        "negative_passages": [{"text": OTHER}],
    },
}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_marked_passage_is_gold(tmp_path, layout, indent):
    (tmp_path / "a.json").write_text(json.dumps(LAYOUTS[layout], indent=indent))
    ((_, row),) = read_records(str(tmp_path / "a.json"))
    assert (row.question, row.answers) == (Q, ["shed"])
    assert {p.text.rpartition("\n")[2]: p.gold for p in row.passages} == {GOLD: True, OTHER: False}
    assert any(p.text.startswith("K\n") for p in row.passages) == ('"K"' in json.dumps(LAYOUTS[layout]))


@pytest.mark.parametrize(
    ("row", "taught"),
    [
        (MARCO | {"answers": ["No Answer Present."]}, "unanswerable"),
        (LAYOUTS["musique"] | {"answerable": False}, "unanswerable"),
        ({"question": Q, "context": GOLD, "answers": [], "plausible_answers": ["shed"]}, "unanswerable"),
        ({"question": Q, "context": GOLD, "answer": None, "output": "shed"}, "shed"),
        ({"question": Q, "document": GOLD, "answer": "shed"}, "shed"),
        ({"question": Q, "text": GOLD, "answer": "shed"}, "shed"),
        ({"question": Q, "context": GOLD + " 1990", "answer": 1990.0}, "1990"),
        ({"question": Q, "context": GOLD + " 1990", "answer": "1990.0"}, "1990"),
        ({"question": Q, "context": GOLD + " v3.0", "answer": 3.0}, "3.0"),
    ],
)
def test_the_answer_that_is_taught(tmp_path, row, taught):
    lesson = Lesson(tmp_path, [row, MARCO])
    assert lesson.taught == [taught, "shed"] and GOLD in lesson.examples[0]


def test_a_column_of_years_with_a_gap(tmp_path):
    table = pyarrow.table({"question": ["A?", "B?"], "context": ["c", "d"], "answer": [1990.0, None]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert Lesson(tmp_path, tmp_path / "a.parquet").taught == ["1990"]


@pytest.mark.parametrize("blank", [{"answer": ""}, {"answer": " "}, {"answers": None}, {"answers": [""]}, {}], ids=str)
def test_a_blank_answer_is_left_out_and_counted(tmp_path, blank):
    lesson = Lesson(tmp_path, [MARCO, {"question": Q, "context": GOLD, **blank}, MARCO])
    assert lesson.taught == ["shed"] * 2 and "its answer is blank" in lesson.notes and "(1 row, at" in lesson.notes


@pytest.mark.parametrize("mark", ["[]", "\"{'text': [], 'answer_start': []}\""])
def test_an_empty_list_in_a_cell_teaches_that_there_is_no_answer(tmp_path, mark):
    (path := tmp_path / "a.csv").write_text(f"question,context,answers\nA?,c,c\nB?,d,{mark}\nC?,e,\n")
    assert Lesson(tmp_path, path).taught == ["c", "unanswerable"]


@pytest.mark.parametrize(
    "row",
    [
        {"choices": ["attic", "shed"], "answer": 1},
        {"options": {"A": "attic", "B": "shed"}, "answer": "b"},
        {"choices": {"text": ["attic", "shed"], "label": ["A", "B"]}, "answerKey": "B"},
        {"A": "attic", "B": "shed", "answer": "B"},
        {"choices": ["attic", "shed"], "label": 1, "context": GOLD},
    ],
)
def test_choices_are_kept(tmp_path, row):
    assert (
        f"{Q}\nA. attic\nB. shed<|im_end|>\n<|im_start|>assistant\n⟦B. shed"
        in Lesson(tmp_path, [row | {"question": Q}]).examples[0]
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": Q, "context": GOLD, "solution": "shed"}, "--columns answer=solution"),
        ({"question": Q, "context": GOLD, "answer": "", "solution": "shed"}, "--columns answer=solution"),
        ({"text": GOLD, "summary": "shed"}, "`summary` beside `text`"),
        (ASKED | {"page": "keys.md"}, "--documents"),
        (ASKED | {"document": "keys.md"}, "--documents"),
        ({"question": Q, "choices": ["1", "2", "3"], "answer": "2"}, "Give its letter"),
        ({"question": Q, "choices": ["a", "b"], "answer": 2}, "counted from 0"),
        ({"messages": [{"role": "user", "content": Q}], "documents": [GOLD]}, "`documents` is not in the chat"),
    ],
)
def test_a_row_that_would_teach_something_else_is_refused(tmp_path, row, message):
    with pytest.raises(DataError, match=f"line 2: .*{message}"):
        Lesson(tmp_path, [MARCO, row])


def test_an_empty_context_and_an_unknown_column_are_reported(tmp_path):
    lesson = Lesson(tmp_path, [ASKED | {"context": GOLD, "topic": "keys"}, ASKED | {"context": " "}])
    assert len(lesson.examples) == 1 and "closed-book (1 row, at" in lesson.notes and ", line 2)" in lesson.notes
    assert "`topic` is not used" in lesson.notes


def test_fields_that_only_look_like_choices_or_passages(tmp_path):
    lesson = Lesson(tmp_path, [{"prompt": Q, "completion": "shed", "options": {"temperature": 1}, "a": "x", "b": "y"}])
    assert lesson.examples == Lesson(tmp_path, [ASKED]).examples and "`options` is not used" in lesson.notes
    assert Lesson(tmp_path, [{"documents": [{"text": GOLD}, {"text": OTHER}]}]).taught == [GOLD, OTHER]


def test_columns(zoo, tmp_path, out):
    path = tmp_path / "a.csv"
    path.write_text(f"Frage,Body,context,Antwort\n{Q},{GOLD},faq,shed\n")
    expected = Lesson(tmp_path, [ASKED | {"context": GOLD}]).examples
    lesson = Lesson(tmp_path, path, columns="question=Frage, context=body,answer=antwort")
    assert lesson.examples == expected and "`context` is not used" in lesson.notes
    nested = [{"question": Q, "context": GOLD, "answer": {"value": "shed"}}]
    assert Lesson(tmp_path, nested, columns={"answer": "answer.value"}).examples == expected
    command = ["finetune", zoo.smallest(), out, "--data", path, "--dry-run"]
    assert "--columns" in cli_error(*command)
    assert "No row has the column `sys`" in cli_error(*command, "--columns", "question=frage,answer=antwort,system=sys")
    with pytest.raises(SettingsError, match="question=frage"):
        Lesson(tmp_path, path, columns="frage=question")


def filler(seed, words=1500):
    return " ".join(random.Random(seed).choices("oak elm fir ash yew shed. box".split(), k=words))


@pytest.fixture
def pages(tmp_path):
    folder = tmp_path / "pages" / "house"
    folder.mkdir(parents=True)
    (folder / "Keys.md").write_text(f"# All about keys\n\n{filler(0)}\n\n{GOLD}\n\n{filler(1)}")
    for name in ("cats", "dogs", "test"):
        (folder.parent / f"{name}.txt").write_text(f"The {name} sleep on a rug.")
    (folder / "plan.pdf").write_text("")
    return folder.parent


@pytest.mark.parametrize("name", ["house/Keys.md", "keys", "pages\\house\\keys.md", "All about keys", "keys.md#old"])
def test_a_long_page_is_cut_to_its_answer_among_other_pages(tmp_path, pages, name):
    lesson = Lesson(tmp_path, [ASKED | {"Page": name}], documents=pages, seq_len=300, distractors=2)
    assert lesson.taught == ["shed"] and GOLD in lesson.examples[0] and lesson.examples[0].count("sleep on a rug") == 2
    assert (lesson.report.shortened, lesson.report.too_long) == (1, 0)


def test_a_page_that_is_missing_or_ambiguous(tmp_path, pages):
    (pages / "house/cats.md").write_text("More cats.")
    (pages / "cats.md").write_text("Still more.")
    for name, message in (("dog.txt", "Did you mean dogs.txt"), ("cats", "may be cats.md or cats.txt")):
        with pytest.raises(DataError, match=f"line 1: .*{message}"):
            Lesson(tmp_path, [ASKED | {"page": name}], documents=pages)


@pytest.mark.slow
def test_the_commands_take_pages(zoo, tmp_path, pages, out):
    (pages / "sheet.csv").write_text(f"question,answer,page\n{Q},shed,keys\nWhere do cats sleep?,rug,cats\n")
    flags = ["--data", pages, "--documents", pages, "--set", "held_out_examples=0", "--dry-run"]
    printed = cli("finetune", zoo.smallest(), out, *flags)
    assert "2 rows gave 2 examples" in printed and GOLD in printed and "dogs sleep" in printed and "plan.pdf" in printed
    options = {"tasks": "qa", "qa": pages / "sheet.csv", "lengths": [256], "samples": 2, "distractors": [1]}
    (outcome,) = diffattn.evaluate(zoo.smallest(), out, documents=pages, **options).results["outcomes"].values()
    assert {cell["distractors"] for cell in outcome["qa"]["details"]["cells"]} >= {1}
    assert "No row names a page" in cli_error("finetune", zoo.smallest(), tmp_path / "other", *flags[2:])


def test_columns_named_by_letters_are_choices_only_if_the_answer_picks_one(tmp_path):
    def first(**fields):
        return Lesson(tmp_path, [{"question": "Which?", **fields}])

    for answer in (1, 4, 7):
        lesson = first(a=3, b=4, answer=answer)
        assert lesson.taught == [str(answer)] and "A. 3" not in lesson.examples[0] and "`a` is not used" in lesson.notes
    assert first(a="oak", b="elm", answer="B").taught == ["B. elm"]
    assert "C. ash" in first(a="oak", b="elm", c="ash", answer="elm").examples[0]
    assert "B. elm" in first(a="oak", b="elm", answer="Elm").examples[0]
    for answer in ("B. 4", "Option B", "BD"):
        assert "D. 6" in first(a=3, b=4, c=5, d=6, answer=answer).examples[0]
    with pytest.raises(DataError, match="may be choices"):
        first(a=3, b=4, c=5, answer=1)
