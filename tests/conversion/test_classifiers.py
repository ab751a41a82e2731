"""Classifiers and reward models convert exactly, and get a verdict by their own scores."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, FalconConfig, FalconForCausalLM

import diffattn
from tests.support import tiny
from tests.support.processes import cli_error
from tests.support.tiny import logits
from tests.support.tolerances import assert_differs, assert_same

pytestmark = pytest.mark.slow

LABELS = {0: "post", 1: "Bill", 2: "fix"}
TICKETS = [{"prompt": f"{'ab ' * n}{n * 37}", "completion": ("post", "bill", "fix")[n % 3]} for n in range(12)]
PAIRS = [{"prompt": f"Say {n}.", "chosen": f"It is {n}.", "rejected": f"No, {n * 7}!"} for n in range(12)]
load = AutoModelForSequenceClassification.from_pretrained


def classifier(zoo, folder, family="llama", **options):
    torch.manual_seed(0)
    model = load(zoo.source(family), **{"pad_token_id": 0} | options)
    model.score.weight.data.normal_()
    return tiny.save(model, folder)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "qwen3_moe"])
def test_it_converts_exactly_and_is_inspected_and_exported(zoo, out, family):
    source = classifier(zoo, out / "source", family, num_labels=2)
    converted = diffattn.convert(source, out / "converted").output
    assert_same(logits(load(converted)), logits(load(source)))
    assert_same(logits(diffattn.convert_model(load(source))), logits(load(source)))
    assert "AutoModelForSequenceClassification" in (converted / "README.md").read_text()
    tiny.perturb(converted)
    assert_differs(logits(load(converted)), logits(load(source)))
    assert all(layer.distance > 0 for layer in diffattn.inspect(converted).layers)
    if family != "gpt2":
        exported = load(diffattn.export(converted, out / "exported", to="stock").output)
        assert exported.config.architectures == [type(exported).__name__] and "Diff" not in type(exported).__name__
        assert_same(logits(exported), logits(load(converted)), 1e-4)


def arms(source, out):
    return {"control": source, "retrofit": tiny.perturb(diffattn.convert(source, out / "converted").output)}


def test_a_classifier_is_judged_by_its_own_labels(zoo, out):
    models = arms(classifier(zoo, out / "source", id2label=LABELS), out)
    result = diffattn.evaluate(models, out / "report", test=TICKETS)
    assert set(result.to_pandas().measure) == {"test.choice"}
    for arm, folder in models.items():
        texts = (torch.tensor([tiny.tokenizer()(row["prompt"]).input_ids]) for row in TICKETS)
        expected = [LABELS[logits(load(folder), ids).argmax().item()].lower() for ids in texts]
        assert [row["replies"][arm] for row in result.answers] == expected and len(set(expected)) > 1
    other = [row | {"completion": "sales"} for row in TICKETS[:3]] + TICKETS[3:]
    for options, words in (
        ({"test": other}, "no label 'sales'"),
        ({"test": PAIRS}, "3 labels"),
        ({}, "only on --test"),
    ):
        with pytest.raises(diffattn.SettingsError, match=words):
            diffattn.evaluate(models, out / "refused", **options)
    for command in ("finetune", "collapse"):
        assert "is a classifier" in cli_error(command, models["retrofit"], out / "refused")


@pytest.mark.parametrize("padding", [0, None])
def test_a_reward_model_ranks_pairs_and_choices(zoo, out, padding):
    def reward(prompt, answer):
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return logits(model, tiny.tokenizer().apply_chat_template(chat, return_tensors="pt").input_ids).item()

    models = arms(classifier(zoo, out / "source", num_labels=1, pad_token_id=padding), out)
    model = load(models["retrofit"])
    pairs, labels = (diffattn.evaluate(models, out / str(n), test=rows) for n, rows in enumerate((PAIRS, TICKETS)))
    expected = [reward(row["prompt"], row["chosen"]) > reward(row["prompt"], row["rejected"]) for row in PAIRS]
    assert [row["right"]["retrofit"] for row in pairs.answers] == expected and len(set(expected)) == 2
    best = [max(("post", "bill", "fix"), key=lambda label: reward(row["prompt"], label)) for row in TICKETS]
    assert [row["replies"]["retrofit"] for row in labels.answers] == best


@pytest.mark.parametrize("layout", [{"multi_query": True}, {"new_decoder_architecture": True, "num_kv_heads": 2}])
def test_a_fused_projection_of_another_order_is_refused_by_name(out, layout):
    model = FalconForCausalLM(
        FalconConfig(vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=4, **layout)
    )
    model.save_pretrained(out / "source")
    for convert in (
        lambda: diffattn.convert(out / "source", out / "x", variant="grouped"),
        lambda: diffattn.convert_model(model),
    ):
        with pytest.raises(diffattn.CheckpointError, match="The family falcon is not supported"):
            convert()
