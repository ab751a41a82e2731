"""Releases in FP8 and in 4 bits."""

import json
import shutil

import peft
import pytest
import torch

import diffattn
from diffattn.weights.opening import open_model
from tests.support import tiny
from tests.support.processes import cli_error
from tests.support.quantizing import quantize
from tests.support.releases import FP8, INT4
from tests.support.tiny import load, logits
from tests.support.tolerances import EXACT, assert_differs, assert_same

SMALL_BLOCKS = FP8 | {"weight_block_size": [16, 32]}  # the last of a row is cut short


@pytest.fixture
def release(zoo, tmp_path):
    def make(settings, family="qwen3_moe"):
        plain = shutil.copytree(zoo.source(family), tmp_path / "plain")
        return plain, quantize(plain, tmp_path / "release", settings)

    return make


@pytest.mark.parametrize("settings", [SMALL_BLOCKS, INT4], ids=["fp8", "int4"])
def test_it_converts_to_the_values_that_it_stands_for(zoo, release, out, settings):
    plain, folder = release(settings)
    summary = diffattn.convert(folder, out).summary
    assert_same(logits(load(out)), logits(load(plain)), EXACT)
    assert_differs(logits(load(out)), logits(load(zoo.source("qwen3_moe"))), 1e-3)
    assert "quantization_config" not in (out / "config.json").read_text()
    assert summary.parameters == load(out).num_parameters()


def test_transformers_reads_the_same_values(tmp_path):
    plain = tiny.save(tiny.random_model("qwen3", hidden_size=64, num_attention_heads=6).bfloat16(), tmp_path / "plain")
    folder = quantize(plain, tmp_path / "release", FP8 | {"weight_block_size": [16, 32], "dequantize": True})
    ours = open_model(folder).from_pretrained(dtype=torch.bfloat16)
    assert_same(logits(ours), logits(load(folder, dtype=torch.bfloat16)), EXACT)


@pytest.mark.slow
def test_an_adapter_merges_into_it(release, tmp_path):
    plain, folder = release(SMALL_BLOCKS, "llama")
    adapted = peft.get_peft_model(load(plain), peft.LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    assert_same(logits(open_model(tmp_path / "adapter", base=folder).from_pretrained()), logits(adapted))
    assert_differs(logits(adapted), logits(load(plain)))


def test_what_cannot_be_expanded_for_certain_is_refused(release, out):
    _, folder = release(SMALL_BLOCKS, "llama")
    tiny.edit_json(folder / "config.json", quantization_config=FP8)
    assert "does not fit its shape" in cli_error("convert", folder, out)
    asymmetric = json.loads(json.dumps(INT4).replace("true", "false"))
    for settings in (asymmetric, INT4 | {"transform_config": {"a": 1}}, {"quant_method": "gptq"}):
        tiny.edit_json(folder / "config.json", quantization_config=settings)
        assert "is quantized" in cli_error("convert", folder, out)
    tiny.edit_json(folder / "config.json", quantization_config=SMALL_BLOCKS)
    tiny.edit_weights(folder, lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.weight_scale_inv"))
    assert "up_proj.weight is torch.float8_e4m3fn" in cli_error("convert", folder, out) and not out.exists()
