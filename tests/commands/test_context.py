"""`retrofit --context-length`."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM

import diffattn
from diffattn.planning.context import with_context
from diffattn.weights.opening import open_model
from tests.support import tiny
from tests.support.tolerances import assert_differs, assert_same


@pytest.mark.slow
def test_all_arms_and_their_adapters_get_the_same_longer_context(zoo, out):
    before = open_model(zoo.smallest()).context
    options = {"max_steps": 1, "seq_len": 200, "held_out_examples": 0, "tasks": "perplexity", "ablation": False}
    diffattn.retrofit(zoo.smallest(), out, control=True, context_length=4 * before, lengths=[before + 9], **options)
    for name in ("source", "converted", "model", "control"):
        config = tiny.load(out / name).config
        assert config.max_position_embeddings == 4 * before
        assert (config.rope_parameters["rope_type"], config.rope_parameters["factor"]) == ("yarn", 4)
    assert_differs(tiny.logits(tiny.load(out / "source")), tiny.logits(tiny.load(zoo.smallest())))
    adapter = AutoPeftModelForCausalLM.from_pretrained(out / "control/adapter")
    assert_same(tiny.logits(adapter), tiny.logits(tiny.load(out / "control")))
    with pytest.raises(diffattn.SettingsError, match="the model changed"):
        diffattn.retrofit(zoo.smallest(), out, control=True, **options)


def test_a_scaling_of_the_models_own_is_raised_in_its_old_spelling_too(source):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 32
    tiny.edit_json(source / "config.json", rope_parameters=None, rope_scaling=scaling, rope_theta=5e5)
    model = open_model(source)
    assert with_context(model, 2 * model.context).config.rope_parameters == scaling | {"factor": 16, "rope_theta": 5e5}


def test_sliding_layers_keep_their_positions(zoo):
    model = open_model(zoo.source("gemma3_text"))
    extended = with_context(model, 2 * model.context)
    rope = extended.config.rope_parameters
    assert rope["sliding_attention"] == model.config.rope_parameters["sliding_attention"]
    assert rope["full_attention"]["factor"] == 2 * model.config.rope_parameters["full_attention"].get("factor", 1)
    buffers = [dict(one.layout.model.named_buffers()) for one in (model, extended)]
    assert any(not torch.equal(buffers[0][name], buffers[1][name]) for name in buffers[0] if "inv_freq" in name)


@pytest.mark.parametrize(("family", "length", "message"), [("gpt2", 10**5, "has none"), ("llama", 16, "already")])
def test_what_cannot_be_extended_is_refused(zoo, family, length, message):
    with pytest.raises(diffattn.SettingsError, match=message):
        with_context(open_model(zoo.source(family)), length)
