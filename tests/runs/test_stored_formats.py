"""What users stored with an earlier release still opens. See tests/fixtures/README.md."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file

import diffattn
from diffattn.data.overlap import Marks
from diffattn.evaluation.report import render_report
from diffattn.finetuning.recipe import read_request
from tests.support.processes import ROOT, cli, cli_error, listing, run_python
from tests.support.runs import changed, last_step, weights
from tests.support.tiny import edit_weights, load, logits
from tests.support.tolerances import STORED, assert_differs, assert_same

STORE = ROOT / "tests/fixtures/format-1"
MODELS = ["split", "shared", "v2", "paper"]


@pytest.fixture(scope="module")
def expected():
    return load_file(STORE / "logits.safetensors")


@pytest.mark.parametrize("name", MODELS)
def test_models(expected, name):
    assert_same(logits(load(STORE / name), expected["ids"]), expected[name], STORED)
    assert diffattn.inspect(STORE / name).variant == name


@pytest.mark.slow
def test_their_own_modeling_files_run_on_todays_transformers(tmp_path):
    code = """
        import sys, torch
        from safetensors.torch import load_file
        from transformers import AutoModelForCausalLM
        expected = load_file(sys.argv[1] + "/logits.safetensors")
        for name in sys.argv[2:]:
            model = AutoModelForCausalLM.from_pretrained(f"{sys.argv[1]}/{name}", trust_remote_code=True)
            torch.testing.assert_close(model(expected["ids"]).logits, expected[name], atol=1e-4, rtol=1e-4)
    """
    run_python(code, tmp_path, STORE, *MODELS)


def test_an_adapter(expected):
    model = PeftModel.from_pretrained(load(STORE / "split"), STORE / "adapter")
    assert_same(logits(model, expected["ids"]), expected["tuned"], STORED)
    assert_differs(expected["split"], expected["tuned"])


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the run was stored with a CPU's settings")
@pytest.mark.parametrize("rate", ["lr: 0.01\n", ""], ids=["given", "left to the default"])
@pytest.mark.slow
def test_a_training_checkpoint_resumes_with_its_recipe(expected, out, tmp_path, rate):
    shutil.copytree(STORE / "interrupted", out)
    before, _, after = (STORE / "recipe.yaml").read_text().partition("lr: 0.01\n")
    (tmp_path / "recipe.yaml").write_text(before + rate + after)
    options = {"data": STORE / "data.jsonl", "recipe": tmp_path / "recipe.yaml", "resume": True}
    diffattn.finetune(STORE / "split", out, **options)
    assert last_step(out)["steps"] == read_request(STORE / "recipe.yaml", {}).recipe.max_steps == 4
    assert_same(logits(load(out), expected["ids"]), expected["tuned"], STORED)


def test_results():
    results = json.loads((STORE / "results.json").read_text())
    assert results["comparisons"][0]["verdict"] in render_report(results)


RUNS = ROOT / "tests/fixtures/format-1-runs"
RETROFIT = [
    *("--control", "--data", "data", "--max-steps", 2, "--seq-len", 64, "--lora-rank", 2, "--set", "save_every=1"),
    *("--set", "keep_checkpoints=1", "--tasks", "perplexity", "--lengths", 128, "--samples", 1),
]
EVALUATE = ["evaluate", "source", "--lengths", 512, "--samples", 1, "--distractors", 1]


@pytest.fixture
def runs(tmp_path, monkeypatch):
    if torch.accelerator.is_available():
        pytest.skip("the runs were stored with a CPU's settings")
    monkeypatch.chdir(shutil.copytree(RUNS, tmp_path / "runs"))
    for path in Path("source").iterdir():
        os.utime(path, (0, 0))  # older than the runs, as it was when they were stored


@pytest.mark.slow
def test_a_retrofit_goes_on_with_the_data_that_it_began_with(runs):
    before = listing(Path("lora/model"))
    printed = cli("retrofit", "source", "lora", *RETROFIT, "--set", "lora_targets=attention")
    assert "any test split included" in printed and "step 1/2" not in printed and "step 2/2" in printed
    assert before["model.safetensors"] == listing(Path("lora/model"))["model.safetensors"]
    for name, expected in load_file("lora-control.safetensors").items():
        assert_same(weights(Path("lora/control"))[name], expected, STORED)
    assert changed(Path("lora/control"), Path("source"))
    assert not Path("lora/control/checkpoints/checkpoint-1").exists()


@pytest.mark.slow
def test_a_stored_loss_that_included_training_rows_is_marked(runs, monkeypatch):
    monkeypatch.setattr(Marks, "are_in", lambda self, found: True)
    printed = cli("retrofit", "source", "lora", *RETROFIT[:-6], "--set", "lora_targets=attention", "--tasks", "icl")
    assert "measured during training, and too low: 2 of its examples overlap" in printed
    assert "still includes the overlap" in Path("lora/model/README.md").read_text()


@pytest.mark.slow
def test_a_control_of_another_recipe_is_trained_again(runs):
    printed = cli("retrofit", "source", "attention", *RETROFIT, "--recipe", "attention")
    assert "trained again" in printed and "Training the model" not in printed
    assert last_step(Path("attention/control"))["recipe"]["trains"] == "attention"


@pytest.mark.slow
def test_overwrite_tells_a_users_file_from_those_of_an_earlier_release(runs):
    Path("lora/model/checkpoints/checkpoint-2/mine.txt").write_text("mine")
    assert "unfinished run" in cli("retrofit", "source", "lora", *RETROFIT, "--max-steps", 1, "--overwrite")
    assert list(listing(Path("lora/model/checkpoints/checkpoint-2"))) == ["mine.txt"]


@pytest.mark.slow
def test_an_evaluation_goes_on_and_from_then_on_sees_every_change(runs):
    command = [*EVALUATE, "--out", "evaluation", "--tasks", "perplexity,needles,qa"]
    assert re.findall(r"(\w+) took", cli(*command)) == ["qa"]
    edit_weights(Path("source"), lambda tensors: tensors["model.embed_tokens.weight"][200, 7].add_(1))
    assert "the models changed" in cli_error(*command)


@pytest.mark.parametrize("edited", [False, True])
def test_a_report_is_measured_again_only_if_its_model_was_touched(runs, edited):
    if edited:
        edit_weights(Path("source"), lambda tensors: tensors["model.embed_tokens.weight"][200, 7].add_(1))
    printed = cli(*EVALUATE, "--out", "report", "--tasks", "perplexity,qa")
    assert re.findall(r"(\w+) took", printed) == ["perplexity", "qa"] * edited
    assert ("only file times show" in Path("report/report.html").read_text()) != edited


def test_a_recorded_recipe_opens_though_it_spells_out_settings_that_its_run_did_not_use(runs):
    recipe = last_step(Path("attention/model"))["recipe"]
    assert (recipe["trains"], recipe["lora_rank"]) == ("attention", 2)
    Path("again.yaml").write_text(yaml.safe_dump(recipe))
    for options in ({"recipe": "again.yaml"}, recipe):
        found = diffattn.finetune("source", "out", data="data", dry_run=True, **options).recipe
        later = {"sync_each_batch": False, "attn_implementation": "packed_sdpa", "token_rows": [], "adam_beta2": 0.999}
        assert found == recipe | later | {"pack_len": recipe["seq_len"]}


@pytest.mark.slow
def test_runs_of_format_2_go_on(runs):
    shutil.copytree(ROOT / "tests/fixtures/format-2", "later")
    assert re.findall(r"(\w+) took", cli(*EVALUATE, "--out", "later/evaluation", "--tasks", "perplexity,qa")) == ["qa"]
    printed = cli("retrofit", "source", "later/lora", *RETROFIT, "--set", "lora_targets=attention")
    assert "Training the model" not in printed and "step 1/2" not in printed and "step 2/2" in printed
