"""`convert_model`. test_families.py compares it with the command for every family."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel

import diffattn
from diffattn.modeling_diff.diff_mix import GainMix
from diffattn.weights.loading import four_bit_options
from tests.support.runs import changed
from tests.support.tiny import load, logits
from tests.support.tolerances import EXACT, assert_differs, assert_same


def move_twins(model):
    for name, parameter in model.named_parameters():
        if ".twin." in name:
            parameter.data *= 1.5


def test_it_keeps_the_dtype_and_takes_the_commands_settings(zoo):
    model = load(zoo.source("llama"), dtype=torch.bfloat16)
    expected, config = logits(model), model.config
    diffattn.convert_model(model, layers="0,2", lambda_init=0.8)
    assert_same(logits(model), expected, EXACT)
    added = {name: p.dtype for name, p in model.named_parameters() if ".twin." in name or ".diff_mix." in name}
    assert all(dtype == (torch.bfloat16 if ".twin." in name else torch.float32) for name, dtype in added.items())
    assert [(layer.layer, round(layer.lambda_mean, 3)) for layer in diffattn.inspect(model).layers] == [
        (0, 0.8),
        (2, 0.8),
    ]
    assert config.model_type == "llama"  # another model may share it
    move_twins(model)
    assert_differs(logits(model), expected)
    for again in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(logits(again), logits(model), EXACT)


def test_it_keeps_a_device_map_that_offloads(zoo, tmp_path, out):
    model = load(zoo.source("llama"), device_map="auto", max_memory={"cpu": 500_000}, offload_folder=tmp_path / "disk")
    placed, whole = dict(model.hf_device_map), diffattn.convert_model(load(zoo.source("llama")))
    assert diffattn.convert_model(model).hf_device_map == placed and "disk" in placed.values()
    model.save_pretrained(out)
    assert not changed(out, zoo.converted())
    move_twins(model), move_twins(whole)
    assert_same(logits(model), logits(whole))
    assert_differs(logits(model), logits(load(out)))


@pytest.mark.slow
def test_what_it_cannot_convert_is_refused_and_left_as_it_was(zoo):
    source = zoo.source("llama")
    faults = {
        "quantized": load(source, device_map="cpu", **four_bit_options(torch.float32)),
        "merge_and_unload": get_peft_model(load(source), LoraConfig()),
        "already converted": load(zoo.converted()),
        "Give a causal": AutoModel.from_pretrained(source),
        "use `convert`": source,
    }
    for message, model in faults.items():
        with pytest.raises(diffattn.CheckpointError, match=message):
            diffattn.convert_model(model)
    with pytest.raises(diffattn.SettingsError, match="--layers"):
        diffattn.convert_model(model := load(source), layers=[7])
    assert type(model).__name__ == "LlamaForCausalLM"


def test_it_verifies_itself(zoo, monkeypatch):
    monkeypatch.setattr(GainMix, "combine", lambda mix, x, o1, o2: 1.1 * o1)
    with pytest.raises(diffattn.VerificationError):
        diffattn.convert_model(load(zoo.source("llama")))
