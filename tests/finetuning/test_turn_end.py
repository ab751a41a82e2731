"""A tuned model can end its turn, and data never reaches past its embedding."""

import json
import os
import re
import shutil
import signal

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer, GenerationConfig

import diffattn
from diffattn.data.encoding import Encoder
from tests.support import tiny
from tests.support.processes import cli, cli_error
from tests.support.runs import assert_same_update, at_step, last_step, log, weights
from tests.support.tolerances import assert_differs, assert_same

END, OTHER_END = 2, 3


@pytest.mark.slow
def test_the_templates_end_token_becomes_a_stop_token(source, tune):
    tiny.edit_json(source / "tokenizer_config.json", eos_token="<|endoftext|>")
    for name in ("config.json", "generation_config.json"):
        tiny.edit_json(source / name, eos_token_id=OTHER_END)
    assert tiny.load(tune("tuned", model=source)).generation_config.eos_token_id == [OTHER_END, END]
    (source / "generation_config.json").unlink()
    assert tiny.load(tune("again", model=source)).generation_config.eos_token_id == [OTHER_END, END]


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("llama", True), ("gemma3_text", True)])
@pytest.mark.slow
def test_an_untrained_end_token_is_trained(tmp_path, tune, family, tied):
    blank = tiny.with_untrained_end(tmp_path / "blank", family, tie_word_embeddings=tied)
    tuned = tune("tuned", "--kl-weight", 0.1, model=blank)
    assert_only_its_rows_moved(tuned, blank)
    ids = torch.cat([tiny.token_ids(), torch.full((2, 2), END)], 1)
    merged = tiny.logits(tiny.load(tuned), ids)
    assert_same(tiny.logits(PeftModel.from_pretrained(tiny.load(blank), tuned / "adapter"), ids), merged)
    assert_differs(tiny.logits(tiny.load(blank), ids)[..., END], merged[..., END])
    converted = diffattn.convert(tuned / "checkpoints/checkpoint-4", tmp_path / "converted").output
    assert_same(tiny.logits(tiny.load(converted), ids), merged)
    in_training = [entry["eval_loss"] for entry in log(tuned) if "eval_loss" in entry][-1]
    assert in_training == pytest.approx(last_step(tuned)["loss_after"], rel=1e-4)


def assert_only_its_rows_moved(tuned, blank):
    for name in {"model.embed_tokens.weight", "lm_head.weight"} & weights(blank).keys():
        assert (weights(tuned)[name] != weights(blank)[name]).any(1).nonzero().tolist() == [[END]]


@pytest.mark.parametrize("recipe", ["lora", "attention", "temperature"])
@pytest.mark.slow
def test_every_recipe_trains_it_and_goes_on_with_it(zoo, tmp_path, tune, arguments, out, monkeypatch, recipe):
    blank = tiny.with_untrained_end(tmp_path / "blank", tie_word_embeddings=False, num_hidden_layers=1)
    unbroken = tune("unbroken", "--recipe", recipe, model=blank)
    assert_only_its_rows_moved(unbroken, blank)
    at_step(monkeypatch, 2, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    assert "Stopped at step 2" in cli_error(*arguments(out, "--recipe", recipe, model=blank))
    cli(*arguments(out, "--recipe", recipe, model=blank))
    assert_same_update(out, unbroken, blank)
    assert last_step(tune("usual", "--recipe", recipe, model=zoo.shallow()))["recipe"]["token_rows"] == []


@pytest.mark.slow
def test_a_base_model_keeps_the_template_and_the_stop_token_of_its_training(zoo, tmp_path, tune, hub, monkeypatch):
    base = shutil.copytree(zoo.shallow(), tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    tiny.edit_json(base / "generation_config.json", eos_token_id=OTHER_END)
    tuned, chat = tune("tuned", model=base), [{"role": "user", "content": "Count to 3."}]
    taught = Encoder(AutoTokenizer.from_pretrained(base)).prompt(chat)
    converted = diffattn.convert(tuned / "checkpoints/checkpoint-4", tmp_path / "converted").output
    monkeypatch.setenv("HF_TOKEN", "writer")
    cli("push", base, "acme/base")
    cli("push", tuned, "acme/adapter", "--adapter", "--base", "acme/base")
    for place in (tuned, tuned / "adapter", converted, "acme/adapter"):
        tokenizer = AutoTokenizer.from_pretrained(place)
        assert tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids == taught
        assert GenerationConfig.from_pretrained(place).eos_token_id == [OTHER_END, END]
    assert tokenizer.decode(taught) == "<s>User: Count to 3.\nAssistant:"
    card = hub.files("acme/adapter")["README.md"].decode()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names := {})
    assert names["model"].generation_config.eos_token_id == [OTHER_END, END] and len(names["reply"])


def test_a_token_beyond_the_embedding_is_named(zoo, tmp_path, out):
    model, tokenizer = shutil.copytree(zoo.smallest(), tmp_path / "model"), tiny.tokenizer()
    tokenizer.add_tokens([f"<|place{n}|>" for n in range(200)])
    tokenizer.save_pretrained(model)
    row = {"question": "Where?", "context": "Here <|place199|>", "answer": "Here"}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert "line 1: The token <|place199|>" in cli_error(
        "finetune", model, out, "--data", tmp_path / "a.jsonl", "--dry-run"
    )
    assert "<|place199|>" in cli_error("evaluate", model, "--out", out, "--tasks", "qa", "--qa", tmp_path / "a.jsonl")
