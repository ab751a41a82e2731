"""The held-out loss is that of the model that the user loads."""

import json
import shutil

import pytest
import torch

import diffattn
from diffattn.data import preparing
from diffattn.inference.subject import Subject
from tests.support import tiny
from tests.support.processes import cli
from tests.support.runs import last_step, log
from tests.support.tiny import load, logits

pytestmark = pytest.mark.slow

ROWS = [{"prompt": f"Go to {n}.", "completion": "123456789"[: 1 + n]} for n in range(8)]


def loss_of(model):
    tokenizer, losses = tiny.tokenizer(), []
    for row in ROWS:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        answer = tokenizer(row["completion"] + "<|im_end|>", add_special_tokens=False).input_ids
        predicted = logits(model, torch.tensor([prompt + answer]))[0, len(prompt) - 1 : -1].float()
        losses.append(torch.nn.functional.cross_entropy(predicted, torch.tensor(answer), reduction="none"))
    return torch.cat(losses).mean().item()


@pytest.mark.skipif(torch.accelerator.is_available(), reason="it poses as two kinds of CPU")
@pytest.mark.parametrize("has_bf16", [True, False])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_bf16_model_is_scored_merged_and_rounded(arguments, tmp_path, out, monkeypatch, precision, has_bf16):
    def as_the_user_gets_it(folder):
        model = load(folder, dtype="auto")
        assert model.dtype == torch.bfloat16
        return model if has_bf16 else model.float()

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bf16})
    source = tiny.save(tiny.random_model("llama", num_hidden_layers=1).bfloat16(), tmp_path / "source")
    start = diffattn.convert(source, tmp_path / "converted", verify=False).output
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    flags = ["--eval-data", tmp_path / "rows.json", "--set", f"precision={precision}", "--batch-size", 1]
    printed, step = cli(*arguments(out, *flags, model=start)), last_step(out)

    expected = [loss_of(as_the_user_gets_it(folder)) for folder in (start, out)]
    assert [step["loss_before"], step["loss_after"]] == pytest.approx(expected, abs=1e-5)
    in_training = [entry["eval_loss"] for entry in log(out) if "eval_loss" in entry][-1]
    assert in_training != pytest.approx(expected[1], abs=2e-5)
    named = "in bfloat16" if has_bf16 else "in bfloat16 weights with float32 arithmetic"
    assert (
        f"{expected[1]:.4f} after, as saved and {named}\n" in printed and f"{named}." in (out / "README.md").read_text()
    )
    report = diffattn.evaluate(out, tmp_path / "report", tasks="outliers", samples=1).report
    assert f"Scored {named}." in report.read_text()


def test_the_model_is_written_before_it_is_scored(zoo, arguments, tune, out, monkeypatch):
    start = zoo.smallest_converted()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Subject, "load", lambda *args, **options: 1 / 0)
        cli(*arguments(out, model=start))
    card = (out / "README.md").read_text()
    assert load(out) and last_step(out)["loss_after"] is None
    assert "Training" not in cli(*arguments(out, model=start))
    unbroken = tune("unbroken", model=start)
    assert last_step(out) == last_step(unbroken)
    assert card != (out / "README.md").read_text() == (unbroken / "README.md").read_text().replace("unbroken", "out")


def test_of_many_held_out_rows_an_even_sample_is_scored(zoo, chats, out, monkeypatch):
    monkeypatch.setattr(preparing, "MOST_SCORED", 64)
    rows = [each for row in ROWS for each in (row, {"prompt": "Skip.", "completion": "This one."})] * 8
    result = diffattn.finetune(zoo.smallest(), out, data=chats, eval_data=rows, max_steps=1, batch_size=1)
    assert last_step(out)["held_out"] == 64
    assert result.loss_before == pytest.approx(loss_of(load(zoo.smallest())), abs=1e-5)


def test_a_model_too_large_to_score_is_still_saved(arguments, out, monkeypatch):
    monkeypatch.setattr(Subject, "load", lambda *args, **options: torch.empty(1 << 50))
    assert "not enough memory to score" in cli(*arguments(out))
    assert last_step(out)["loss_after"] is None and load(out)


@pytest.mark.slow
def test_a_tuned_model_that_overflows_its_own_dtype_is_saved_to_load_in_fp32(zoo, tmp_path, tune):
    source = shutil.copytree(zoo.shallow(), tmp_path / "source")
    tiny.edit_weights(source, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].mul_(1e6))
    tiny.edit_json(source / "config.json", dtype="float16")
    assert not tiny.logits(tiny.load(source, dtype="auto")).isfinite().all()
    tuned = tune("tuned", model=source)
    assert tiny.logits(tiny.load(tuned, dtype="auto")).isfinite().all()
