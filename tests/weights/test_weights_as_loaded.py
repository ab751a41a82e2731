"""Every command works on the weights that `from_pretrained` gives, and says so when they are not numbers."""

import json
import shutil

import pytest
import torch

import diffattn
from tests.support import tiny
from tests.support.processes import cli, cli_error
from tests.support.runs import weights
from tests.support.tiny import load, logits
from tests.support.tolerances import STORED, assert_differs, assert_same

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
ROWS = [{"prompt": f"Box {n}?", "completion": f"Shelf {n}."} for n in range(4)]


@pytest.mark.slow
def test_a_head_of_its_own_is_kept_though_the_config_says_tied(tmp_path):
    source = tiny.with_untrained_end(tmp_path / "source", tie_word_embeddings=False)  # so that LoRA trains its rows
    model = load(source)
    tiny.edit_json(source / "config.json", tie_word_embeddings=True)
    expected = logits(load(source))

    converted = diffattn.convert(source, tmp_path / "converted").output
    made = [converted, diffattn.export(converted, tmp_path / "exported", to="stock").output]
    unmoved = {"data": ROWS, "max_steps": 1, "held_out_examples": 0, "lr": 1e-9}
    made += [diffattn.finetune(source, tmp_path / name, recipe=name, **unmoved).output for name in ("lora", "full")]
    for folder in made:
        assert_same(logits(load(folder)), expected, STORED, folder.name)
        assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"] is False
    assert diffattn.inspect(source).parameters == model.num_parameters()
    moved = logits(load(tiny.perturb(converted)))
    assert_same(logits(load(diffattn.export(converted, tmp_path / "moved", to="stock").output)), moved, STORED)
    assert_differs(moved, expected)

    tiny.edit_weights(source, lambda tensors: tensors[HEAD].copy_(tensors[EMBEDDING]))
    assert_differs(logits(load(source)), expected)
    assert diffattn.inspect(source).parameters == model.num_parameters() - weights(source)[HEAD].numel()


@pytest.mark.parametrize(
    "name", ["model.layers.0.self_attn.twin.q_proj.weight", "model.layers.0.self_attn.diff_mix.gain", EMBEDDING]
)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_weights_that_are_not_finite_are_named(zoo, tmp_path, out, name, value):
    model = shutil.copytree(zoo.smallest_converted(), tmp_path / "model")
    cli("inspect", model)
    tiny.edit_weights(model, lambda tensors: tensors[name].view(-1)[-1:].fill_(value))
    assert name in cli_error("inspect", model)
    assert name in cli_error("view", model, "--text", "a b c", "--out", out) and not out.exists()
    with pytest.raises(diffattn.CheckpointError, match="NaN"):
        diffattn.inspect(load(model))
