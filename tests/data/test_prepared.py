"""A run's tokens are found again when nothing that decides them has changed, and only then."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

import diffattn
from diffattn.commands import finetune
from diffattn.data import preparing, sources
from tests.support import tiny
from tests.support.processes import cli, listing
from tests.support.runs import at_step

ROWS = [{"question": f"Who is {n}?", "context": f"A{n} is {n}." + " So." * n, "answer": f"A{n}"} for n in range(24)]
USUAL = {"seq_len": 200, "prompt": "{context} {question}"}


class Prepared(Exception):
    pass


@pytest.fixture
def built(monkeypatch):
    """The sources that were tokenized."""
    names, real = [], preparing.build_corpus
    monkeypatch.setattr(
        preparing, "build_corpus", lambda *given, **more: names.append(given[0]) or real(*given, **more)
    )
    return names


@pytest.fixture
def rows(tmp_path):
    (path := tmp_path / "rows.json").write_text(json.dumps(ROWS))
    return path


@pytest.fixture
def prepare(source, rows, out, monkeypatch):
    """What `finetune` would train on and score."""

    def stop(run, step, job):
        examples = [*job.data.train[0].examples()], [*job.held_out.examples()]
        raise Prepared(examples, [asdict(report) for report in job.reports], job.held_out.records)

    def run(**changes):
        with pytest.raises(Prepared) as stopped:
            diffattn.finetune(source, out, **{"data": rows} | USUAL | changes)
        return stopped.value.args

    monkeypatch.setattr(finetune, "fit", stop)
    return run


def test_a_file_is_hashed_once_after_it_was_touched_and_never_tokenized_again(prepare, built, rows, monkeypatch):
    expected, hashed = prepare(), []
    monkeypatch.setattr(
        sources, "file_digest", lambda path, real=sources.file_digest: hashed.append(path) or real(path)
    )
    assert prepare(lr=0.1, batch_size=2, data_workers=1) == expected and not hashed
    rows.write_text(rows.read_text())
    assert prepare() == prepare() == expected and hashed == [rows] and len(built) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"prompt": "{question} {context}"},
        {"seq_len": 64},
        {"pack": False},
        {"pack_len": 100},
        {"distractors": 1},
        {"max_rows": 9},
        {"held_out_examples": 0},
        {"columns": "question=answer,answer=question"},
    ],
    ids=str,
)
def test_other_settings_give_other_data(prepare, built, changes):
    assert prepare() != prepare(**changes) and len(built) == 2


def test_the_seed_counts_where_it_places_distractors(prepare, built):
    assert prepare(distractors=2) != prepare(distractors=2, seed=1) and len(built) == 2


def test_a_file_that_changed_in_one_letter_and_kept_its_time(prepare, built, rows):
    before, times = prepare(), rows.stat()
    rows.write_text(rows.read_text().replace("Who is 7", "Why is 7"))
    os.utime(rows, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert prepare() != before and len(built) == 2


def test_a_file_that_is_added_to_a_folder_and_a_page_that_changes(prepare, built, tmp_path):
    for folder in ("sheets", "pages"):
        (tmp_path / folder).mkdir()
    for n in range(4):
        (tmp_path / f"pages/{n}.md").write_text(f"A{n} is {n}.")
    (tmp_path / "sheets/a.csv").write_text("question,answer,page\nWho?,A1,1.md\nWhom?,A2,2.md")
    given = {"data": tmp_path / "sheets", "documents": tmp_path / "pages"}
    first = prepare(**given)
    (tmp_path / "sheets/b.csv").write_text("question,answer,page\nWhose?,A3,3.md")
    second = prepare(**given)
    (tmp_path / "pages/1.md").write_text("A1 is 9.")
    assert first != second != prepare(**given) == prepare(**given) and len(built) == 3


def test_a_file_that_changes_while_it_is_read_is_named_and_nothing_is_kept(prepare, rows, out, monkeypatch):
    def build(*given, real=preparing.build_corpus, **more):
        corpus = real(*given, **more)
        rows.write_text(rows.read_text().replace("Who is 7", "Why is 7"))
        return corpus

    monkeypatch.setattr(preparing, "build_corpus", build)
    with pytest.raises(diffattn.DataError, match=r"rows\.json changed while it was read"):
        prepare()
    assert not out.exists()


@pytest.mark.parametrize("change", ["template", "vocabulary"])
def test_another_tokenizer(prepare, built, source, change):
    before, tokenizer = prepare(), tiny.tokenizer()
    if change == "template":
        tokenizer = tiny.tokenizer("Hello. " + tiny.CHATML)
    tokenizer.save_pretrained(source)
    if change == "vocabulary":
        saved = json.loads((source / "tokenizer.json").read_text())
        ids = saved["model"]["vocab"]
        ids["A"], ids["B"] = ids["B"], ids["A"]
        (source / "tokenizer.json").write_text(json.dumps(saved))
    assert prepare() != before and len(built) == 2


def test_rows_in_memory_are_read_each_time(prepare):
    assert prepare(data=ROWS) == prepare(data=ROWS) != prepare(data=ROWS[::-1])


def test_the_rows_stay_inside_the_output(prepare, source, rows, out, tmp_path, monkeypatch):
    for name in ("HOME", "HF_HOME", "HF_ASSETS_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "elsewhere"))
    before = listing(tmp_path)
    diffattn.finetune(source, out, data=rows, dry_run=True, **USUAL)
    assert listing(tmp_path) == before
    prepare()
    assert {Path(name).parts[:2] for name in listing(tmp_path).keys() - before.keys()} == {("out", "checkpoints")}


def flip_a_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:8] + bytes([content[8] ^ 1]) + content[9:])


@pytest.mark.parametrize("name", ["train-0.tokens", "held_out-0.jsonl", "trained_on.hashes"])
@pytest.mark.parametrize("damage", [Path.unlink, flip_a_bit])
def test_a_damaged_file_is_made_again_even_if_it_has_the_right_size(prepare, built, out, name, damage):
    expected, whole = prepare(), (out / "checkpoints/data" / name).read_bytes()
    damage(out / "checkpoints/data" / name)
    assert prepare() == prepare() == expected and len(built) == 2
    assert (out / "checkpoints/data" / name).read_bytes() == whole


def test_a_damaged_index_is_made_again(prepare, built, out):
    expected = prepare()
    (out / "checkpoints/data/data.json").write_text("{}")
    assert prepare() == prepare() == expected and len(built) == 2


@pytest.mark.slow
def test_all_arms_and_starts_share_one_copy_which_travels_with_the_run(zoo, built, rows, tmp_path, out, monkeypatch):
    flags = ["--data", rows, "--max-steps", 2, "--batch-size", 2, "--set", "save_every=1", "--variant", "split,v2"]
    flags += ["--control", "--tasks", "outliers", "--samples", 1]
    at_step(monkeypatch, 2, lambda trainer: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli("retrofit", zoo.smallest(), out, *flags)
    rows.unlink()
    assert "raw data is not here" in cli("retrofit", zoo.smallest(), shutil.copytree(out, tmp_path / "moved"), *flags)
    assert built == [str(rows)] and len(list((tmp_path / "moved").rglob("*.tokens"))) == 1
