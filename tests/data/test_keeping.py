"""Prepared data is found again when nothing that decides it has changed, and only then."""

import json
import shutil
import stat
from dataclasses import asdict

import pytest
from huggingface_hub import constants

import diffattn
from diffattn.data import files, keeping
from diffattn.finetuning import inputs, pipeline
from tests.support import tiny
from tests.support.processes import cli, listing
from tests.support.runs import at_step

ROWS = [{"question": f"Who is {n}?", "context": f"A{n} is {n}." + " So." * n, "answer": f"A{n}"} for n in range(24)]
USUAL = {"seq_len": 200, "prompt": "{context} {question}"}


class Prepared(Exception):
    pass


@pytest.fixture
def built(monkeypatch, tmp_path):
    """The sources that were tokenized, with a cache that starts empty."""
    names, real = [], inputs.build_corpus
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(inputs, "build_corpus", lambda *given, **more: names.append(given[0]) or real(*given, **more))
    return names


@pytest.fixture
def rows(tmp_path):
    (path := tmp_path / "rows.json").write_text(json.dumps(ROWS))
    return path


@pytest.fixture
def prepare(source, rows, out, monkeypatch):
    """What `finetune` would train on and score."""

    def stop(run, step, job):
        own = job.inputs
        examples = [*own.train[0].examples()], [*own.held_out_examples()]
        raise Prepared(examples, [asdict(report) for report in own.reports], own.held_out_questions)

    def run(**changes):
        with pytest.raises(Prepared) as stopped:
            diffattn.finetune(source, out, **{"data": rows} | USUAL | changes)
        return stopped.value.args

    monkeypatch.setattr(pipeline, "train_step", stop)
    return run


def test_what_is_found_is_what_was_prepared(prepare, built, rows):
    expected = prepare()
    rows.write_text(rows.read_text())
    assert prepare(lr=0.1, batch_size=2, data_workers=1) == expected and len(built) == 1
    assert stat.S_IMODE(keeping.cache_folder().stat().st_mode) == 0o700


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
    ],
    ids=str,
)
def test_other_settings_give_other_data(prepare, built, changes):
    assert prepare() != prepare(**changes) and len(built) == 2


def test_the_seed_counts_where_it_places_distractors(prepare, built):
    assert prepare(distractors=2) != prepare(distractors=2, seed=1) and len(built) == 2


@pytest.mark.parametrize("most_hashed", [0, 10**9])
def test_a_file_that_changed_in_one_letter(prepare, built, rows, monkeypatch, most_hashed):
    monkeypatch.setattr(files, "_MOST_HASHED_BYTES", most_hashed)
    before = prepare()
    assert prepare() == before
    rows.write_text(rows.read_text().replace("Who is 7", "Why is 7"))
    assert prepare() != before and len(built) == 2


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


def test_rows_in_memory_and_a_dry_run_leave_nothing(prepare, built, source, rows, out):
    prepare(data=ROWS)
    diffattn.finetune(source, out, data=rows, dry_run=True, **USUAL)
    assert len(built) == 2 and not listing(keeping.cache_folder())


@pytest.mark.parametrize("name", ["corpus.json", "train.tokens", "held_out.jsonl"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:9])])
def test_a_damaged_entry_is_made_again(prepare, built, name, damage):
    expected = prepare()
    damage(*keeping.cache_folder().rglob(name))
    assert prepare() == prepare() == expected and len(built) == 2


def test_a_cache_that_cannot_be_written_stops_nothing(prepare, built, tmp_path, caplog):
    expected = prepare()
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert prepare() == expected and "HF_ASSETS_CACHE" in caplog.text


@pytest.mark.slow
def test_a_run_that_goes_on_a_control_and_another_experiment(zoo, built, rows, tmp_path, out, monkeypatch):
    flags = ["--data", rows, "--max-steps", 2, "--batch-size", 2, "--set", "save_every=1"]
    retrofit = ["retrofit", zoo.smallest(), out, *flags, "--control", "--tasks", "outliers", "--samples", 1]
    at_step(monkeypatch, 2, lambda trainer: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli(*retrofit)
    assert "is prepared already" in cli(*retrofit)
    cli("finetune", zoo.smallest(), tmp_path / "other", *flags)
    assert built == [str(rows)]
