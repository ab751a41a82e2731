"""`pretrain` from a text file to a report."""

import json
import shutil
from itertools import count
from statistics import fmean

import pytest
import torch
from transformers import AutoTokenizer

import diffattn
from diffattn.data.overlap import TrainedOn
from diffattn.data.prepared import Prepared
from diffattn.finetuning.trainer import DiffTrainer
from tests.support.browser import WIDTHS, opened
from tests.support.launching import killing_at, on_two_ranks
from tests.support.processes import cli, cli_error, cli_killed, listing
from tests.support.rows import write_text
from tests.support.runs import last_step, log, weights
from tests.support.tiny import CHATML, load, logits, tokenizer
from tests.support.tolerances import assert_differs, assert_same

pytestmark = pytest.mark.slow


def results_in(folder):
    return json.loads((folder / "report/results.json").read_text())


@pytest.fixture(scope="module")
def whole(arguments, configs, tmp_path_factory):
    """Two sizes, two rates and two seeds. Also what it printed, and the tokens of each run in their order."""
    folder, seen = tmp_path_factory.mktemp("whole") / "out", {}

    def training_step(trainer, model, inputs, *args, real=DiffTrainer.training_step):
        seen.setdefault(trainer.checkpoints.folder.parent.name, []).append(inputs["input_ids"].tolist())
        return real(trainer, model, inputs, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DiffTrainer, "training_step", training_step)
        flags = ["--control", "--seeds", 2, "--lr", "1e-5,2e-2", "--tokens", "1K", "--collapse"]
        flags += ["--set", "held_out_examples=10"]
        printed = cli(*arguments(folder, *flags, config=",".join(map(str, configs.values()))))
    return folder, printed, seen


def test_the_arms_get_the_same_tokens_and_schedule_and_each_keeps_its_best_rate(whole):
    folder, printed, seen = whole
    tried = ("lr1e-05-seed0", "lr0.02-seed0", "lr0.02-seed1")
    assert set(seen) == {
        f"{size}-{arm}-{run}" for size in ("small", "large") for arm in ("v2", "control") for run in tried
    }
    for seed in "01":
        assert len({json.dumps(tokens) for name, tokens in seen.items() if name.endswith(seed)}) == 1
    assert seen["small-v2-lr0.02-seed0"] != seen["small-v2-lr0.02-seed1"]
    rows = [tuple(row) for batch in seen["small-v2-lr0.02-seed0"] for row in batch]
    assert len(set(rows)) == len(rows) and 1000 - 128 < 32 * len(rows) <= 1000
    ours, control = (folder / f"large-{arm}-lr0.02-seed1" for arm in ("v2", "control"))
    assert last_step(ours)["recipe"] == last_step(control)["recipe"]
    assert last_step(ours)["trained_parameters"] == pytest.approx(last_step(control)["trained_parameters"], rel=0.01)
    assert "report.html" in printed
    assert not [*folder.glob("*.start"), *folder.glob("*-seed*/checkpoints")]


def test_the_figures_are_the_models_own_on_data_that_chose_nothing(whole, tmp_path):
    folder, data = whole[0], Prepared.at(whole[0] / "data")
    held_out = [tuple(example.ids) for example in data.held_out(TrainedOn(), tmp_path).examples()]
    choosing = held_out[:6:2]  # the verdict on two pairs needs 7 of the 10
    parts = [[tuple(e.ids) for e in data.train[0].examples()], choosing, [e for e in held_out if e not in choosing]]
    assert [len(part) for part in parts[1:]] == [3, 7] and len(set().union(*parts)) == sum(map(len, parts))
    found = results_in(folder)
    for arm in found["arms"]:
        run = arm["runs"][1]
        model, (validation, test) = load(folder / run["folder"]), map(torch.tensor, parts[1:])
        name = found["seeds"][arm["name"]]["1"]
        loss, curves = fmean(found["outcomes"][name]["held_out"]["scores"]["loss"]), found["models"][name]["curves"]
        assert loss == pytest.approx(model(test, labels=test).loss.item(), abs=1e-4)
        assert curves["eval_loss"][-1][1] == pytest.approx(model(validation, labels=validation).loss.item(), abs=1e-4)
        assert loss < curves["eval_loss"][0][1] - 0.5
        assert ("lambda" in curves) == (arm["arm"] == "v2") and len(curves["grad_norm"]) > 3
    assert len(found["scaling"]) == 1 and "large-v2, collapsed" in found["collapsed"]
    assert found["headline"]["pairs"] == [["small-v2", "small-control"], ["large-v2", "large-control"]]


@WIDTHS
def test_the_report_in_a_browser(browser, whole, width):
    with opened(browser, whole[0] / "report/report.html", width) as page:
        captions = page.locator("figcaption").all_text_contents()
        wanted = ("against size", "Training loss", "against FLOPs", "Gradient norm", "λ over", "by rate")
        assert all(any(words in caption for caption in captions) for words in wanted)
        assert page.locator("polygon").count() >= 14 and page.locator("#scores tr").count() == 5
        page.locator("summary").first.click()
        assert page.get_by_text("largest attention logit").first.is_visible()


def test_markup_stays_text(configs, text, tmp_path, out):
    marked = shutil.copy(text, tmp_path / "<img src=x>.txt")
    options = {"vocab_size": 300, "seq_len": 32, "max_steps": 1, "tasks": "outliers", "samples": 1}
    page = diffattn.pretrain(configs["small"], out, data=marked, **options).report.read_text()
    assert "<img" not in page and "&lt;img" in page


def test_its_models_load_evaluate_collapse_and_push(whole, text, hub, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", "writer")
    model = whole[0] / "large-v2-lr0.02-seed0"
    own = AutoTokenizer.from_pretrained(model)
    assert own.decode(own("the key, 東京").input_ids) == "the key, 東京"
    assert type(load(model)) is diffattn.DiffLlamaForCausalLM
    assert load(model).generation_config.eos_token_id == own.eos_token_id
    found = diffattn.evaluate(model, tmp_path / "report", text=text, tasks="perplexity", lengths=[64], ablation=False)
    assert found.results["overlap"]["perplexity"] > 0  # it knows what it was trained on
    assert diffattn.collapse(model, tmp_path / "one", data=text, all=True, tokens=512, seq_len=32).kept == []
    cli("push", model, "acme/born")
    card = hub.files("acme/born")["README.md"].decode()
    assert "from random weights" in card and "Pretrained for 7 steps" in card
    assert "large-v2 against large-control" in card


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    flags = ["--control", "--variant", "paper", "--set", "save_every=1", "--set", "precision=fp32"]
    cli(*arguments(folder := tmp_path_factory.mktemp("unbroken") / "out", *flags))
    return folder, flags


@pytest.fixture(scope="module")
def shorter(arguments, unbroken, tmp_path_factory):
    """The same run with one step less, which a comparison of weights must tell apart."""
    cli(*arguments(folder := tmp_path_factory.mktemp("shorter") / "out", *unbroken[1], "--max-steps", 3))
    return folder


def distance(first, second):
    ours, theirs = weights(first), weights(second)
    assert ours.keys() == theirs.keys()
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours)


@pytest.mark.sweep
def test_killed_in_each_stage_it_ends_with_identical_weights(arguments, unbroken, shorter, out):
    expected, flags = unbroken
    command = arguments(out, *flags)
    for place in ("data.json", "paper/checkpoints/.partial/checkpoint-3/trainer_state", "control/checkpoints/log"):
        cli_killed(place, *command)
    printed = cli(*command)
    assert "prepared already" in printed and printed.count("step 1/4") == 1
    for arm in ("paper", "control"):
        assert (out / arm / "model.safetensors").read_bytes() == (expected / arm / "model.safetensors").read_bytes()
        assert distance(out / arm, shorter / arm) > 0
        assert [entry.get("loss") for entry in log(out / arm)] == [entry.get("loss") for entry in log(expected / arm)]
    assert listing(out).keys() == listing(expected).keys()


def test_a_model_born_as_paper_exports_to_diffllama(unbroken, out):
    diffattn.export(unbroken[0] / "paper", out, to="diffllama")
    model, ids = load(unbroken[0] / "paper"), torch.arange(20)[None]
    assert_same(exported := logits(load(out), ids), logits(model, ids))
    with diffattn.second_map(model, 0):
        assert_differs(exported, logits(model, ids))


@pytest.mark.distributed
@pytest.mark.skipif(torch.accelerator.is_available(), reason="it needs CPU ranks")
@pytest.mark.sweep
@pytest.mark.parametrize("preset", ["fsdp2", "ddp", "zero3"])
def test_on_two_ranks_and_killed_it_agrees_with_one_process(arguments, unbroken, shorter, tmp_path, out, preset):
    expected, flags = unbroken
    assert not on_two_ranks(
        preset, tmp_path, arguments(out, *flags), before=killing_at(".partial/checkpoint-3/trainer_state")
    )[0]
    ended, printed = on_two_ranks(preset, tmp_path, arguments(out, *flags))
    assert ended and printed.count("step 1/4") == 1 and printed.count("report.html") == 1, printed
    for arm in ("paper", "control"):
        assert last_step(out / arm)["processes"] == 2
        assert (last_step(out / arm)["sharding"] == "FSDP") == (preset == "fsdp2")
        assert distance(out / arm, expected / arm) < 2e-3 < distance(out / arm, shorter / arm)
        assert last_step(out / arm)["loss_after"] < last_step(out / arm)["loss_before"] - 0.1


def test_another_call_is_refused_and_overwrite_keeps_the_users_files(
    arguments, unbroken, tmp_path, out, hub, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "writer")
    flags, before = unbroken[1], listing(shutil.copytree(unbroken[0], out))
    assert "would not make paper" in cli_error(*arguments(out, *flags, "--variant", "v2"))
    assert "the data changed" in cli_error(*arguments(out, *flags, data=write_text(tmp_path / "other.txt", 5000, 1)))
    assert "a folder of its own" in cli_error("evaluate", out / "paper", "--out", out, "--tasks", "outliers")
    assert listing(out) == before
    (out / "paper/notes.txt").write_text("mine")
    cli(*arguments(out, "--variant", "diffllama", "--overwrite", "--push-to-hub", "acme/theirs"))
    assert {path.name for path in out.iterdir()} == {"checkpoints", "data", "diffllama", "report", "paper"}
    assert list(listing(out / "paper")) == ["notes.txt"] and "lambda/layer_0" in log(out / "diffllama")[-2]
    assert json.loads(hub.files("acme/theirs")["config.json"])["model_type"] == "diffllama"
    assert "One model was measured" in (out / "report/report.html").read_text()


def test_prepared_by_itself_the_data_serves_another_recipe(arguments, zoo, hub, monkeypatch, tmp_path, out):
    monkeypatch.setenv("HF_TOKEN", "writer")
    tokenizer().push_to_hub("acme/only-a-tokenizer")
    (rows := tmp_path / "web.jsonl").write_text(
        "".join(
            json.dumps({"text": f"{n * 7919} is {n}. " * 3, "id": n, "url": "x", "score": 2.5}) + "\n"
            for n in range(99)
        )
    )
    command = [word for word in arguments(out, data=rows) if word not in ("--vocab-size", 300)]
    command += ["--tokenizer", "acme/only-a-tokenizer"]
    assert "The data is ready" in cli(*command, "--prepare-only") and not (out / "v2").exists()
    assert "`seq_len` was 32" in cli_error(*command, "--seq-len", 64)
    assert "prepared already" in cli(*command, "--variant", "shared", "--set", "precision=bf16", "--lr", 0.01)
    assert last_step(out / "shared")["recipe"]["precision"] == "bf16"
    assert "Training has begun" in cli_error(*command, "--prepare-only", "--overwrite")


def test_another_machine_goes_on_without_the_raw_data(arguments, unbroken, text, tmp_path, out):
    (whole, flags), raw = unbroken, shutil.copy(text, tmp_path / "raw.txt")
    cli(*arguments(out, *flags, "--prepare-only", data=raw))
    raw.unlink()
    moved = out.rename(tmp_path / "moved")
    assert "no file or folder" in cli_error(*arguments(out, *flags, data=raw))
    assert "name the data as you did" in cli_error(*arguments(moved, *flags, data=tmp_path / "other.txt"))
    assert "raw data is not here" in cli(*arguments(moved, *flags, data=raw))
    assert distance(moved / "paper", whole / "paper") == 0


def test_a_rate_that_diverges_is_noted_and_more_rates_can_be_added(arguments, tmp_path, out):
    assert "v2-lr1e+30 diverged" in cli(*arguments(out, "--lr", "1e-2,1e30"))
    (arm,) = results_in(out)["arms"]
    assert arm["lr"] == 0.01 and arm["validation_loss_by_lr"][1] == [1e30, None]
    printed = cli(*arguments(out, "--lr", "3e-3,1e-2,1e30"))
    assert "Training v2-lr0.003" in printed and "Training v2-lr0.01" not in printed and "end of --lr" not in printed
    assert "would not make v2-lr0.003" in cli_error(*arguments(out, "--lr", "1e-2,1e30"))
    assert "`warmup` was" in cli_error(*arguments(out, "--lr", "1e-3,3e-3,1e-2,1e30", "--set", "warmup=0.5"))
    assert "with every rate" in cli_error(*arguments(tmp_path / "all", "--lr", "1e29,1e30"))


def test_it_reads_no_more_of_a_stream_than_it_needs(zoo, configs, out):
    class Endless:
        def __iter__(self):
            return ({"text": f"{n * 7919 % 10007} and {n} make a row."} for n in count())

    options = {"seq_len": 32, "batch_size": 2, "held_out_examples": 4, "ablation": False, "keep_checkpoints": 3}
    result = diffattn.pretrain(configs["small"], out, data=Endless(), tokens=300, tokenizer=zoo.smallest(), **options)
    assert 300 < Prepared.at(out / "data").reports[0].tokens < 3000 and result.model == out / "v2"
    assert any("needles task is left out" in note for note in result.results["notes"])
    assert AutoTokenizer.from_pretrained(result.model).chat_template
    (saved,) = out.glob("v2/checkpoints/checkpoint-*")
    assert diffattn.inspect(saved).variant == "v2"


def test_too_little_data_is_repeated_with_a_warning_or_refused(arguments, tmp_path, out):
    (line := tmp_path / "line.txt").write_text("One line.")
    assert "No example is left" in cli_error(*arguments(out, data=line))
    assert "is repeated" in cli(*arguments(out, "--tokens", 2000, data=write_text(tmp_path / "short.txt", 1200)))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--variant", "v3"], "--variant takes some of"),
        (["--lr", "1e-3,fast"], "--lr takes numbers"),
        (["--lr", "0"], "--lr takes numbers"),
        (["--tokens", "many"], "--tokens takes a number"),
        (["--tokens", "1,5M"], "--tokens takes a number"),
        (["--tokens", "1M", "--max-steps", 3], "Give one of them"),
        (["--tokens", "900T"], "at most 100,000,000 sequences"),
        (["--seeds", 0], "--seeds must be"),
        (["--seeds", 10**9], "at most 1,000 runs"),
        (["--vocab-size", 0], "--vocab-size must be"),
        (["--recipe", "lora"], "trains every weight"),
        (["--lora-rank", 4], "has no effect"),
        (["--kl-weight", 1], "random start"),
        (["--set", "held_out_examples=0"], "needs held-out data"),
        (["--seq-len", 5000], "context is 2048"),
        (["--revision", "main"], "applies to a config on the Hub"),
        (["--tasks", "riddles"], "no task 'riddles'"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(arguments, out, flags, words):
    assert words in cli_error(*arguments(out, *flags))
    assert not out.exists()


def test_a_wrong_config_is_named(arguments, configs, zoo, tmp_path, out):
    (other := tmp_path / "other.json").write_text('{"model_type": "qwen3"}')
    (bert := tmp_path / "bert.json").write_text('{"model_type": "bert"}')
    for config, words in {
        "7b": "There is no size 7b",
        "3m,3M": "both called 3m",
        f"{configs['small']},{other}": "different architectures",
        bert: "not supported",
        tmp_path: "has no config.json",
        zoo.smallest(): "--vocab-size has no effect",
    }.items():
        assert words in cli_error(*arguments(out, config=config))
    assert "needs a Llama" in cli_error(*arguments(out, "--variant", "diffllama", config=other))
    assert "needs --data" in cli_error("pretrain", "3m", out) and not out.exists()


@pytest.mark.parametrize(
    ("extra", "cure"),
    [
        ({"num_layers": 2}, "Name it `num_hidden_layers`"),
        ({"num_layers": 2, "transformers_version": "5.17.0"}, "Name it `num_hidden_layers`"),
        ({"tie_embeddings": True}, "Did you mean `tie_word_embeddings`"),
    ],
)
def test_a_key_that_the_model_would_ignore_is_refused(configs, tmp_path, out, extra, cure):
    usual = json.loads(configs["small"].read_text()) | {"rope_theta": 5000, "torch_dtype": "float32", "head_dim": 8}
    (path := tmp_path / "mine.json").write_text(json.dumps(usual | extra))
    assert cure in cli_error("pretrain", path, out, "--dry-run")
    misspelled = {key.replace("hidden_layers", "hidden_layer"): value for key, value in usual.items()}
    path.write_text(json.dumps(misspelled | {"transformers_version": "5.17.0"}))
    assert "Name it `num_hidden_layers`" in cli_error("pretrain", path, out, "--dry-run")
    for harmless in ({}, {"is_llama_config": True, "transformers_version": "5.17.0"}):
        path.write_text(json.dumps(usual | harmless))
        cli("pretrain", path, out, "--dry-run")


@pytest.mark.slow
def test_prepared_data_that_was_cut_short_is_refused_unless_the_raw_data_is_there(arguments, text, tmp_path, out):
    command = arguments(out, "--prepare-only", data=(raw := shutil.copy(text, tmp_path / "raw.txt")))
    cli(*command)
    raw.unlink()
    for name in ("train-0.tokens", "train-0.ends", "held_out-0.jsonl", "trained_on.hashes"):
        whole = (path := out / "data" / name).read_bytes()
        path.write_bytes(whole[:-8])
        assert f"{name} is damaged or incomplete" in cli_error(*command)
        path.write_bytes(whole)
    path.unlink()
    shutil.copy(text, raw)
    assert "prepared again" in cli(*command) and path.read_bytes() == whole


def test_an_edit_anywhere_in_a_prepared_corpus_is_noticed(arguments, text, tmp_path, out):
    command = arguments(out, "--tokens", "1M", "--prepare-only", data=(raw := shutil.copy(text, tmp_path / "raw.txt")))
    cli(*command)
    before = listing(out)
    raw.write_text(text.read_text()[:-99] + text.read_text()[-99:][::-1])
    assert "the data changed" in cli_error(*command) and listing(out) == before
    cli(*command, "--overwrite")
    assert listing(out)["data/train-0.tokens"] != before["data/train-0.tokens"]


def test_data_that_was_prepared_for_a_number_of_steps_is_not_repeated_for_larger_batches(arguments, out):
    cli(*arguments(out, "--prepare-only"))
    assert "`tokens` was 512" in cli_error(*arguments(out, "--batch-size", 64))


def test_a_changed_tokenizer_reaches_the_models(arguments, tmp_path, out):
    tokenizer().save_pretrained(tmp_path / "words")
    command = [word for word in arguments(out) if word not in ("--vocab-size", 300)]
    command += ["--tokenizer", tmp_path / "words", "--overwrite"]
    cli(*command)
    (tmp_path / "words/chat_template.jinja").write_text("Be brief. " + CHATML)
    cli(*command)
    assert (out / "v2/chat_template.jinja").read_text().startswith("Be brief.")
