"""`attention_maps` and `second_map`."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from peft import LoraConfig, get_peft_model

import diffattn
from diffattn.evaluation.maps import probe
from diffattn.modeling_diff.diff_families import FAMILIES
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.modeling_diff.modeling_diff import INSTALLED
from tests.support import tiny
from tests.support.processes import cli, cli_error
from tests.support.reference import naive
from tests.support.runs import changed
from tests.support.shapes import Shapes
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import EXACT, assert_differs, assert_same

OTHERS = [
    ("gemma2", "split"),
    ("gpt2", "shared"),
    ("gpt_oss", "shared"),
    ("gemma4_text", "v2"),
    ("llama4_text", "split"),
]


def assert_maps_are_the_references(model):
    expected = {}
    logits(naive(model, expected))
    found = diffattn.attention_maps(model, token_ids())
    assert list(found) == list(expected)
    for layer, maps in found.items():
        assert_same(maps.signed, torch.stack(expected[layer], 1), 1e-4)
        assert_differs(maps.first, maps.second)


@pytest.mark.parametrize(("name", "kind"), [*(("llama", variant) for variant in VARIANTS), *OTHERS])
def test_the_maps_are_the_references(zoo, monkeypatch, name, kind):
    monkeypatch.setattr(probe, "BLOCK", 4)
    assert_maps_are_the_references(load(zoo.perturbed(name, kind)))


@pytest.mark.sweep
@pytest.mark.families
@pytest.mark.parametrize("name", [name for name in INSTALLED if not FAMILIES[name].reads_mask])
def test_the_maps_of_every_family(zoo, name):
    assert_maps_are_the_references(load(zoo.perturbed(name, "shared")))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_signed_map_times_v_is_the_heads_output(zoo, variant):
    model, seen = load(zoo.perturbed("llama", variant)), {}
    attention = model.model.layers[1].self_attn
    if variant == "paper":
        attention.diff_mix.norm_blend.zero_()  # the norm acts on the output, and no map can show it
    maps = diffattn.attention_maps(model, token_ids(), layers=1)[1]
    attention.v_proj.register_forward_hook(lambda module, args, v: seen.update(v=v, x=args[0]))
    attention.o_proj.register_forward_pre_hook(lambda module, args: seen.update(heads=args[0]))
    logits(model)
    v = seen["v"].unflatten(2, (attention.heads.groups, -1)).transpose(1, 2)
    v = v.repeat_interleave(attention.num_key_value_groups, 1)
    assert_same((maps.signed @ v).transpose(1, 2).flatten(2), seen["heads"])
    assert_differs((maps.first @ v).transpose(1, 2).flatten(2), seen["heads"])
    assert_same(maps.lambdas.transpose(1, 2), attention.diff_mix.lam(seen["x"]).expand(2, 14, len(v[0])))


def test_any_backend_a_plain_model_an_adapter_and_a_choice(zoo):
    model, ids = load(zoo.perturbed(), "eager").train(), token_ids()
    whole = diffattn.attention_maps(load(zoo.perturbed(), "sdpa"), ids)
    adapted = get_peft_model(model, LoraConfig(modules_to_save=["diff_mix"]))
    part = diffattn.attention_maps(adapted, ids[0].tolist(), layers=[-1], queries=[-1, 3])
    assert list(part) == [2] and model.training and model.config._attn_implementation == "eager"
    assert_same(part[2].signed, whole[2].signed[:1, :, [13, 3]])
    plain = load(zoo.source("llama"), "eager")
    found = diffattn.attention_maps(plain, ids)[1]
    assert found.second is None is found.lambdas
    assert_same(found.signed, plain(ids, output_attentions=True).attentions[1])
    for wrong in (
        {"layers": [3]},
        {"queries": [14]},
        {"queries": "last"},
        {"input_ids": "text"},
        {"input_ids": [10**6]},
    ):
        with pytest.raises(diffattn.SettingsError, match=next(iter(wrong))):
            diffattn.attention_maps(plain, **{"input_ids": ids} | wrong)


def test_a_few_queries_take_linear_memory(zoo):
    def largest_tensor(length):
        with Shapes() as shapes:
            diffattn.attention_maps(model, token_ids(1, length), queries=[0, -1])
        return max(shape.numel() for shape in shapes.seen)

    model = load(zoo.smallest_converted())
    assert largest_tensor(1024) == 2 * largest_tensor(512)


@pytest.fixture(scope="module")
def pair(zoo, tmp_path_factory):
    """A `paper` model, and the same as Transformers' `diffllama`."""
    root = tmp_path_factory.mktemp("diffllama")
    source = tiny.save(tiny.random_model("llama", max_position_embeddings=1024), root / "source")
    ours = tiny.perturb(diffattn.convert(source, root / "ours", variant="paper").output, blend=1)
    return ours, diffattn.export(ours, root / "theirs", to="diffllama").output


@pytest.mark.parametrize("scale", [0, 0.5, 2])
def test_the_second_map_is_scaled_within_the_block(pair, scale):
    models = ours, theirs = list(map(load, pair))
    before = [logits(model) for model in models]
    maps = diffattn.attention_maps(ours, token_ids(), layers=0)[0]
    with pytest.raises(ZeroDivisionError), diffattn.second_map(ours, scale), diffattn.second_map(theirs, scale):
        assert_differs(logits(ours), before[0])
        assert_same(logits(theirs), logits(ours), 1e-4)
        found = [diffattn.attention_maps(model, token_ids(), layers=0)[0].signed for model in models]
        _ = 1 / 0
    lam = maps.lambdas[..., None]
    assert_same(found[1], maps.first - lam * torch.lerp(maps.first, maps.second, scale))
    assert_same(found[0], found[1] / (1 - lam))
    for model, expected in zip(models, before, strict=True):
        assert_same(logits(model), expected, EXACT)


def test_a_plain_model_has_no_second_map_to_scale(zoo):
    with (
        pytest.raises(diffattn.SettingsError, match="no second map"),
        diffattn.second_map(load(zoo.source("llama")), 0),
    ):
        pass


@pytest.mark.slow
@pytest.mark.sweep
def test_the_commands_take_transformers_own_diffllama(pair, tmp_path, out):
    ours, theirs = map(diffattn.inspect, pair)
    assert theirs.variant == "diffllama" and all(layer.distance > 0 for layer in theirs.layers)
    assert [layer.lambda_mean for layer in theirs.layers] == pytest.approx([layer.lambda_mean for layer in ours.layers])
    for recipe in ("lora", "attention"):
        tuned = diffattn.finetune(
            pair[1], tmp_path / recipe, recipe=recipe, max_steps=3, seq_len=200, lr=3e-3, held_out_examples=4
        )
        assert tuned.loss_after < tuned.loss_before and type(load(tuned.output)) is type(load(pair[1]))
    assert any("lambda_q1" in name for name in changed(tuned.output, pair[1]))
    results = diffattn.evaluate(tuned.output, out, lengths=[512], samples=1, distractors=[1]).results
    assert all(outcome["scores"] for outcome in results["outcomes"]["attention"].values())
    assert len(results["outcomes"]["attention"]) == 7 and "attention, second map off" in results["means"]
    assert "view.html" in cli("view", pair[1], "--text", "One two.", "--out", tmp_path / "view")
    assert "differential already" in cli_error("convert", pair[1], tmp_path / "again")


def test_a_loaded_model_is_observed_without_a_request_to_the_hub(zoo, hub, monkeypatch):
    requests = []
    monkeypatch.setattr(hub, "fault_for", requests.append)
    model = load(zoo.smallest_converted())
    model.name_or_path = "acme/secret-plan"
    diffattn.attention_maps(model, token_ids())
    diffattn.inspect(model)
    assert requests == []
    with pytest.raises(diffattn.CheckpointError):
        diffattn.inspect("acme/secret-plan")
    assert requests


def test_other_threads_neither_notice_the_probe_nor_keep_it_on(zoo):
    model, ids, mask = load(zoo.perturbed()), token_ids(), torch.ones(2, 14, dtype=torch.long)
    mask[0, :5] = 0  # which the probe would ignore
    expected_logits, expected_maps = logits(model, attention_mask=mask), diffattn.attention_maps(model, ids)
    meanwhile = []

    def in_the_middle(module, args):
        hook.remove()
        meanwhile.append(threads.submit(logits, model, attention_mask=mask).result())
        meanwhile.append(threads.submit(diffattn.attention_maps, model, ids))
        wait(meanwhile[1:], timeout=0.2)

    with ThreadPoolExecutor(1) as threads:
        hook = model.model.layers[1].register_forward_pre_hook(in_the_middle)
        found = diffattn.attention_maps(model, ids)
    assert_same(meanwhile[0], expected_logits)
    assert_differs(logits(model), expected_logits)
    for maps in (found, meanwhile[1].result()):
        assert_same(maps[2].signed, expected_maps[2].signed)
    assert model.config._attn_implementation == "sdpa" and type(model.config) is type(load(zoo.perturbed()).config)
