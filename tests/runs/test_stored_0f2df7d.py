"""What users stored with 0f2df7d opens, and its runs go on. See tests/fixtures/README.md."""

import json
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from diffattn.planning.scoring import choose_tasks
from diffattn.runs.output import Output
from diffattn.weights.opening import open_model
from diffattn_settings.commands import Evaluating
from tests.support.processes import ROOT, cli, cli_error, listing
from tests.support.runs import last_step
from tests.support.tiny import load, logits
from tests.support.tolerances import STORED, assert_differs, assert_same

pytestmark = pytest.mark.skipif(torch.accelerator.is_available(), reason="the runs were stored with a CPU's settings")


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/fixtures/0f2df7d.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)


def command(name, folder):
    return json.loads(Path("commands.json").read_text())[name].replace("OUT", folder).split()


def assert_as_stored(model, name):
    expected = load_file("logits.safetensors")
    assert_same(logits(model, expected["ids"]), expected[name], STORED)
    other = "pretrain/v2" if name == "pretrain/control" else "source"
    assert_differs(logits(load(Path(other)), expected["ids"]), expected[name], 10 * STORED)


def test_models_and_an_adapter():
    for name in ("split", "shared", "v2", "paper"):
        assert_as_stored(load(Path(name)), name)
    assert_as_stored(PeftModel.from_pretrained(load(Path("split")), "adapter"), "finetune")


@pytest.mark.parametrize(("name", "model"), [("finetune", "."), ("retrofit", "control"), ("pretrain", "control")])
@pytest.mark.slow
def test_an_unfinished_run_ends_where_it_would_have(name, model):
    printed = cli(*command(name, f"{name}-unfinished"))
    assert "step 1/3" not in printed and "step 3/3" in printed and "other tokens" not in printed
    assert_as_stored(load(Path(f"{name}-unfinished", model)), str(Path(name, model)))


@pytest.mark.slow
def test_an_unfinished_run_keeps_the_rates_that_it_began_with():
    assert "`equal_steps` was False" in cli_error(
        *command("finetune", "finetune-unfinished"), "--set", "equal_steps=true"
    )
    for folder in ("finetune-unfinished", "fresh"):
        cli(*command("finetune", folder))
    assert not last_step(Path("finetune-unfinished"))["recipe"]["equal_steps"]
    assert last_step(Path("fresh"))["recipe"]["equal_steps"]


@pytest.mark.slow
def test_prepared_data_is_trained_on():
    assert "prepared already" in cli(*command("pretrain", "prepared"))
    assert_as_stored(load(Path("prepared/control")), "pretrain/control")


@pytest.mark.slow
def test_a_run_whose_data_is_now_read_differently_keeps_its_training_and_says_so():
    before = Path("thinking-unfinished/model/model.safetensors").read_bytes()
    printed = cli(*command("thinking", "thinking-unfinished"))
    assert "other tokens" in printed and "step 1/3" not in printed and printed.count("step 3/3  loss") == 1
    assert Path("thinking-unfinished/model/model.safetensors").read_bytes() == before
    assert "another reading of its data" in Path("thinking-unfinished/report/report.html").read_text()
    assert (
        "held_out" not in json.loads(Path("thinking-unfinished/report/results.json").read_text())["outcomes"]["source"]
    )
    assert "step 3/3" not in cli(*command("thinking", "thinking-unfinished"))
    Path("questions.jsonl").write_text(Path("questions.jsonl").read_text().replace("shelf", "rack"))
    assert "the data changed" in cli_error(*command("thinking", "thinking-unfinished"))


@pytest.mark.slow
def test_an_evaluation_goes_on():
    printed = cli(*command("evaluate", "evaluate-unfinished"))
    assert "source: qa took" in printed  # Its one stored score was graded wrongly.
    then, now = (json.loads(Path(name, "results.json").read_text()) for name in ("evaluate", "evaluate-unfinished"))
    assert now["means"]["finetune"] == pytest.approx(then["means"]["finetune"], rel=1e-4)


@pytest.mark.parametrize(("name", "report"), [("evaluate", "evaluate"), ("retrofit", "retrofit/report")])
@pytest.mark.slow
def test_results_open_and_a_rerun_takes_the_rows_out_of_them(name, report):
    old = json.loads(Path(report, "results.json").read_text())
    question = old["questions"][0]["question"]
    measured = re.findall(r"(.+): (\w+) took", cli(*command(name, name)))
    asked_again = "qa"  # since its grading was wrong
    assert all(arm.endswith("collapsed") or task == asked_again for arm, task in measured)
    kept = {key: mean for key, mean in old["means"]["source"].items() if not key.startswith(asked_again)}
    assert kept and kept.items() <= json.loads(Path(report, "results.json").read_text())["means"]["source"].items()
    holders = {path.name for path in Path(report).glob("*.*") if question in path.read_text(encoding="utf-8")}
    assert holders == {"answers.html", "answers.csv"}


def test_overlap_with_its_questions_about_pages_is_not_claimed_to_be_checked():
    Path("pages").mkdir()
    Path("pages/a.md").write_text("Box 1 is on shelf 7.")
    Path("asked.jsonl").write_text(json.dumps({"question": "Where?", "answer": "shelf 7", "page": "a"}))
    for options, is_checked in (
        ({"qa": "asked.jsonl", "documents": "pages"}, False),
        ({"qa": "questions.jsonl"}, True),
    ):
        notes = choose_tasks([open_model("finetune")], Evaluating(tasks="qa", **options)).notes
        assert ("was not checked" not in " ".join(notes)) == is_checked


@pytest.mark.parametrize(("name", "model"), [("finetune", "."), ("retrofit", "control"), ("pretrain", "control")])
@pytest.mark.slow
def test_a_finished_run_stays_done_and_overwrite_leaves_nothing_of_it(name, model):
    assert "tokens/s" not in cli(*command(name, name))
    assert_as_stored(load(Path(name, model)), str(Path(name, model)))
    assert "`warmup` was" in cli_error(*command(name, name), "--set", "warmup=0.5")
    for folder in (name, "fresh"):
        cli(*command(name, folder), "--max-steps", 1, "--overwrite")
    newer_code = {"converted/diff_adapters.py", "converted/diff_tools.py"}  # The conversion is not obsolete, and stays.
    assert listing(Path(name)).keys() == listing(Path("fresh")).keys() - newer_code


@pytest.mark.slow
def test_a_replacement_inside_the_checkpoints_goes_on():
    cli("convert", "source", "out")
    Path("out/checkpoints").mkdir()
    shutil.move("finetune-unfinished", "out/checkpoints/replacement")
    assert "step 1/3" not in cli(*command("finetune", "out"), "--overwrite")
    assert_as_stored(load(Path("out")), "finetune")
    assert not [*Path().glob("out.*"), *Path("out").rglob("replacement")]


@pytest.mark.parametrize("name", ["finetune", "evaluate", "retrofit", "pretrain"])
def test_a_migration_that_is_killed_at_any_point_can_be_done_again(name, monkeypatch):
    def migrated(folder):
        with Output.at(folder, overwrite=True).locked():
            return listing(Path(folder))

    def move(path, target, real=shutil.move):
        if next(calls) == point:
            raise KeyboardInterrupt
        return real(path, target)

    expected = migrated(shutil.copytree(f"{name}-unfinished", "whole"))
    assert expected != listing(Path(f"{name}-unfinished"))
    monkeypatch.setattr(shutil, "move", move)
    for point in range(8):
        calls = count()
        with suppress(KeyboardInterrupt):
            migrated(shutil.copytree(f"{name}-unfinished", str(point)))
        assert migrated(str(point)) == expected, point


@pytest.mark.slow
def test_a_command_that_has_overwrite_in_it_keeps_its_training_on_data_that_is_read_differently():
    printed = cli(*command("thinking", "thinking-unfinished"), "--overwrite")
    assert "other tokens" in printed and "step 1/3" not in printed and "discarded" not in printed


def test_a_finished_model_is_not_passed_off_as_trained_on_edited_data():
    Path("questions.jsonl").write_text(Path("questions.jsonl").read_text().replace("shelf", "rack"))
    assert "the data changed" in cli_error(*command("finetune", "finetune"))
