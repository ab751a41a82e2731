"""What users stored with 93e83dc opens, and its runs go on. See tests/fixtures/README.md."""

import json
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from diffattn.data import preparing
from tests.support.processes import ROOT, cli, cli_error, listing
from tests.support.runs import last_step, trained
from tests.support.tiny import load, logits
from tests.support.tolerances import STORED, assert_differs, assert_same

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.accelerator.is_available(), reason="the runs were stored with a CPU's settings"),
]
LAST_MODELS = {
    "finetune": ".",
    "retrofit": "control",
    "sweep": "control-lr0.01-seed1",
    "untrained-end": "control",
    "pretrain": "control",
    "pretrain-sweep": "control-lr0.01-seed1",
}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    shutil.unpack_archive(ROOT / "tests/fixtures/93e83dc.tar.xz", folder := tmp_path_factory.mktemp("archive"))
    return folder


@pytest.fixture(autouse=True)
def stored(archive, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(archive, tmp_path / "stored"))


def command(name, folder=None):
    return json.loads(Path("commands.json").read_text())[name].replace("OUT", folder or name).split()


def assert_as_stored(folder, name):
    expected = load_file("logits.safetensors")
    assert_same(logits(load(folder), expected["ids"]), expected[name], STORED)
    other = "pretrain/v2" if name.startswith("pretrain") else "source"
    assert_differs(logits(load(Path(other)), expected["ids"]), expected[name], 10 * STORED)


def weights_in(folder):
    return {name: content for name, content in listing(Path(folder)).items() if name.endswith(".safetensors")}


def keys_of(value, depth=3):
    if isinstance(value, list):
        value = dict(enumerate(value[:1]))
    if not (depth and isinstance(value, dict)):
        return set()
    return {(key, *rest) for key, item in value.items() for rest in [(), *keys_of(item, depth - 1)]}


@pytest.mark.parametrize("name", LAST_MODELS)
def test_an_unfinished_run_ends_where_it_would_have(name):
    printed = cli(*command(name, f"{name}-unfinished"))
    assert "step 3/3" in printed and "other tokens" not in printed
    assert printed.count("step 1/3") == (3 if name == "sweep" else 0)  # its control had not begun
    assert_as_stored(Path(f"{name}-unfinished", LAST_MODELS[name]), str(Path(name, LAST_MODELS[name])))


@pytest.mark.parametrize("name", [*LAST_MODELS, "grown", "blanks", "evaluate"])
def test_a_finished_run_trains_nothing_again_and_its_results_keep_their_keys(name):
    before, file = weights_in(name), Path(name, "" if name == "evaluate" else "report", "results.json")
    old = json.loads(file.read_text()) if name != "finetune" else {}
    by_loss = (old.get("headline") or {}).get("measure") == "held_out.loss"  # as the changelog says to keep that
    printed = cli(*command(name), "--overwrite", *["--metric", "loss"] * by_loss)
    assert "tokens/s" not in printed and "Converted" not in printed and weights_in(name) == before
    if old and name != "blanks":
        new = json.loads(file.read_text())
        assert keys_of(old) <= keys_of(new) and old["headline"].items() <= new["headline"].items()
    if name in ("evaluate", "sweep", "pretrain-sweep"):
        assert set(re.findall(r"(\w+) took ", printed)) <= {"qa"} and old["means"] == new["means"]


@pytest.mark.parametrize("name", ["finetune", "sweep", "pretrain"])
def test_a_changed_setting_is_still_named(name):
    assert "`warmup` was 0.05 and is now 0.5" in cli_error(*command(name), "--set", "warmup=0.5")
    assert "`lora_rank` was 2" in cli_error(*(w for w in command("finetune") if w not in ("--lora-rank", "2")))


def test_an_evaluation_goes_on():
    printed = cli(*command("evaluate", "evaluate-unfinished"))
    assert "source: qa took" in printed  # Its one stored score was graded wrongly.
    then, now = (json.loads(Path(name, "results.json").read_text()) for name in ("evaluate", "evaluate-unfinished"))
    assert now["means"]["finetune"] == pytest.approx(then["means"]["finetune"], rel=1e-4)


def test_a_replacement_goes_on():
    assert "step 1/3" not in cli(*command("replacing"))
    assert_as_stored(Path("replacing"), "replaced")


def test_a_variant_whose_control_had_another_objective_gets_one_of_its_own():
    assert trained(cli(*command("distilled"))) == ["control-split"]
    pairs = json.loads(Path("distilled/report/results.json").read_text())["headline"]["pairs"]
    assert pairs == [["split", "control-split"], ["paper", "control"]]
    assert [last_step(Path("distilled", name))["recipe"]["kl_weight"] for _, name in pairs] == [0, 1]


@pytest.mark.parametrize("name", ["blanks", "migrated"])
def test_a_run_on_rows_that_were_misread_keeps_its_training_and_scores_none_of_them(name):
    folder = Path(f"{name}-unfinished")
    before = weights_in(folder / "model")
    printed = cli(*command(name, str(folder)))
    assert trained(printed) == ["control"] and "step 1/" not in printed and weights_in(folder / "model") == before
    results = json.loads((folder / "report/results.json").read_text())
    assert "another reading" in " ".join(results["notes"]) and "held_out" not in results["outcomes"]["source"]
    assert trained(cli(*command(name, str(folder)))) == []


def test_an_edit_is_not_taken_for_a_misreading():
    Path("questions.jsonl").write_text(Path("questions.jsonl").read_text().replace("shelf", "rack"))
    for name in ("finetune", "retrofit", "migrated"):
        assert "the data changed" in cli_error(*command(name, f"{name}-unfinished"))


@pytest.mark.parametrize("has_raw_data", [True, False])
def test_prepared_data_is_trained_on(has_raw_data, monkeypatch):
    if not has_raw_data:
        Path("book.txt").unlink()
    cli(*command("pretrain", "prepared"))
    assert_as_stored(Path("prepared/control"), "pretrain/control")
    monkeypatch.setattr(preparing, "build_corpus", None)
    assert trained(cli(*command("pretrain", "prepared"))) == []


def test_an_edit_since_the_data_was_prepared_is_noticed():
    text = Path("book.txt").read_text()
    Path("book.txt").write_text(text[:3000] + text[3000:].replace("key", "yek"))
    assert "the data changed" in cli_error(*command("pretrain", "prepared"))


@pytest.mark.parametrize("name", ["blanks", "pretrain"])
@pytest.mark.sweep
def test_a_migration_that_is_killed_at_any_point_can_be_done_again(name, monkeypatch):
    def move(path, target, real=shutil.move):
        if next(calls) == point:
            raise KeyboardInterrupt
        return real(path, target)

    cli(*command(name, str(shutil.copytree(f"{name}-unfinished", "whole"))))
    monkeypatch.setattr(shutil, "move", move)
    for point in range(14):
        calls, folder = count(), shutil.copytree(f"{name}-unfinished", f"killed-{point}")
        with suppress(AssertionError):
            cli(*command(name, folder))
        assert "step 1/" not in cli(*command(name, folder))
        assert weights_in(f"{folder}/control") == weights_in("whole/control"), point
