"""A tuned model can end its turn, and data never reaches past its embedding."""

import json
import shutil

import pytest
import torch
from peft import PeftModel

import diffattn
from tests.support import tiny
from tests.support.processes import cli, cli_error
from tests.support.runs import last_step, weights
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


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.slow
def test_an_untrained_end_token_is_trained(tmp_path, tune, arguments, out, tied):
    model = tiny.random_model("llama", tie_word_embeddings=tied, pad_token_id=None)
    trained = tiny.save(model, tmp_path / "trained")
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[END] = 0
    blank = tiny.save(model, tmp_path / "blank")
    tuned = tune("tuned", model=blank)
    for name in ("model.embed_tokens.weight", *["lm_head.weight"] * (not tied)):
        assert (weights(tuned)[name] != weights(blank)[name]).any(1).nonzero().tolist() == [[END]]
    ids = torch.cat([tiny.token_ids(), torch.full((2, 2), END)], 1)
    merged = tiny.logits(tiny.load(tuned), ids)
    assert_same(tiny.logits(PeftModel.from_pretrained(tiny.load(blank), tuned / "adapter"), ids), merged)
    assert_differs(tiny.logits(tiny.load(blank), ids)[..., END], merged[..., END])
    converted = diffattn.convert(tuned / "checkpoints/checkpoint-4", tmp_path / "converted").output
    assert_same(tiny.logits(tiny.load(converted), ids), merged)
    assert last_step(tune("usual", model=trained))["recipe"]["token_rows"] == []
    assert "may never stop" in cli(*arguments(out, "--recipe", "attention", "--dry-run", model=blank))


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
