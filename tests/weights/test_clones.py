"""Rounding a tuned model to 16 bits costs a head with a twin no more than a plain one."""

import shutil

import pytest
import torch

import diffattn
from diffattn.weights import trained
from diffattn.weights.clones import clones, ready_for_rounding
from diffattn.weights.opening import open_model
from diffattn.weights.projections import first_group, load_mix, second_group
from tests.support import tiny
from tests.support.tolerances import assert_same

ROWS = [{"prompt": f"{n}?", "completion": f"{n}!"} for n in range(9)]


def effective(folder, name, dtype):
    """W1 + g·(W1 − W2), from weights that are rounded to `dtype`."""
    model = open_model(folder)
    first, second = first_group(model.tensors, model.layout, 0)[name], second_group(model, 0)[name]
    g = load_mix(model.tensors, model.layout, 0).g[0]
    return torch.lerp(first.load().to(dtype).float(), second.load().to(dtype).float(), -g)


@pytest.mark.parametrize(("family", "start"), [("llama", 0.5), ("gpt2", 0.5), ("gpt_neox", 0.8)])
@pytest.mark.slow
def test_a_pair_rounds_as_well_as_one_matrix(tmp_path, monkeypatch, family, start):
    source = tiny.save(tiny.random_model(family).bfloat16(), tmp_path / "source")
    converted = diffattn.convert(source, tmp_path / "converted", lambda_init=start, verify=False).output

    def tune(name, **settings):
        short = {"max_steps": 2, "seq_len": 48, "held_out_examples": 0, "lr": 3e-3, "lambda_lr": 1e-9}
        return diffattn.finetune(converted, tmp_path / name, data=ROWS, **short | settings).output

    together, in_bf16 = tune("together"), tune("in-bf16", precision="bf16")
    monkeypatch.setattr(trained, "ready_for_rounding", lambda changed, *_: changed)
    apart = tune("apart")
    for name in ("q_proj.weight", "k_proj.weight"):
        exact = effective(apart, name, torch.float32)
        assert_same(effective(together, name, torch.float32), exact)
        plain_error = (exact.bfloat16() - exact).norm()
        assert (effective(together, name, torch.bfloat16) - exact).norm() < 1.15 * plain_error
        assert (effective(apart, name, torch.bfloat16) - exact).norm() > 2 * plain_error
    assert second_group(open_model(in_bf16), 0)["q_proj.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("variant", "name", "value"), [("split", "g", -1.05), ("split", "g", 60.0), ("paper", "q1", 0.3)]
)
def test_an_extreme_lambda_shifts_no_weight_far(zoo, out, variant, name, value):
    def change(tensors):
        for key, tensor in tensors.items():
            if key.endswith((f".{name}", f".{name.replace('q', 'k')}")):
                tensor.fill_(value)
            elif ".twin." in key:
                tensor *= 1.01

    tiny.edit_weights(shutil.copytree(zoo.converted("llama", variant), out), change)
    model = open_model(out)
    found = list(clones(model.tensors, model.layout))
    assert len(found) == 6 and found[0].g[0] == pytest.approx(9 if variant == "paper" else value)
    for key, tensor in ready_for_rounding(model.tensors, found, torch.bfloat16).items():
        assert_same(tensor.load(), model.tensors[key].load(), 0.02)
