"""The three stages in a row."""

import json
import shutil

import pytest

from diffattn.checkpoint.output import Output
from tests.support.processes import cli, cli_error, cli_killed, listing
from tests.support.runs import last_step

FLAGS = [
    *("--control", "--max-steps", 4, "--seq-len", 200, "--lr", 0.003, "--set", "save_every=1"),
    *("--set", "held_out_examples=8", "--tasks", "perplexity,quantization", "--samples", 1),
]


def outcome(folder):
    """All that does not depend on the clock."""
    results = json.loads((folder / "report/results.json").read_text())
    files = [
        (folder / stage / name).read_bytes()
        for stage in ("model", "control")
        for name in ("model.safetensors", "README.md")
    ]
    return results["outcomes"], results["comparisons"], files


@pytest.fixture(scope="module")
def unbroken(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrofit") / "out"
    return folder, cli("retrofit", zoo.source("llama"), folder, *FLAGS)


def test_the_control_is_matched_and_held_out_data_leads(unbroken):
    folder, printed = unbroken
    model, control = last_step(folder / "model"), last_step(folder / "control")
    assert control["trained_parameters"] == pytest.approx(model["trained_parameters"], rel=0.002)
    assert (control["recipe"], control["data"]) == (model["recipe"], model["data"])
    results = json.loads((folder / "report/results.json").read_text())
    pairs = [(comparison["model"], comparison["against"]) for comparison in results["comparisons"]]
    assert pairs[:2] == [("retrofit", "control"), ("retrofit", "source")]
    assert next(iter(results["comparisons"][0]["measures"])) == "held_out.loss"
    held_out = [results["means"][name]["held_out.loss"] for name in ("source", "retrofit", "control")]
    assert held_out == pytest.approx([model["loss_before"], model["loss_after"], control["loss_after"]], rel=1e-4)
    assert "λ by layer" in printed and "retrofit against control" in printed


KILLS = [
    "converted.diffattn-tmp/model.safetensors",
    "model/checkpoints/.partial/checkpoint-3/trainer_state",
    "model.diffattn-tmp/config.json",
    "control/checkpoints/.partial/checkpoint-2/trainer_state",
    "report/checkpoints/1-quantization",
    "report.diffattn-tmp/report.html",
    "model/.partial",
]


def test_killed_in_each_stage_and_rerun_it_gives_the_unbroken_result(zoo, unbroken, out):
    arguments = ["retrofit", zoo.source("llama"), out, *FLAGS]
    for name in KILLS:
        cli_killed(name, *arguments)
    printed = cli(*arguments)
    assert "tokens/s" not in printed and " took " not in printed
    assert outcome(out) == outcome(unbroken[0])
    assert not list(out.parent.rglob(".*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--variant", "shared"], "`variant` was 'split' and is now 'shared'"),
        (["--lr", 0.1], "`lr`"),
    ],
)
def test_a_rerun_with_other_settings_says_so(zoo, unbroken, flags, message):
    before = listing(unbroken[0])
    assert message in cli_error("retrofit", zoo.source("llama"), unbroken[0], *FLAGS, *flags)
    assert listing(unbroken[0]) == before


def test_a_run_goes_on_at_its_own_rate_whatever_the_default(zoo, unbroken, out):
    shutil.copytree(unbroken[0], out)
    shutil.rmtree(out / "control")
    cli("retrofit", zoo.source("llama"), out, *(flag for flag in FLAGS if flag not in ("--lr", 0.003)))
    assert last_step(out / "control")["recipe"]["lr"] == 0.003
    assert outcome(out) == outcome(unbroken[0])


def test_other_evaluation_settings_redo_only_the_report(zoo, unbroken, out):
    shutil.copytree(unbroken[0], out)
    printed = cli("retrofit", zoo.source("llama"), out, *FLAGS, "--tasks", "outliers")
    assert "Evaluating again from the start: `tasks` was" in printed and "tokens/s" not in printed
    assert outcome(out)[0]["retrofit"].keys() == {"held_out", "outliers"}
    assert "loss on text" not in (out / "model/README.md").read_text()


def test_overwrite_mixes_nothing_and_keeps_the_users_files(zoo, unbroken, out):
    cli("retrofit", zoo.source("llama"), out, *FLAGS, "--variant", "v2", "--recipe", "second-map", "--max-steps", 2)
    assert last_step(out / "control")["recipe"]["lr"] == 1e-3  # LoRA's default, whatever the other recipe has
    (out / "model/mine.txt").write_text("mine")
    cli("retrofit", zoo.source("llama"), out, *FLAGS[1:], "--overwrite")
    assert (out / "model/model.safetensors").read_bytes() == (unbroken[0] / "model/model.safetensors").read_bytes()
    assert (out / "model/mine.txt").exists() and not (out / "control").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--layers", 7], "--layers"),
        (["--data", "absent.jsonl"], "absent.jsonl"),
        (["--recipe", "temperature"], "control for plain models"),
        (["--tasks", "speed"], "no task"),
        (["--lengths", 999], "context"),
        (["--private"], "--push-to-hub"),
    ],
)
def test_all_input_is_checked_before_the_first_stage(zoo, out, flags, message):
    assert message in cli_error("retrofit", zoo.source("llama"), out, *FLAGS, *flags)
    assert not list(out.parent.iterdir())


def test_the_space_for_all_stages_is_checked_first(zoo, unbroken, out, monkeypatch):
    used = sum(map(len, listing(unbroken[0]).values()))
    monkeypatch.setattr(Output, "free_bytes", lambda self: used - 1)
    assert "Free some space" in cli_error("retrofit", zoo.source("llama"), out, *FLAGS)
    assert not list(out.parent.iterdir())
