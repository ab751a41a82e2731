"""What only `grouped` does. The contract and the other tests of variants cover the rest."""

import pytest
import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import diffattn
from tests.support import tiny
from tests.support.processes import cli
from tests.support.tiny import load, logits
from tests.support.tolerances import assert_differs, assert_same


def test_a_noise_head_starts_as_the_mean_of_its_group_and_counts_for_nothing(zoo):
    attention = load(zoo.converted("llama", "grouped")).model.layers[1].self_attn
    for kind in ("weight", "bias"):
        heads = getattr(attention.q_proj, kind).split(16)
        assert_same(getattr(attention.twin.q_proj, kind), torch.cat([sum(heads[i : i + 3]) / 3 for i in (0, 3, 6)]))
    assert not attention.diff_mix.g.any()
    assert {layer.distance for layer in diffattn.inspect(zoo.converted("llama", "grouped")).layers} == {0}
    assert min(layer.distance for layer in diffattn.inspect(zoo.perturbed("llama", "grouped")).layers) > 0.1


def test_a_noise_head_reaches_only_its_own_group(zoo):
    model, heads = load(zoo.perturbed("llama", "grouped")), []
    attention = model.model.layers[0].self_attn
    attention.diff_mix.register_forward_hook(lambda module, args, output: heads.append(output))
    logits(model)
    attention.twin.q_proj.weight.data[16:32] *= -1
    logits(model)
    assert (heads[0] != heads[1]).any((0, 1, 3)).tolist() == [False] * 3 + [True] * 3 + [False] * 3


@pytest.mark.parametrize("family", ["llama", "phi3", "olmo2"])
def test_each_layer_makes_one_call_with_a_head_more_for_each_group(zoo, monkeypatch, family):
    calls, sdpa = [], ALL_ATTENTION_FUNCTIONS["sdpa"]

    def counted(module, q, k, *others, **options):
        calls.append((q.shape[1], k.shape[1]))
        return sdpa(module, q, k, *others, **options)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", counted)
    logits(load(zoo.perturbed(family, "grouped"), "sdpa"))
    assert calls == [(12, 3)] * 3


def test_with_one_head_to_a_group_it_points_to_shared(zoo, out):
    flags = [out, "--variant", "grouped", "--dry-run"]
    assert "--variant shared" in cli("convert", zoo.source("gpt_neox"), *flags)
    assert "--variant shared" not in cli("convert", zoo.source("llama"), *flags)


@pytest.mark.parametrize(
    ("family", "width", "layers", "heads"),
    [
        ("llama", 72, None, 12),
        ("llama", 90, "1", 18),  # its class needs a width that is a multiple of the heads
        ("qwen2", 90, None, 18),
        ("qwen3", 90, "0,2", 12),
        ("phi3", 144, None, 12),
        ("gemma2", 72, None, 12),
    ],
)
@pytest.mark.slow
def test_an_export_has_one_more_head_for_each_group_if_its_class_allows(tmp_path, out, family, width, layers, heads):
    source = tiny.save(tiny.random_model(family, hidden_size=width), tmp_path / "source")
    model = tiny.perturb(diffattn.convert(source, tmp_path / "model", variant="grouped", layers=layers).output)
    diffattn.export(model, out, to="stock")
    assert (load(out).config.num_attention_heads, load(out).config.num_key_value_heads) == (heads, 3)
    assert_same(logits(load(out)), logits(load(model)))
    assert_differs(logits(load(out)), logits(load(source)))
