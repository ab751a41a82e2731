"""The models that are compared: their sizes, their FLOPs and their first weights."""

import json
import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

import diffattn
from diffattn.commands.random_start import initialized
from diffattn.core.families import MLP_WIDTHS
from diffattn.finetuning.sizing import flops_per_token, parameter_sizes
from diffattn.modeling_diff.diff_families import FAMILIES
from diffattn.modeling_diff.modeling_diff import INSTALLED
from diffattn.planning.pretrain.configs import SIZES, read_sizes
from diffattn.planning.pretrain.models import equal_models
from diffattn_settings.commands import Converting
from tests.support.configs import settings
from tests.support.processes import cli, cli_error
from tests.support.tiny import load, logits

ALL_ARMS = ["v2", "paper", "split", "shared", "grouped", "diffllama", "control"]


def arms(config, names, **changes):
    return equal_models(read_sizes(config, None)[0], {name: Converting(variant=name) for name in names}, changes)


def count(model):
    return sum(parameter_sizes(model).values())


@pytest.mark.slow
def test_all_arms_have_as_many_parameters_as_their_real_models_and_as_each_other():
    found = arms("3m", ALL_ARMS, vocab_size=512)
    real = {name: initialized(arm.config, 0).num_parameters() for name, arm in found.items()}
    assert real == {name: count(arm) for name, arm in found.items()}
    widths = {name: arm.config.intermediate_size for name, arm in found.items()}
    assert max(real.values()) < 1.01 * min(real.values())
    assert widths["paper"] == 512 < widths["v2"] < widths["control"]
    assert count(arms("3m", ["control"], vocab_size=512)["control"]) < 0.9 * real["control"]


@pytest.mark.parametrize("name", SIZES)
def test_a_size_has_about_the_parameters_that_its_name_says(name):
    named = float(name[:-1]) * {"m": 1e6, "b": 1e9}[name[-1]]
    vocabulary = 100_288 if named >= 830e6 else 8192
    found = count(arms(name, ["control"], vocab_size=vocabulary)["control"])
    assert found == pytest.approx(named, rel=0.17 if name == "3b" else 0.12)  # the paper's 3B has 3.48 billion


@pytest.mark.parametrize("name", ["v2", "paper", "control"])
def test_the_flops_are_those_that_torch_counts(configs, name):
    arm = arms(configs["large"], [name], vocab_size=64)[name]
    model, ids = initialized(arm.config, 0), torch.zeros(1, 48, dtype=torch.long)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(ids, use_cache=False).logits.sum().backward()
    # Eager attention computes the masked half too, so it costs what causal attention does at twice the length.
    assert 48 * flops_per_token(arm, 2 * 48) == pytest.approx(counter.get_total_flops(), rel=0.01)
    assert 48 * flops_per_token(arm, 48) < 0.95 * counter.get_total_flops()


def test_diffllama_costs_its_control_and_the_product_with_twice_the_values(configs):
    theirs, control = (flops_per_token(arm, 48) for arm in arms(configs["large"], ["diffllama", "control"]).values())
    assert theirs - control == pytest.approx(6 * 32 * 48 / 2, abs=6 * 96)  # to within one unit of the MLP


def test_the_groups_start_independent_and_lambda_as_the_authors_publish():
    found = arms("3m", ["paper", "v2"], vocab_size=64)
    paper, v2 = (initialized(found[name].config, 0) for name in ("paper", "v2"))
    for depth, layer in enumerate(paper.model.layers):
        attention = layer.self_attn
        for name in ("q_proj", "k_proj"):
            pair = torch.stack([getattr(owner, name).weight.flatten() for owner in (attention, attention.twin)])
            assert abs(torch.corrcoef(pair)[0, 1]) < 0.03 and pair[1].std().item() == pytest.approx(0.0456, rel=0.03)
        assert attention.diff_mix.lambda_init == pytest.approx(0.8 - 0.6 * math.exp(-0.3 * depth))
        assert torch.cat(list(attention.diff_mix.lambda_shift.parameters())).std().item() == pytest.approx(
            0.1, rel=0.25
        )
        assert attention.diff_mix.norm_blend == 1
    attention = v2.model.layers[0].self_attn
    assert attention.diff_mix.lambda_weight.std().item() == pytest.approx((3 * 192) ** -0.5, rel=0.1)
    assert (2 * attention.o_proj.weight).std().item() == pytest.approx(0.0456, rel=0.03)


def test_a_seed_gives_its_own_weights_and_leaves_the_callers_generator_alone(configs):
    config, state = arms(configs["small"], ["v2"], vocab_size=64)["v2"].config, torch.get_rng_state()
    first, again, other = (initialized(config, seed).lm_head.weight for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other) and torch.equal(state, torch.get_rng_state())


def test_a_config_brings_its_variant_and_its_tokenizer(zoo, tmp_path, out):
    found = diffattn.pretrain(zoo.converted("llama", "shared"), out, control=True, dry_run=True).results["arms"]
    assert [arm["arm"] for arm in found] == ["shared", "control"] and not out.exists()
    assert found[0]["parameters"] == load(zoo.converted("llama", "shared")).num_parameters()
    (config := tmp_path / "theirs.json").write_text(json.dumps({"model_type": "diffllama", "num_hidden_layers": 2}))
    printed = cli("pretrain", config, out, "--control", "--tokens", "1.5B", "--seeds", 2, "--dry-run")
    assert "diffllama" in printed and "control" in printed and "1.5B tokens" in printed


def test_no_width_of_a_coarse_model_matches(tmp_path, out):
    shape = {"hidden_size": 4, "intermediate_size": 1, "num_hidden_layers": 1, "num_attention_heads": 2}
    (config := tmp_path / "coarse.json").write_text(json.dumps({"model_type": "llama", **shape}))
    with pytest.raises(diffattn.SettingsError, match="within 1%"):
        arms(config, ["v2", "control"], vocab_size=4, pad_token_id=None, head_dim=4)


@pytest.mark.slow
@pytest.mark.families
@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.sweep] * (name not in ("gpt2", "qwen3_moe"))) for name in INSTALLED],
)
def test_every_family_pretrains_from_its_config(arguments, tmp_path, out, family):
    raw = AutoConfig.for_model(family, **settings(family)).to_dict()
    text = raw.get("text_config", raw)
    if any("expert" in key and value for key, value in text.items()):
        text |= {key: 512 for key in MLP_WIDTHS if key in text}  # so that a step of 8 is within 1%
    (config := tmp_path / "own.json").write_text(json.dumps(raw))
    command = arguments(out, "--control", "--max-steps", 2, config=config)
    if FAMILIES[family].images and (inner := text["model_type"]) not in FAMILIES:
        assert inner in cli_error(*command)
        return
    cli(*command)
    ours, control = load(out / "v2"), load(out / "control")
    assert ours.num_parameters() == pytest.approx(control.num_parameters(), rel=0.01)
    ids = torch.arange(20)[None]
    with diffattn.second_map(ours, 0):
        without = logits(ours, ids)
    assert logits(ours, ids).isfinite().all() and not torch.equal(logits(ours, ids), without)
