"""End to end on SmolLM2-135M-Instruct."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import diffattn
from diffattn.evaluation.settings import SAMPLE_TEXT
from tests.support.processes import run, run_python
from tests.support.tiny import edit_weights, load, logits
from tests.support.tolerances import SHIFTED, assert_differs, assert_same

pytestmark = pytest.mark.hub

SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The lighthouse keeper counted 1,024 steps.  Then, in 東京, she"
GREEDY = {"max_new_tokens": 20, "do_sample": False}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return diffattn.convert(SOURCE, tmp_path_factory.mktemp("real") / "converted").output


@pytest.fixture(scope="module")
def tuned(converted):
    settings = {"max_steps": 4, "batch_size": 1, "seq_len": 128, "held_out_examples": 3, "lr": 5e-4}
    return diffattn.finetune(converted, converted.with_name("tuned"), **settings)


@pytest.fixture(scope="module")
def ids():
    return AutoTokenizer.from_pretrained(SOURCE)(TEXT, return_tensors="pt").input_ids


def test_conversion_loses_nothing(converted, ids):
    assert AutoTokenizer.from_pretrained(converted)(TEXT).input_ids == ids[0].tolist()
    source = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    assert (logits(load(converted), ids) - logits(source, ids)).abs().max() < 1e-4
    source = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.bfloat16)
    assert torch.equal(load(converted, dtype=torch.bfloat16).generate(ids, **GREEDY), source.generate(ids, **GREEDY))
    card = ModelCard.load(converted / "README.md").data
    assert (card.license, card.base_model) == ("apache-2.0", SOURCE)


@pytest.mark.sweep
def test_fine_tuning_parts_the_groups_and_the_result_loads_anywhere(converted, tuned, ids, tmp_path):
    assert tuned.loss_after < tuned.loss_before
    assert [layer.distance > 0 for layer in diffattn.inspect(tuned.output).layers] == [True] * 30
    save_file({"ids": ids}, tmp_path / "ids.safetensors")
    code = """
        import sys, torch
        from peft import PeftModel
        from safetensors.torch import load_file, save_file
        from transformers import AutoModelForCausalLM
        ids = load_file("ids.safetensors")["ids"]
        options = {"trust_remote_code": True, "dtype": torch.float32}
        start, end = (AutoModelForCausalLM.from_pretrained(folder, **options) for folder in sys.argv[1:])
        found = {"start": start(ids).logits.detach(), "end": end(ids).logits.detach()}
        found["adapter"] = PeftModel.from_pretrained(start, sys.argv[2] + "/adapter")(ids).logits.detach()
        save_file(found, "logits.safetensors")
    """
    run_python(code, tmp_path, converted, tuned.output)
    found, expected = load_file(tmp_path / "logits.safetensors"), logits(load(tuned.output), ids)
    assert_same(found["start"], logits(load(converted), ids))
    assert_same(found["end"], expected)
    assert_same(found["adapter"], expected, SHIFTED)
    assert_differs(found["start"], expected)


@pytest.mark.parametrize("measure", ["perplexity.loss", "needles.easy"])
@pytest.mark.sweep
def test_a_model_broken_on_purpose_loses(converted, tmp_path, measure):
    broken = shutil.copytree(converted, tmp_path / "broken")
    edit_weights(broken, lambda tensors: [t.neg_() for name, t in tensors.items() if "twin.k_proj" in name])
    options = {"tasks": measure.split(".")[0], "lengths": [128], "samples": 3, "ablation": False, "batch_size": 4}
    (tmp_path / "text.txt").write_text(SAMPLE_TEXT.read_text()[:2000])
    options |= {"text": tmp_path / "text.txt"} if measure == "perplexity.loss" else {}
    results = diffattn.evaluate([SOURCE, broken], tmp_path / "out", **options).results
    assert results["comparisons"][0]["measures"][measure]["verdict"] == "worse"


@pytest.mark.sweep
def test_llama_cpp_runs_the_export(tuned, ids, tmp_path):
    converter = Path(os.environ.get("LLAMA_CPP_DIR", "")) / "convert_hf_to_gguf.py"
    if not (converter.is_file() and shutil.which("llama-completion") and shutil.which("llama-tokenize")):
        pytest.skip("needs llama.cpp's programs on PATH, and its repository in LLAMA_CPP_DIR")
    exported = diffattn.export(tuned.output, tmp_path / "exported", to="stock", dtype="float32").output
    run([sys.executable, converter, exported, "--outtype", "f32", "--outfile", "model.gguf"], tmp_path)
    prompt = ["-m", "model.gguf", "-p", TEXT]
    assert json.loads(run(["llama-tokenize", *prompt, "--ids", "--log-disable"], tmp_path)) == ids[0].tolist()
    exact = [
        "--temp",
        0,
        "-no-cnv",
        "--no-display-prompt",
        "-c",
        256,
        "-t",
        1,
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-fa",
        "off",
    ]
    text = run(["llama-completion", *prompt, "-n", 20, *exact], tmp_path)
    tokens = load(tuned.output).generate(ids, **GREEDY)[0, ids.shape[1] :]
    expected = AutoTokenizer.from_pretrained(SOURCE).decode(tokens, skip_special_tokens=True)
    assert len(expected) > 20
    assert text.replace("[end of text]", "").strip() == expected.strip()
