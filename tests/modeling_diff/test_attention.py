"""Head layout, RoPE, chosen layers and settings."""

import json

import pytest
import torch
import transformers

import diffattn
from diffattn.modeling_diff.diff_mix import VARIANTS
from tests.support import tiny
from tests.support.configs import rope
from tests.support.reference import naive
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import EXACT, GRADIENT, assert_differs, assert_same

SHORT = {"original_max_position_embeddings": 32}
SCALINGS = {
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT},
    "yarn": {"factor": 8.0, **SHORT},
    "longrope": {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "factor": 8.0, **SHORT},
    "default": {},
}


@pytest.mark.parametrize("old_spelling", [False, True])
@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.slow
def test_every_rope_type_survives_at_long_positions(source, out, kind, old_spelling):
    config = json.loads((source / "config.json").read_text())
    del config["rope_parameters"]
    scaling = {"rope_type": kind, **SCALINGS[kind]}
    old = {"rope_theta": 70.0, "rope_scaling": None if kind == "default" else scaling}
    (source / "config.json").write_text(
        json.dumps(config | (old if old_spelling else rope(rope_theta=70.0, **scaling)))
    )
    diffattn.convert(source, out, verify=False)
    ids = token_ids(1, 300)
    expected = logits(load(source), ids)
    assert_same(logits(load(out), ids), expected)
    assert_differs(logits(load(out, **rope(rope_theta=10000.0)), ids), expected)
    model = load(tiny.perturb(out))
    assert_same(logits(model, ids), logits(naive(model), ids))


@pytest.mark.parametrize(("heads", "groups"), [(1, 1), (3, 3), (3, 1), (4, 2)])
@pytest.mark.parametrize("variant", ["split", "shared"])
def test_any_head_count(tmp_path, out, variant, heads, groups):
    tiny.random_model("llama", num_attention_heads=heads, num_key_value_heads=groups).save_pretrained(tmp_path / "in")
    diffattn.convert(tmp_path / "in", out, variant=variant)
    model = load(tiny.perturb(out))
    assert_same(logits(model), logits(naive(model)))


@pytest.mark.parametrize(
    ("variant", "projection"),
    [("split", "k_proj"), ("split", "twin.k_proj"), ("split", "v_proj"), ("shared", "k_proj")],
)
def test_a_kv_head_reaches_only_its_own_group(zoo, variant, projection):
    model, heads = load(zoo.perturbed("llama", variant)), []
    attention = model.model.layers[0].self_attn
    attention.diff_mix.register_forward_hook(lambda module, args, output: heads.append(output))
    logits(model)
    attention.get_submodule(projection).weight.data[16:32] *= -1
    logits(model)
    assert (heads[0] != heads[1]).any((0, 1, 3)).tolist() == [False] * 3 + [True] * 3 + [False] * 3


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_other_layers_stay_plain(zoo, out, variant):
    diffattn.convert(zoo.source("llama"), out, variant=variant, layers="0,2")
    model = load(tiny.perturb(out))
    assert type(model.model.layers[1].self_attn) is transformers.models.llama.modeling_llama.LlamaAttention
    assert_same(logits(model), logits(naive(model)))
    options = {"max_new_tokens": 6, "do_sample": False}
    expected = model.generate(token_ids(), use_cache=False, **options)
    assert torch.equal(model.generate(token_ids(), cache_implementation="static", **options), expected)


@pytest.mark.parametrize(
    ("variant", "setting", "expected"),
    [
        ("split", None, [0.5] * 3),
        ("shared", "0.9", [0.9] * 3),
        ("split", "paper", [0.2, 0.35551, 0.47071]),
        ("paper", None, [0.2, 0.35551, 0.47071]),
        ("paper", 0.995, [0.995] * 3),
    ],
)
def test_lambda_starts_where_it_was_asked_to(zoo, out, variant, setting, expected):
    assert diffattn.convert(zoo.source("llama"), out, variant=variant, lambda_init=setting).logit_difference < 1e-4
    assert [layer.lambda_mean for layer in diffattn.inspect(out).layers] == pytest.approx(expected, abs=1e-5)


def test_the_paper_variant_stays_finite_when_lambda_reaches_one(zoo):
    model = load(zoo.perturbed("llama", "paper"))
    mix = model.model.layers[0].self_attn.diff_mix
    mix.lambda_init += 1 - mix.lam().item()
    assert logits(model).isfinite().all()


@pytest.mark.parametrize("variant", VARIANTS)
def test_gradient_checkpointing_changes_no_gradient(zoo, variant):
    plain, checkpointed = (load(zoo.perturbed("llama", variant)).train() for _ in range(2))
    checkpointed.gradient_checkpointing_enable()
    calls = []
    checkpointed.model.layers[0].self_attn.register_forward_pre_hook(lambda *args: calls.append(1))
    for model in (plain, checkpointed):
        model(token_ids(), labels=token_ids()).loss.backward()
    assert len(calls) == 2
    for (name, found), expected in zip(checkpointed.named_parameters(), plain.parameters(), strict=True):
        assert_same(found.grad, expected.grad, GRADIENT, name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_lambda_and_gain_stay_fp32_in_a_bf16_model(zoo, variant):
    exact, small = (
        load(zoo.perturbed("llama", variant), dtype=d).state_dict() for d in (torch.float32, torch.bfloat16)
    )
    for name, tensor in small.items():
        assert tensor.ndim > 0
        assert tensor.dtype == (torch.float32 if ".diff_mix." in name else torch.bfloat16), name
        if ".diff_mix." in name:
            assert_same(tensor, exact[name], EXACT)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("diff_variant", "other"),
        ("diff_variant", ["split"]),
        ("diff_layers", [3]),
        ("diff_layers", []),
        ("diff_layers", [1, 1]),
        ("diff_layers", "0-2"),
        ("diff_lambda_init", 0.0),
        ("diff_lambda_init", 1),
        ("diff_lambda_init", float("nan")),
        ("diff_lambda_init", "high"),
        ("diff_format_version", 2),
        ("num_key_value_heads", 2),
    ],
)
def test_an_impossible_setting_is_refused_by_name(zoo, field, value):
    with pytest.raises(ValueError, match=f"`{field}`"):
        diffattn.DiffAttnLlamaConfig(**tiny.settings("llama") | {field: value})
    with pytest.raises(ValueError, match=f"`{field}`"):
        load(zoo.converted(), **{field: value})


def test_v2_takes_no_starting_lambda():
    with pytest.raises(ValueError, match="`diff_lambda_init`"):
        diffattn.DiffAttnLlamaConfig(diff_variant="v2", diff_lambda_init=0.5)


def test_a_gain_too_small_for_bf16_still_acts(zoo):
    mix = load(zoo.converted(), dtype=torch.bfloat16).model.layers[0].self_attn.diff_mix
    heads = torch.randn(1, 500, 9, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    mix.gain.data.fill_(1.0035)
    assert mix.gain.bfloat16().eq(1).all()
    assert (mix(None, heads, heads) / heads).float().mean() > 1.002
