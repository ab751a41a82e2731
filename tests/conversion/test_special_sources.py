"""What only some families have: packed experts, layers without attention, and a processor."""

import json
import shutil

import pytest
import torch
from transformers import Mxfp4Config

import diffattn
from tests.support import tiny
from tests.support.processes import cli_error
from tests.support.runs import changed, weights
from tests.support.tiny import load, logits
from tests.support.tolerances import assert_differs, assert_same

pytestmark = pytest.mark.slow


def test_mxfp4_experts_are_copied_untouched_through_conversion_and_training(tmp_path, out):
    source = tiny.save(tiny.random_model("gpt_oss", hidden_size=64), tmp_path / "source")

    def pack(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)

    def unpacked_logits(folder):
        return logits(load(folder, quantization_config=Mxfp4Config(dequantize=True)).float())

    tiny.edit_weights(source, pack)
    tiny.edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    diffattn.convert(source, out)
    assert_same(unpacked_logits(out), unpacked_logits(source))
    rows = [{"prompt": f"{n}?", "completion": f"{n}!"} for n in range(9)]
    result = diffattn.finetune(out, tmp_path / "tuned", data=rows, max_steps=2, seq_len=48, lr=0.02)
    assert result.loss_after != result.loss_before and not [n for n in changed(result.output, out) if "experts" in n]
    assert_differs(unpacked_logits(result.output), unpacked_logits(source))
    packed = {name: tensor for name, tensor in weights(source).items() if tensor.dtype == torch.uint8}
    assert packed and all(torch.equal(weights(result.output)[name], tensor) for name, tensor in packed.items())
    assert "MXFP4" in cli_error("finetune", out, tmp_path / "full", "--recipe", "full")


def test_layers_of_a_hybrid_count_all_layers_and_must_include_attention(zoo, out):
    assert "Those are [0, 2]" in cli_error("convert", zoo.source("lfm2"), out, "--layers", "1")
    assert diffattn.convert(zoo.source("lfm2"), out, layers="1-2").summary.differential_layers == [2]


def test_a_wrapper_keeps_its_processor_and_its_card_names_its_auto_class(zoo, tmp_path, out):
    source = shutil.copytree(zoo.source("gemma3"), tmp_path / "source")
    names = ("preprocessor_config.json", "processor_config.json", "chat_template.json")
    for name in names:
        (source / name).write_text(json.dumps({"chat_template": "", "file": name}))
    diffattn.convert(source, out, verify=False)
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in names)
    assert "model = AutoModelForImageTextToText.from_pretrained" in (out / "README.md").read_text()
