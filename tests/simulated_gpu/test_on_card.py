"""What differs on a GPU. To run these alone: `pytest tests/simulated_gpu/test_on_card.py --card H100`."""

import json

import pytest
import torch
from huggingface_hub import constants

import diffattn
from diffattn.core.compat import hub_flash_attention
from diffattn.finetuning import trainer
from diffattn.inference.batches import Batches
from diffattn.inference.subject import Subject
from diffattn.weights import inference
from diffattn.weights.opening import open_model
from tests.simulated_gpu.simulate import counts
from tests.support import tiny
from tests.support.runs import last_step, log

ROWS = [{"prompt": f"Ticket {n}.", "completion": "abc"[n % 3]} for n in range(130)]
QUICK = {"data": ROWS, "max_steps": 3, "batch_size": 2, "seq_len": 64}
QUESTIONS = [{"question": f"Who keeps {n}?", "context": f"Ann {n} keeps {n}.", "answer": f"Ann {n}"} for n in range(32)]
on_h100, on_t4s, on_both = pytest.mark.card("H100"), pytest.mark.card("T4x2"), pytest.mark.card("H100", "T4x2")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@on_both
def test_a_retrofit_with_every_task_needs_no_network(zoo, out, request):
    source = tiny.save(
        tiny.random_model("llama", num_hidden_layers=1, max_position_embeddings=2048).bfloat16(), out / "m"
    )
    result = diffattn.retrofit(source, out / "run", control=True, samples=1, lengths=[512], collapse=True, **QUICK)
    precision = "bf16" if request.config.getoption("--card") == "H100" else "fp16"
    assert (result.model.recipe["precision"], result.model.recipe["attn_implementation"]) == (precision, "packed_sdpa")
    assert result.results["settings"]["dtype"] == {"bf16": "bfloat16", "fp16": "float16"}[precision]
    assert len(result.results["outcomes"]["retrofit"]) == 9 and hub_flash_attention() is None
    assert result.model.loss_after < result.model.loss_before


@on_h100
def test_a_tensor_in_the_wrong_place_fails_scoring(zoo, out, monkeypatch):
    monkeypatch.setattr(Batches, "tensor", lambda batches, values: torch.tensor(values))
    with pytest.raises(RuntimeError, match="same device"):
        diffattn.evaluate(zoo.perturbed(), out, test=QUESTIONS, tasks=[])


@on_h100
def test_a_tensor_in_the_wrong_place_fails_training(zoo, out, monkeypatch):
    usual = trainer.summed_loss
    monkeypatch.setattr(
        trainer, "summed_loss", lambda model, inputs, *more: usual(model, inputs, *more) * torch.ones(1)
    )
    with pytest.raises(RuntimeError, match="same device"):
        diffattn.finetune(zoo.smallest_converted(), out, **QUICK)


@on_h100
def test_questions_are_asked_together_and_get_the_same_replies(zoo, out):
    def ask(name, **options):
        before = counts()
        result = diffattn.evaluate(zoo.perturbed(), out / name, test=QUESTIONS, tasks=[], ablation=False, **options)
        return [row["replies"] for row in result.answers], counts(before)

    (alone, slow), (together, quick) = ask("alone", batch_size=1), ask("together")
    assert alone == together and len(set(map(json.dumps, alone))) > 1
    assert 10 * quick.launches < slow.launches and 10 * quick.syncs < slow.syncs


@on_h100
def test_scoring_avoids_cudnns_attention(zoo, out, monkeypatch):
    seen, usual = set(), Batches.padded
    monkeypatch.setattr(
        Batches, "padded", lambda *args: seen.add(torch.backends.cuda.cudnn_sdp_enabled()) or usual(*args)
    )
    diffattn.evaluate(zoo.perturbed(), out, tasks="perplexity", samples=1, lengths=[64])
    assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@on_both
def test_what_does_not_fit_is_scored_in_4_bits_as_it_was_trained(zoo, out, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(inference, "weight_bytes", lambda model, dtype, four_bit=False: 1 if four_bit else 1e12)
    options = QUICK | {
        "recipe": "qlora",
        "lr": 0.02,
        "control": True,
        "tasks": "perplexity",
        "samples": 1,
        "lengths": [64],
    }
    result = diffattn.retrofit(zoo.source("llama"), out, **options)
    assert "4-bit" in result.results["notes"][0] and "4-bit" in result.model.loss_precision
    first, *_, last = (entry["eval_loss"] for entry in log(out / "model") if "eval_loss" in entry)
    assert result.results["means"]["retrofit"]["held_out.loss"] == pytest.approx(last, abs=0.02) and first > last + 0.2


@on_t4s
def test_a_short_run_in_fp16_is_not_called_diverged(zoo, out, monkeypatch):
    tuned = diffattn.finetune(zoo.smallest_converted(), out / "short", **QUICK | {"log_every": 1, "pack": False}).output
    assert all("grad_norm" in entry for entry in log(tuned) if "loss" in entry) and last_step(tuned)["steps"] == 3
    monkeypatch.setitem(trainer._LOSS_SCALING, "scale", 2.0**40)
    with pytest.raises(diffattn.TrainingError, match="All the steps were skipped") as raised:
        diffattn.finetune(zoo.smallest_converted(), out / "skipped", **QUICK)
    assert not isinstance(raised.value, trainer.DivergedError)


@on_t4s
def test_one_process_trains_on_one_card(zoo, out, caplog):
    diffattn.finetune(zoo.smallest_converted(), out, **QUICK)
    assert "Using one of 2 GPUs" in caplog.text


@on_t4s
def test_a_model_across_two_cards_is_scored_as_on_one(zoo, out, monkeypatch):
    def scores(name, device_map):
        def load(model, dtype, four_bit, batch_size, **unused):
            return usual(model, dtype, four_bit, batch_size, device_map=device_map)

        monkeypatch.setattr(Subject, "load", load)
        options = {"test": QUESTIONS[:6], "tasks": "perplexity,icl,attention,outliers", "lengths": [256], "samples": 1}
        result = diffattn.evaluate(zoo.perturbed(), out / name, **options)
        return [row["replies"] for row in result.answers], result.to_pandas().value.tolist()

    usual, layers = Subject.load, open_model(zoo.perturbed()).layout.layers
    split = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 0}
    one, two = scores("one", {"": 0}), scores("two", split | {name: min(n, 1) for n, name in enumerate(layers)})
    assert one[0] == two[0] and one[1] == pytest.approx(two[1], rel=1e-4)
