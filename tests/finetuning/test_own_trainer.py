"""`equal_steps` and `matched_lora` give a user's own trainer the fair comparison of `finetune`."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification, BitsAndBytesConfig, Trainer, TrainingArguments

import diffattn
from diffattn.finetuning.equal_steps import step_factors
from diffattn.weights.opening import open_model
from tests.support.tiny import load, token_ids

pytestmark = pytest.mark.slow

LORA = LoraConfig(target_modules="all-linear", modules_to_save=["diff_mix"], r=4, lora_alpha=12, lora_dropout=0.1)


def twins_step(model, train):
    """The largest change of a twin's queries. Adam's first step has the size of its rate."""
    weights = [
        p for name, p in model.named_parameters() if "twin.q_proj" in name and p.requires_grad and "_A." not in name
    ]
    before = weights[0].detach().clone()
    train(model)
    return (weights[0] - before).abs().max().item()


def by_hand(hooked, model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    if hooked:
        diffattn.equal_steps(model, optimizer)
    model(token_ids(), labels=token_ids()).loss.backward()
    optimizer.step()


@pytest.mark.parametrize("how", ["whole", "in memory", "adapter", "named adapter"])
def test_any_optimizer_takes_a_third_of_the_step(zoo, how):
    def model():
        if how == "in memory":
            return diffattn.convert_model(load(zoo.source("llama")))
        own = load(zoo.converted())
        return (
            own if how == "whole" else get_peft_model(own, copy.deepcopy(LORA), "mine" if "named" in how else "default")
        )

    steps = [twins_step(model(), lambda own, hooked=hooked: by_hand(hooked, own)) for hooked in (False, True)]
    assert steps == pytest.approx([0.03, 0.01], rel=0.01)


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2", "phi3", "qwen3_moe"])
@pytest.mark.filterwarnings("ignore")
def test_a_loaded_model_has_the_factors_of_its_files(zoo, family):
    lora = LoraConfig(target_modules="all-linear", modules_to_save=["diff_mix"])
    model = get_peft_model(load(zoo.converted(family)), lora).get_base_model()
    found, expected = step_factors(model), step_factors(model, open_model(zoo.converted(family)))
    assert found.keys() == expected.keys() and all(torch.equal(found[name], expected[name]) for name in found)
    assert min(factor.min() for factor in found.values()) == pytest.approx(1 / 3)


@pytest.mark.filterwarnings("ignore")
def test_the_backbone_under_another_head_is_slowed_too(zoo):
    for auto in (AutoModel, AutoModelForSequenceClassification):
        assert len(step_factors(auto.from_pretrained(zoo.converted()))) == len(step_factors(load(zoo.converted()))) > 0


def test_the_callback_counts_once_however_often_it_trains_and_spares_a_plain_model(zoo, out):
    def train(model):
        arguments = TrainingArguments(out, max_steps=1, learning_rate=0.03, use_cpu=True, save_strategy="no")
        rows = [{"input_ids": ids, "labels": ids} for ids in token_ids()]
        Trainer(model, arguments, train_dataset=rows, callbacks=[callback]).train()

    callback, model = diffattn.EqualSteps(), load(zoo.converted())
    assert twins_step(model, train) == pytest.approx(0.01, rel=0.01)
    assert twins_step(model, train) == pytest.approx(0.01, rel=0.05)
    train(load(zoo.source("llama")))


def test_a_quantized_model_has_the_factors_of_its_files(zoo):
    pytest.importorskip("bitsandbytes")
    loadings = ({}, {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"})
    models = (get_peft_model(load(zoo.converted(), **own), copy.deepcopy(LORA)).get_base_model() for own in loadings)
    plain, quantized = map(step_factors, models)
    assert plain.keys() == quantized.keys() and len(plain) == 12


def test_a_matched_control_trains_as_many_parameters_with_the_same_alpha(zoo, out):
    source, tuned = zoo.source("llama"), get_peft_model(load(zoo.converted()), copy.deepcopy(LORA))
    tuned.save_pretrained(out)
    wanted = tuned.get_nb_trainable_parameters()[0]
    for config in (diffattn.matched_lora(source, out), diffattn.matched_lora(load(source), tuned)):
        assert (config.lora_alpha, config.lora_dropout) == (12, 0.1) and set(config.alpha_pattern.values()) <= {12}
        assert get_peft_model(load(source), config).get_nb_trainable_parameters()[0] == pytest.approx(wanted, rel=0.01)
    assert (
        get_peft_model(load(source), LoraConfig(target_modules="all-linear", r=4)).get_nb_trainable_parameters()[0]
        < 0.9 * wanted
    )


def test_the_control_of_a_finetune_is_the_one_that_match_trains(zoo, out):
    options = {"data": [{"text": f"Row {n}."} for n in range(9)], "max_steps": 1, "seq_len": 32}
    tuned = diffattn.finetune(zoo.smallest_converted(), out / "tuned", lora_rank=3, **options).output
    diffattn.finetune(zoo.smallest(), out / "control", match=tuned, **options)
    stored, config = (
        json.loads((out / "control/adapter/adapter_config.json").read_text()),
        diffattn.matched_lora(zoo.smallest(), tuned),
    )
    assert all(stored[key] == getattr(config, key) for key in ("r", "lora_alpha", "rank_pattern", "alpha_pattern"))
