"""The same data gives the same tokens, in every form and however it was saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from diffattn import DataError
from diffattn.data.encoding import Encoder
from diffattn.data.files import MAX_ROW_CHARS
from diffattn.data.prompts import as_chat
from diffattn.data.readers import read_records
from diffattn.data.records import Passage, Question, Text
from diffattn_settings.recipe import DEFAULT_PROMPT
from tests.support import tiny
from tests.support.processes import cli, cli_error
from tests.support.rows import Lesson

QUESTIONS = [
    Question('Who said "yes; no"?', [Passage("Zoë, of 東京, said it.\nTwice.", True)], ["Zoë"]),
    Question("How many?", [Passage("There were 007 in all.", True)], ["007"]),
]
CHATS = [[turn["content"] for turn in as_chat(row, DEFAULT_PROMPT).messages] for row in QUESTIONS]
FORMS = {
    "messages": [{"messages": [{"role": "user", "content": u}, {"role": "assistant", "content": a}]} for u, a in CHATS],
    "sharegpt": [{"conversations": [{"from": "human", "value": u}, {"from": "gpt", "value": a}]} for u, a in CHATS],
    "alpaca": [dict(zip(("instruction", "input"), u.split("\n\n", 1), strict=True), output=a) for u, a in CHATS],
    "alpaca without input": [{"instruction": u, "input": "", "output": a} for u, a in CHATS],
    "completion": [{"Prompt": u, "COMPLETION ": a} for u, a in CHATS],
    "rag": [{"question": q.question, "context": q.passages[0].text, "answers": q.answers} for q in QUESTIONS],
    "rag lists": [
        {"question": q.question, "passages": [q.passages[0].text], "answer": q.answers[0]} for q in QUESTIONS
    ],
}


def table(rows, delimiter=",", above="", cell=json.dumps):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([v if isinstance(v, str) else cell(v) for v in row.values()] for row in rows)
    return above + text.getvalue() + delimiter * (len(rows[0]) - 1) + "\n\n"


def jsonl(rows):
    return "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


def parquet(rows):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


def workbook(rows):
    book, content = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes on this file"])
    sheet = book.create_sheet("Rows")
    for row in csv.reader(io.StringIO(table(rows, above="My data\n\n"))):
        sheet.append(row)
    book.save(content)
    return content.getvalue()


FILES = {
    "a.jsonl": lambda rows: jsonl(rows).encode(),
    "windows.JSONL": lambda rows: jsonl(rows).replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell.jsonl": lambda rows: jsonl(rows).encode("utf-16"),
    "a.jsonl.gz": lambda rows: gzip.compress(jsonl(rows).encode()),
    "lines.json": lambda rows: jsonl(rows).encode(),
    "array.json": lambda rows: json.dumps(rows, indent=2).encode(),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows}).encode(),
    "a.csv": lambda rows: table(rows).encode(),
    "pandas.csv": lambda rows: table(rows, cell=repr).encode(),
    "excel.csv": lambda rows: table(rows, ";", "sep=;\nMy data\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.tsv": lambda rows: table(rows, "\t").replace("\n", "\r").encode(),
    "a.parquet": parquet,
    "a.xlsx": workbook,
    "a.jsonl.zst": lambda rows: pyarrow.compress(jsonl(rows).encode(), "zstd", asbytes=True),
    "a.csv.xz": lambda rows: lzma.compress(table(rows).encode()),
    "a.json.BZ2": lambda rows: bz2.compress(json.dumps(rows, indent=1).encode()),
}


def records(path):
    return [record for _, record in read_records(str(path))]


def encoded(found):
    encoder = Encoder(tiny.tokenizer())
    return [next(encoder.chat(as_chat(r, DEFAULT_PROMPT) if isinstance(r, Question) else r)) for r in found]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("form", FORMS)
def test_the_same_chats_give_the_same_ids(tmp_path, form, name):
    (tmp_path / name).write_bytes(FILES[name](FORMS[form]))
    assert encoded(records(tmp_path / name)) == encoded(QUESTIONS)


def test_a_folder_is_read_in_order_without_its_clutter(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "a.jsonl").write_text(jsonl(FORMS["sharegpt"][:1]))
    (tmp_path / "b/c.csv").write_text(table(FORMS["alpaca"][1:]))
    for clutter in ("README.md", ".hidden.txt", "photo.png"):
        (tmp_path / clutter).write_text("not data")
    assert encoded(records(tmp_path)) == encoded(QUESTIONS)


def test_a_folder_lists_each_file_that_it_leaves_out(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    for name in ("state.jsonl", "license.jsonl", "LICENSE.txt", "notes.docx", ".hidden.jsonl"):
        (folder / name).write_text(json.dumps({"text": name}))
    lesson = Lesson(tmp_path, folder)
    assert lesson.taught == ["license.jsonl", "state.jsonl"]
    assert sorted(name for names in lesson.report.account.left_out.values() for name in names) == [
        ".hidden.jsonl",
        "LICENSE.txt",
        "notes.docx",
    ]


def test_what_datasets_writes(tmp_path):
    datasets = pytest.importorskip("datasets")
    squad = [row | {"answers": {"text": row["answers"] * 2, "answer_start": [0, 0]}} for row in FORMS["rag"]]
    for number, rows in enumerate((squad, FORMS["messages"], FORMS["rag lists"])):
        table = datasets.Dataset.from_list(rows)
        datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk(tmp_path / str(number))
        table.to_csv(tmp_path / "a.csv")
        for source in (tmp_path / str(number), tmp_path / "a.csv"):
            assert encoded(record for _, record in read_records(str(source), "train")) == encoded(QUESTIONS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_utf_8_and_what_a_byte_order_mark_names_are_read(tmp_path, encoding):
    (tmp_path / "a.csv").write_text("prompt;completion\nOù?;Zoë’s café – 5 €\n", encoding)
    lesson = Lesson(tmp_path, tmp_path / "a.csv", encoding=None if encoding == "utf-8" else "cp1251")
    assert (
        lesson.taught == ["Zoë’s café – 5 €"] and f"a.csv as {encoding.removesuffix('-sig').upper()}." in lesson.notes
    )


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1252", "Zoë’s café"), ("cp1251", "Выход"), ("cp1250", "Łódź"), ("shift_jis", "東京")]
)
def test_another_encoding_is_refused_until_it_is_named(zoo, tmp_path, out, encoding, text):
    (tmp_path / "a.csv").write_text(f"prompt,completion\nWhat?,This\nWhere?,{text}\n", encoding)
    command = ["finetune", zoo.smallest(), out, "--data", tmp_path / "a.csv", "--dry-run"]
    message = cli_error(*command)
    assert "a.csv, line 3" in message and "--encoding cp1252" in message
    assert f"⟦{text}<|im_end|>⟧" in cli(*command, "--encoding", encoding)


def test_one_stray_byte_is_named_and_garbles_nothing(tmp_path):
    (tmp_path / "a.txt").write_bytes("The café is here.\n".encode() + b"So is the shop.\n" * 49 + b"It\x92s there.\n")
    with pytest.raises(DataError, match="line 51: this is not UTF-8"):
        records(tmp_path / "a.txt")


def test_the_encoding_reaches_pages_and_the_texts_of_other_commands(zoo, tmp_path, out):
    pages = tmp_path / "pages"
    pages.mkdir()
    (pages / "a.md").write_text("Выход слева. " * 20, "cp1251")
    rows = [{"question": "Where?", "answer": "left", "page": "a"}]
    assert "Выход" in Lesson(tmp_path, rows, documents=pages, encoding="cp1251").examples[0]
    for command in (["view"], ["evaluate", "--tasks", "perplexity", "--lengths", 64, "--samples", 1]):
        command += [zoo.smallest(), "--text", pages / "a.md", "--out", out / command[0]]
        assert "--encoding" in cli_error(*command) and "takes a name" in cli_error(*command, "--encoding", "base64")
        cli(*command, "--encoding", "cp1251")


def test_the_word_nan_stays_in_keys_and_texts(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"name": "clean", "arguments": {"dropNaN": "NaN rows"}}]}
    rows = [{"messages": [{"role": "user", "content": "Clean it."}, call], "note": float("nan")}]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=2))
    assert Lesson(tmp_path, tmp_path / "a.json").taught == ['<call>clean {"dropNaN": "NaN rows"}</call>']


def test_a_stray_quote_that_swallows_rows_teaches_nothing(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\na\tb\nc\t"d\ne\tf\ng\t3"\n')
    with pytest.raises(DataError, match="line 3: a quoted cell holds 3 lines that look like rows"):
        records(tmp_path / "a.tsv")
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\na\tb\nc\t"d\ng\t3"\n')
    lesson = Lesson(tmp_path, tmp_path / "a.tsv")
    assert lesson.taught == ["b"] and "look like rows" in lesson.notes and "line 3)" in lesson.notes
    (tmp_path / "a.csv").write_text('prompt,completion\na,"b\nc, d"\n')
    assert "look like rows" not in Lesson(tmp_path, tmp_path / "a.csv").notes


def test_a_hub_data_set_is_streamed_from_the_split_that_serves(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    for name, splits in {"whole": ("train", "validation", "test"), "single": ("train",), "scored": ("test",)}.items():
        (tmp_path / name).mkdir()
        for split in splits:
            (tmp_path / name / f"{split}.parquet").write_bytes(parquet([{"text": split}]))

    def load_dataset(name, config, real=datasets.load_dataset, **options):
        assert options["streaming"]
        return real(str(tmp_path / name.removeprefix("acme/")), config, cache_dir=tmp_path / "cache", **options)

    def read(source, purpose):
        return [record.text for _, record in read_records(source, purpose)]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    for purpose in ("train", "validation", "test"):
        assert read("acme/whole", purpose) == [purpose]
        assert read("acme/single", purpose) == read("acme/whole::train", purpose) == ["train"]
    with pytest.raises(DataError, match=r"no train split.*acme/scored::SPLIT"):
        read("acme/scored", "train")
    with pytest.raises(DataError, match="no file or folder acme/absent"):
        records("acme/absent")


@pytest.mark.parametrize(
    "content", [b"One.\n\nTwo.", b"\xef\xbb\xbf\r\nOne.\r\n\r\nTwo.\r\n\r\n", "One.\n\nTwo.\n".encode("utf-16")]
)
def test_plain_text(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    assert records(tmp_path / "a.txt") == [Text("One.\n\nTwo.")]


def test_questions_squad_gold_passages_and_unanswerable_ones(tmp_path):
    qas = [{"question": "Who?", "answers": [{"text": "Ann", "answer_start": 0}]}, {"question": "Why?", "answers": []}]
    rows = [
        {"data": [{"title": "t", "paragraphs": [{"context": "Ann ran.", "qas": qas}]}]},
        {"question": "Who?", "contexts": ["Bo sat.", "ANN ran."], "answers": {"text": ["Ann"]}},
        {"question": "Who?", "ctxs": [{"text": "Ann sat."}, {"text": "She ran.", "isgold": True}], "answers": ["Ann"]},
    ]
    (tmp_path / "a.jsonl").write_text(jsonl(rows))
    assert records(tmp_path / "a.jsonl") == [
        Question("Who?", [Passage("Ann ran.", True)], ["Ann"]),
        Question("Why?", [Passage("Ann ran.", True)], []),
        Question("Who?", [Passage("Bo sat.", False), Passage("ANN ran.", True)], ["Ann"]),
        Question("Who?", [Passage("Ann sat.", False), Passage("She ran.", True)], ["Ann"]),
    ]


@pytest.mark.parametrize(
    ("row", "user", "answer"),
    [
        ({"prompt": "Add.", "input": "1 2", "output": "3"}, "Add.\n\n1 2", "3"),
        ({"instruction": "Add.", "question": "1 2?", "answer": 3}, "Add.\n\n1 2?", "3"),
        (
            {"instruction": "Add.", "input": "1 2", "prompt": "Task: Add. On: 1 2", "output": "3"},
            "Task: Add. On: 1 2",
            "3",
        ),
        ({"prompt": '[INST] say "a" "b" [/INST]', "completion": "[0, 1]"}, '[INST] say "a" "b" [/INST]', "[0, 1]"),
        ({"question": "Q", "context": "C", "answer": '{"name": "Bob"}'}, "C Q", '{"name": "Bob"}'),
        ({"question": "Q", "context": "C", "answers": ["[0, 1]"]}, "C Q", "[0, 1]"),
        ({"question": "Q", "passage": "C", "answer": False}, "C Q", "False"),
    ],
)
def test_no_part_of_a_row_is_lost_or_reinterpreted(tmp_path, row, user, answer):
    (tmp_path / "a.jsonl").write_text(jsonl([row | {"system": "Be brief."}]))
    (record,) = records(tmp_path / "a.jsonl")
    chat = as_chat(record, "{context} {question}") if isinstance(record, Question) else record
    assert [turn["content"] for turn in chat.messages] == ["Be brief.", user, answer]


GOOD = b'{"text": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'\n{"text": "b"\n' + GOOD, "line 3: this is not valid JSON"),
        ("a.jsonl", GOOD * 9000 + b"oops\n", "line 9001: this is not valid JSON"),
        ("a.jsonl", GOOD + GOOD.strip() * 2, "line 2: this is not valid JSON .*one whole row on each line"),
        ("a.json", b'[\n{"text": "a"},\n{"body": "b"}\n]', "item 2: the fields body fit no known form"),
        ("a.jsonl", GOOD + '{"text": "Где фонарь"}'.encode("cp1251"), "line 2: this is not UTF-8"),
        ("a.jsonl", GOOD + b'{"body": "b"}', "line 2: the fields body fit no known form"),
        ("a.jsonl", GOOD + b'{"text": ["b"]}', "line 2: `text` must be text"),
        ("a.jsonl", GOOD + b'{"text": "\\ud83d"}', "line 2: `text` holds half of a surrogate"),
        ("a.jsonl", b'{"messages": [{"role": "narrator", "content": "b"}]}', "line 1: a turn has the role 'narrator'"),
        ("a.json", b"[\n" + GOOD, "line 2: .* ends inside a value"),
        ("a.json", b"[" * 100_000, "line 1: this is nested too deeply"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: 3 cells under 2 columns"),
        ("a.csv", b'prompt,completion\na,b\n"c,d\ne,f\n', "line 3: broken quoting"),
        ("a.csv", b"a,b\n1,2\n", "line 1: found no header"),
        ("a.csv", b"text,qas\na,#N/A\n", "line 2: `qas` must be a list"),
        ("a.csv", b"text,Text\n1,2\n", "line 1: two columns are named 'text'"),
        ("a.csv", b"question,context,answers\nq,c,['a' ... 'b']\n", "line 2: `answers` was a list"),
        ("a.csv", b"prompt,completion\nq,{'a': 1}\n", "line 2: .* was a list or an object"),
        ("a.txt", b"fine\n\0\0\0", "line 2: a NUL"),
        ("a.txt.gz", gzip.compress(b"text " * 999)[:-9], "ended before"),
        ("a.parquet", b"PAR1", "as Parquet"),
        ("a.xlsx", b"PK", "as a workbook"),
        ("a.docx", b"PK", "must end in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        records(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", GOOD + b'{"text": "'), ("a.json", b'[\n{"text": "'), ("a.csv", b'text\n"'), ("a.txt", b"a\n")],
)
def test_an_endless_row_is_refused_without_being_read(tmp_path, name, start):
    path = tmp_path / f"{name}.gz"
    path.write_bytes(gzip.compress(start) + gzip.compress(b"a" * 10_000_000, 1) * 100)  # 1 GB unpacked
    tracemalloc.start()
    with pytest.raises(DataError, match=f"line 2: a row may have at most {MAX_ROW_CHARS:,}"):
        records(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * MAX_ROW_CHARS


@pytest.mark.slow
def test_rows_that_straddle_the_pieces_that_are_read(tmp_path):
    rng = random.Random(0)
    rows = [{"text": 'é\\"' * rng.choice([1, 50, 30_000]), "n": rng.random(), "ok": True} for _ in range(60)]
    for name, content in (("a.jsonl", jsonl(rows)), ("a.json", json.dumps(rows, indent=1))):
        (tmp_path / name).write_text(content)
        assert records(tmp_path / name) == [Text(row["text"]) for row in rows]


@pytest.mark.slow
def test_mutated_files_never_end_in_a_traceback(tmp_path):
    rng, refused = random.Random(0), 0
    for _ in range(1500):
        name = rng.choice(list(FILES))
        content = bytearray(FILES[name](FORMS[rng.choice(list(FORMS))]))
        position = rng.randrange(len(content))
        content[position : position + rng.choice([0, 1, 20])] = rng.choice(
            [b"", b'"', b"[", b"{", b",", b"\n", b"1", b"\xff"]
        )
        (tmp_path / name).write_bytes(content)
        try:
            records(tmp_path / name)
        except DataError as error:
            assert name in str(error)
            refused += 1
    assert refused > 500
