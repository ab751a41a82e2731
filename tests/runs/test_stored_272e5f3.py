"""What users stored with 272e5f3 opens, and its runs go on. See tests/fixtures/README.md."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import PeftModel
from safetensors.torch import load_file

import diffattn
from diffattn.planning.requests import read_request
from tests.support.processes import ROOT, cli, cli_error, listing, run_python
from tests.support.runs import changed, last_step, weights
from tests.support.tiny import edit_weights, load, logits
from tests.support.tolerances import STORED, assert_differs, assert_same

STORE = Path("../format-1")
MODELS = ["split", "shared", "v2", "paper"]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/fixtures/272e5f3.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path / "format-1-runs")


@pytest.fixture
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
    run_python(code, tmp_path, STORE.resolve(), *MODELS)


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
    options = {"data": STORE / "data.jsonl", "recipe": tmp_path / "recipe.yaml"}
    diffattn.finetune(STORE / "split", out, **options)
    assert last_step(out)["steps"] == read_request(STORE / "recipe.yaml", {}).recipe.max_steps == 4
    assert_same(logits(load(out), expected["ids"]), expected["tuned"], STORED)


def test_a_program_that_reads_its_results_finds_the_same_keys_today():
    results = json.loads((STORE / "results.json").read_text())
    today = diffattn.evaluate(["source", "lora/model"], "again", tasks="perplexity", lengths=[16], samples=1)
    assert results.keys() <= today.results.keys()
    assert results["comparisons"][0].keys() == today.results["comparisons"][0].keys()


RETROFIT = [
    *("--control", "--data", "data", "--max-steps", 2, "--seq-len", 64, "--lora-rank", 2, "--set", "save_every=1"),
    *("--set", "keep_checkpoints=1", "--tasks", "perplexity", "--lengths", 128, "--samples", 1),
]
EVALUATE = ["evaluate", "source", "--lengths", 512, "--samples", 1, "--distractors", 1]


@pytest.fixture
def runs():
    if torch.accelerator.is_available():
        pytest.skip("the runs were stored with a CPU's settings")


def on_the_data_as_it_was_read():
    """That release read a folder's test split too."""
    Path("data/test.jsonl").rename("data/a.jsonl")
    Path("data/train.jsonl").rename("data/b.jsonl")


@pytest.mark.slow
def test_a_retrofit_ends_where_it_would_have(runs):
    on_the_data_as_it_was_read()
    printed = cli("retrofit", "source", "lora", *RETROFIT, "--set", "lora_targets=attention")
    assert "other tokens" not in printed and "step 1/2" not in printed and "step 2/2" in printed
    for name, expected in load_file("lora-control.safetensors").items():
        assert_same(weights(Path("lora/control"))[name], expected, STORED)
    assert changed(Path("lora/control"), Path("source"))
    assert not Path("lora/control/checkpoints/checkpoint-1").exists()


@pytest.mark.slow
def test_a_retrofit_keeps_its_training_on_data_that_is_read_differently(runs):
    before = listing(Path("lora/model"))["model.safetensors"]
    command = ["retrofit", "source", "lora", *RETROFIT, "--set", "lora_targets=attention"]
    printed = cli(*command)
    assert "other tokens" in printed and "step 1/2" not in printed and "step 2/2" in printed
    assert "held-out loss" not in printed and before == listing(Path("lora/model"))["model.safetensors"]
    assert "tokens/s" not in cli(*command)


def test_another_model_is_refused_and_the_run_still_goes_on_with_its_own(runs):
    edit_weights(shutil.copytree("source", Path("other")), lambda tensors: tensors["model.norm.weight"].add_(1))
    flags = ["lora", *RETROFIT, "--set", "lora_targets=attention"]
    assert "the model changed" in cli_error("retrofit", "other", *flags)
    assert "step 1/2" not in cli("retrofit", "source", *flags)


@pytest.mark.slow
def test_a_control_of_another_recipe_is_set_aside_and_trained_again(runs):
    before = listing(Path("attention/control"))
    printed = cli("retrofit", "source", "attention", *RETROFIT, "--recipe", "attention")
    assert "trained again" in printed and "Training model," not in printed
    assert last_step(Path("attention/control"))["recipe"]["trains"] == "attention"
    assert listing(Path("attention/control-lora")) == before


@pytest.mark.slow
def test_a_run_that_was_to_replace_a_result_goes_on_and_is_not_taken_for_it(expected, runs, out):
    shutil.copytree("lora/model", out, ignore=shutil.ignore_patterns("checkpoints"))
    shutil.copytree(STORE / "interrupted", out, dirs_exist_ok=True)
    flags = ["--data", STORE / "data.jsonl", "--recipe", STORE / "recipe.yaml", "--overwrite"]
    assert "step 1/4" not in cli("finetune", STORE / "split", out, *flags)
    assert_same(logits(load(out), expected["ids"]), expected["tuned"], STORED)


@pytest.mark.slow
def test_overwrite_tells_a_users_file_from_those_of_an_earlier_release(runs):
    Path("lora/model/checkpoints/checkpoint-2/mine.txt").write_text("mine")
    assert "unfinished run" in cli("retrofit", "source", "lora", *RETROFIT, "--max-steps", 1, "--overwrite")
    assert list(listing(Path("lora/model/checkpoints/checkpoint-2"))) == ["mine.txt"]


@pytest.mark.slow
def test_an_evaluation_goes_on_and_from_then_on_sees_every_change(runs):
    command = [*EVALUATE, "--out", "evaluation", "--tasks", "perplexity,needles,qa"]
    assert re.findall(r"(\w+) took", cli(*command)) == ["perplexity", "needles", "qa"]
    assert "took" not in cli(*command)
    edit_weights(Path("source"), lambda tensors: tensors["model.embed_tokens.weight"][200, 7].add_(1))
    assert "the models changed" in cli_error(*command)


def test_a_report_is_measured_again_by_its_own_command(runs):
    before = json.loads(Path("report/results.json").read_text())["means"]["source"]
    cli(*EVALUATE, "--out", "report", "--tasks", "perplexity,qa")
    after = json.loads(Path("report/results.json").read_text())["means"]["source"]
    assert after["perplexity.loss"] == pytest.approx(before["perplexity.loss"], abs=1e-4)


def test_a_recorded_recipe_opens_though_it_spells_out_settings_that_its_run_did_not_use(runs):
    recipe = last_step(Path("attention/model"))["recipe"]
    assert (recipe["trains"], recipe["lora_rank"]) == ("attention", 2)
    Path("again.yaml").write_text(yaml.safe_dump(recipe))
    found = diffattn.finetune("source", "out", data="data", dry_run=True, recipe="again.yaml").recipe
    later = {"equal_steps": True, "sync_each_batch": False, "attn_implementation": "packed_sdpa", "token_rows": []}
    assert found == recipe | later | {"adam_beta2": 0.999, "data_workers": None, "pack_len": recipe["seq_len"]}
    assert diffattn.finetune("source", "out", data="data", dry_run=True, **found).recipe == found


@pytest.mark.slow
def test_other_data_cannot_be_told_from_misread_data_and_gets_a_warning(runs, out):
    shutil.copytree(STORE / "interrupted", out)
    Path("other.jsonl").write_text((STORE / "data.jsonl").read_text() * 2)
    command = ["finetune", STORE / "split", out, "--recipe", STORE / "recipe.yaml", "--data"]
    assert "other tokens" in cli(*command, "other.jsonl")
    assert "the data changed" in cli_error(*command, STORE / "data.jsonl")
