"""What users stored with an earlier release still opens. See tests/fixtures/README.md."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

import diffattn
from diffattn.evaluate.report import render_report
from diffattn.finetune.recipe import load_recipe
from tests.support.processes import ROOT, run_python
from tests.support.runs import last_step
from tests.support.tiny import load, logits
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
def test_a_training_checkpoint_resumes_with_its_recipe(expected, out, tmp_path, rate):
    shutil.copytree(STORE / "interrupted", out)
    before, _, after = (STORE / "recipe.yaml").read_text().partition("lr: 0.01\n")
    (tmp_path / "recipe.yaml").write_text(before + rate + after)
    options = {"data": STORE / "data.jsonl", "recipe": tmp_path / "recipe.yaml", "resume": True}
    diffattn.finetune(STORE / "split", out, **options)
    assert last_step(out)["steps"] == load_recipe(STORE / "recipe.yaml", {}).max_steps == 4
    assert_same(logits(load(out), expected["ids"]), expected["tuned"], STORED)


def test_results():
    results = json.loads((STORE / "results.json").read_text())
    assert results["comparisons"][0]["verdict"] in render_report(results)
