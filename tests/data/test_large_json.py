"""A JSON document that is larger than a row may be is streamed, and gives the same rows as a small one."""

import json
import tracemalloc

import pytest

from diffattn import DataError
from diffattn.data import json_rows, large_json
from diffattn.data.account import Account
from diffattn.data.readers import read_records

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def small_limit(monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARS", 2000)
    monkeypatch.setattr(large_json, "MAX_ROW_CHARS", 2000)
    monkeypatch.setattr(large_json, "_PIECE_CHARS", 101)


def paragraphs(count):
    return [{"context": f"c{n} NaN", "qas": [{"question": f"q{n}", "answers": [{"text": "c"}]}]} for n in range(count)]


def rows(count):
    return [{"query": f"q{n}", "passages": [f"c{n} NaN"], "answers": ["c"], "x": None} for n in range(count)]


LAYOUTS = {
    "list": rows,
    "wrapped": lambda count: {"tags": ["a"], "about": {"by": [{"text": "me"}]}, "rows": rows(count)},
    "squad": lambda count: {"version": "2", "data": [{"title": "t", "paragraphs": [p]} for p in paragraphs(count)]},
    "one article": lambda count: {"data": [{"notes": [{"text": "n"}], "paragraphs": paragraphs(count)}]},
    "no articles": lambda count: {"data": paragraphs(count)},
    "columns": lambda count: {key: dict(enumerate(row[key] for row in rows(count))) for key in rows(1)[0]},
}


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_rows_and_names_its_unused_fields(tmp_path, layout, indent):
    notes = []
    for count in (3, 300):
        (tmp_path / "a.json").write_text(json.dumps(LAYOUTS[layout](count), indent=indent))
        account = Account()
        found = [row for _, row in read_records(str(tmp_path / "a.json"), account=account)]
        assert [(row.question, row.passages[0].text) for row in found] == [(f"q{n}", f"c{n} NaN") for n in range(count)]
        notes.append(set(account.notes))
    assert notes[0] == notes[1]
    assert ("the field `tags` is not used" in notes[1]) == (layout == "wrapped")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_memory_stays_flat(tmp_path, layout):
    def peak(count):
        (tmp_path / "a.json").write_text(json.dumps(LAYOUTS[layout](count)))
        tracemalloc.start()
        with (tmp_path / "a.json").open() as stream:
            assert sum(1 for _ in json_rows.json_rows(stream, tmp_path / "a.json")) >= count
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    small = peak(100)
    assert peak(600) - small < 100_000  # Parsed whole, the rows would take 300 kB more.


MANY = "[\n" + '{"text": "a"},\n' * 300


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MANY + '{"body": "b"}]', "item 301: the fields body fit no known form"),
        (MANY + '{"text": "\\ud83d"}]', "item 301: `text` holds half of a surrogate"),
        (MANY + '{"text": "b", "x": NaN}]', "line 302: this is not valid JSON .* without NaN"),
        (MANY + '{"text": "b', "line 302: this is not valid JSON .Incomplete"),
        (MANY + '"b"]\n["c"]', "line 303: this is not valid JSON .Additional data"),
        (MANY + '"\0"]', "line 302: a NUL"),
        (MANY + "[" * 200, "line 302: this is nested too deeply"),
        (MANY + json.dumps("b" * 3000) + "]", "line 302: a row may have at most"),
        (json.dumps({"texts": ["a"] * 900}), "line 1: a row may have at most"),
        (json.dumps({"rows": rows(99), "train": False}), "`train` marks a list of rows as bad"),
        (json.dumps({"train": rows(99), "test": rows(1)}), "fit no known form"),
        (json.dumps([{"role": "user", "text": "a"}] * 300), "a row may have at most"),
        (json.dumps({"text": dict.fromkeys(range(300), "a"), "id": {0: 1}}), "do not list the same rows"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_fault_names_the_file_and_the_place(tmp_path, content, message):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(DataError, match=rf"a\.json.*{message}"):
        list(read_records(str(tmp_path / "a.json")))


def test_reading_may_stop_early(tmp_path):
    (tmp_path / "a.json").write_text(MANY + "oops")
    records = read_records(str(tmp_path / "a.json"))
    assert next(records)[1].text == "a"
    records.close()
