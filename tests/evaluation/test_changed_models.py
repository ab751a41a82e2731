"""Stored scores are never returned for a model that has changed."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model

from diffattn.weights import digests
from diffattn.weights.loaded import Loaded
from diffattn.weights.opening import open_model
from tests.support import tiny
from tests.support.processes import cli, cli_error, listing
from tests.support.runs import weights

pytestmark = pytest.mark.slow


def nudge(name):
    def change(tensors):
        values = tensors[name].view(-1)
        values[len(values) // 2] = values[len(values) // 2].nextafter(torch.tensor(torch.inf))

    return lambda folder: tiny.edit_weights(folder, change)


def swap_two_tokens(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"]["~"], model["vocab"]["^"] = model["vocab"]["^"], model["vocab"]["~"]
    tiny.edit_json(folder / "tokenizer.json", model=model)


def test_any_change_makes_evaluate_refuse(zoo, tmp_path, out):
    original, model = zoo.smallest_converted(), tmp_path / "model"
    command = ["evaluate", model, "--out", out, "--tasks", "outliers", "--lengths", 32, "--samples", 1]
    shutil.copytree(original, model)
    cli(*command)
    before = listing(out)
    for change in [
        *map(nudge, weights(original)),
        swap_two_tokens,
        lambda folder: (folder / "chat_template.jinja").write_text("Be brief. " + tiny.CHATML),
        lambda folder: (folder / "chat_template.jinja").unlink(),
        lambda folder: tiny.edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>"),
        lambda folder: tiny.edit_json(folder / "generation_config.json", eos_token_id=3),
        lambda folder: tiny.edit_json(folder / "config.json", rms_norm_eps=0.01),
    ]:
        change(model)
        assert "the models changed" in cli_error(*command)
        shutil.copytree(original, model, dirs_exist_ok=True)
    (model / "README.md").write_text("A card changes no score.")
    assert "took" not in cli(*command)
    assert listing(out) == before


def test_retrofit_measures_a_changed_model_again(zoo, out):
    command = ["retrofit", zoo.smallest(), out, "--max-steps", 1, "--tasks", "outliers", "--samples", 1]
    cli(*command, "--set", "held_out_examples=0")
    nudge("model.embed_tokens.weight")(out / "model")
    printed = cli(*command, "--set", "held_out_examples=0")
    assert "retrofit: outliers took" in printed and "source: outliers took" not in printed


@pytest.mark.parametrize("stored", ["in shards", "as a pickle"])
def test_a_fingerprint_does_not_depend_on_how_the_tensors_are_stored(source, tmp_path, monkeypatch, stored):
    monkeypatch.setattr(digests, "_CHUNK_BYTES", 1000)
    other = shutil.copytree(source, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    if stored == "in shards":
        tiny.load(source).save_pretrained(other, max_shard_size="100KB")
        shutil.copy(source / "config.json", other)
    else:
        torch.save(weights(source), other / "pytorch_model.bin")
    assert open_model(other).fingerprint == open_model(source).fingerprint
    nudge("model.layers.1.mlp.up_proj.weight")(source)
    assert open_model(other).fingerprint != open_model(source).fingerprint


def test_a_loaded_model_is_another_one_with_another_adapter(source):
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(tiny.load(source), config)
    model.add_adapter("other", config)
    first = Loaded.of(model).digest
    with model.disable_adapter():
        without = Loaded.of(model).digest
    assert Loaded.of(model).digest == first
    model.set_adapter("other")
    assert len({first, without, Loaded.of(model).digest}) == 3
