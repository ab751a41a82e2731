"""The three stages in a row."""

import json
import os
import re
import shutil
import signal
from dataclasses import replace
from types import SimpleNamespace

import pytest
from peft import AutoPeftModelForCausalLM

import diffattn
from diffattn.evaluation.comparison import TOO_FEW
from diffattn.planning import tuning
from tests.support.processes import cli, cli_error, cli_killed, listing
from tests.support.rows import write_text
from tests.support.runs import at_step, changed, last_step, log, short_of_memory, weights
from tests.support.tiny import CHATML, load, logits
from tests.support.tolerances import assert_same

pytestmark = pytest.mark.slow

FLAGS = [
    *("--control", "--max-steps", 4, "--seq-len", 200, "--batch-size", 2, "--lr", 0.003, "--set", "save_every=1"),
    *("--set", "held_out_examples=8", "--tasks", "perplexity,quantization", "--samples", 1, "--lengths", 64),
]


def outcome(folder):
    """All that does not depend on the clock."""
    results = json.loads((folder / "report/results.json").read_text())
    files = [
        (folder / stage / name).read_bytes()
        for stage in ("model", "control")
        for name in ("model.safetensors", "README.md")
    ]
    return results["outcomes"], results["comparisons"], files


@pytest.fixture(scope="module")
def unbroken(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrofit") / "out"
    return folder, cli("retrofit", zoo.smallest(), folder, *FLAGS)


def test_the_control_is_matched_and_held_out_data_leads(unbroken):
    folder, printed = unbroken
    model, control = last_step(folder / "model"), last_step(folder / "control")
    assert control["trained_parameters"] == pytest.approx(model["trained_parameters"], rel=0.002)
    assert (control["recipe"], control["data"]) == (model["recipe"], model["data"])
    results = json.loads((folder / "report/results.json").read_text())
    pairs = [(comparison["model"], comparison["against"]) for comparison in results["comparisons"]]
    assert pairs[:2] == [("retrofit", "control"), ("retrofit", "source")]
    assert next(iter(results["comparisons"][0]["measures"])) == "held_out.loss"
    held_out = [results["means"][name]["held_out.loss"] for name in ("source", "retrofit", "control")]
    assert held_out == pytest.approx([model["loss_before"], model["loss_after"], control["loss_after"]], rel=1e-4)
    assert "The retrofit has a held-out loss of" in printed


KILLS = [
    "tmp/model.safetensors",
    "model/checkpoints/.partial/checkpoint-3/trainer_state",
    "tmp/adapter/",
    "control/checkpoints/.partial/checkpoint-2/trainer_state",
    "report/checkpoints/scores",
    "tmp/report.html",
    "-diffattn.json",
]


@pytest.mark.sweep
def test_killed_in_each_stage_and_rerun_it_gives_the_unbroken_result(zoo, unbroken, out):
    arguments = ["retrofit", zoo.smallest(), out, *FLAGS]
    for name in KILLS:
        cli_killed(name, *arguments)
    printed = cli(*arguments)
    assert "tokens/s" not in printed and " took " not in printed
    assert outcome(out) == outcome(unbroken[0])
    assert not list(out.parent.rglob(".*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--variant", "shared"], "`variant` was 'split' and is now 'shared'"),
        (["--lr", 0.1], "`lr`"),
    ],
)
def test_a_rerun_with_other_settings_says_so(zoo, unbroken, flags, message):
    before = listing(unbroken[0])
    assert message in cli_error("retrofit", zoo.smallest(), unbroken[0], *FLAGS, *flags)
    assert listing(unbroken[0]) == before


def test_a_run_goes_on_at_its_own_rate_whatever_the_default(zoo, out, monkeypatch):
    def complete(*arguments, real=tuning.complete, **options):
        return real(replace(arguments[0], lr=arguments[0].lr or 0.5), *arguments[1:], **options)

    flags = ["--max-steps", 1, "--set", "held_out_examples=0", "--tasks", "outliers", "--samples", 1]
    cli("retrofit", zoo.smallest(), out, *flags)
    monkeypatch.setattr(tuning, "complete", complete)
    cli("retrofit", zoo.smallest(), out, *flags, "--control")
    assert last_step(out / "control")["recipe"]["lr"] == last_step(out / "model")["recipe"]["lr"] != 0.5
    cli("retrofit", zoo.smallest(), out, *flags, "--overwrite", "--set", "warmup=0.5")
    assert last_step(out / "model")["recipe"]["lr"] == 0.5


def test_other_evaluation_settings_redo_only_the_report(zoo, unbroken, out):
    shutil.copytree(unbroken[0], out)
    printed = cli("retrofit", zoo.smallest(), out, *FLAGS, "--tasks", "outliers")
    assert set(re.findall(r"(\w+) took", printed)) == {"outliers"} and "tokens/s" not in printed
    assert outcome(out)[0]["retrofit"].keys() == {"held_out", "outliers"}
    assert "forgetting" not in (out / "model/README.md").read_text()
    assert " took " not in cli("retrofit", zoo.smallest(), out, *FLAGS, "--tasks", "perplexity")


def test_a_changed_input_redoes_only_the_steps_after_it(zoo, unbroken, out):
    shutil.copytree(unbroken[0], out)
    printed = cli("retrofit", zoo.smallest(), out, *FLAGS, "--lr", 0.01, "--overwrite")
    assert "Converted" not in printed and "source: perplexity took" not in printed
    assert "retrofit: perplexity took" in printed and changed(out / "control", unbroken[0] / "control")
    printed = cli("retrofit", zoo.smallest(), out, *FLAGS, "--lr", 0.01, "--overwrite")
    assert "Converted" not in printed and " took " not in printed and "tokens/s" not in printed


@pytest.mark.sweep
def test_a_control_can_be_added_but_not_dropped_unasked(zoo, unbroken, out):
    cli("retrofit", zoo.smallest(), out, *FLAGS[1:])
    printed = cli("retrofit", zoo.smallest(), out, *FLAGS)
    assert "Training model," not in printed and "retrofit: perplexity took" not in printed
    assert outcome(out) == outcome(unbroken[0])
    assert "would not make control" in cli_error("retrofit", zoo.smallest(), out, *FLAGS[1:])


@pytest.mark.sweep
def test_new_verdicts_leave_the_users_edits_in_the_card(zoo, unbroken, out):
    card = shutil.copytree(unbroken[0], out) / "model/README.md"
    edited = card.read_text().replace("## Recipe", "- Tried on our tickets too.\n\n## Recipe") + "\n## Contact\n\nZoë"
    card.write_bytes(edited.replace("\n", "\r\n").encode())
    cli("retrofit", zoo.smallest(), out, *FLAGS, "--tasks", "outliers")
    assert "forgetting" in edited and "forgetting" not in card.read_text()
    cli("retrofit", zoo.smallest(), out, *FLAGS)
    assert card.read_bytes() == edited.replace("\n", "\r\n").encode()
    assert "README.earlier.md" in cli("retrofit", zoo.smallest(), out, *FLAGS, "--seed", 1, "--overwrite")
    assert (out / "model/README.earlier.md").read_text() == edited and "Zoë" not in card.read_text()


def test_overwrite_mixes_nothing(zoo, unbroken, out):
    cli("retrofit", zoo.smallest(), out, *FLAGS, "--variant", "v2", "--recipe", "second-map", "--max-steps", 2)
    cli("retrofit", zoo.smallest(), out, *FLAGS[1:], "--overwrite")
    assert (out / "model/model.safetensors").read_bytes() == (unbroken[0] / "model/model.safetensors").read_bytes()
    assert sorted(path.name for path in out.iterdir()) == ["checkpoints", "converted", "model", "report"]
    assert last_step(out / "converted")["variant"] == "split" and not list(out.rglob("README.earlier*"))
    adapter = AutoPeftModelForCausalLM.from_pretrained(out / "model/adapter")  # it finds its base where that now is
    assert_same(logits(adapter), logits(load(out / "model")))


@pytest.mark.parametrize("experiment", [["--lr", 0.5], ["--data", "other.jsonl"]])
def test_an_abandoned_overwrite_is_not_finished_by_the_first_command(zoo, out, tmp_path, monkeypatch, experiment):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.jsonl").write_text('{"text": "Other words."}')
    flags = ["--max-steps", 2, "--set", "held_out_examples=0", "--tasks", "outliers", "--samples", 1]
    cli("retrofit", zoo.smallest(), out, *flags)
    first = listing(out / "model")
    at_step(monkeypatch, 1, lambda trainer: os.kill(os.getpid(), signal.SIGINT))
    cli_error("retrofit", zoo.smallest(), out, *flags, *experiment, "--overwrite")
    assert "holds another, unfinished run" in cli("retrofit", zoo.smallest(), out, *flags)
    assert listing(out / "model") == first
    assert "step 1/2" not in cli("retrofit", zoo.smallest(), out, *flags, *experiment, "--overwrite")
    assert listing(out / "model")["model.safetensors"] != first["model.safetensors"]


def test_dropping_the_flag_of_a_trial_run_does_not_return_that_run(zoo, unbroken):
    assert "`max_steps` was 4" in cli_error("retrofit", zoo.smallest(), unbroken[0], "--control", *FLAGS[3:])


def test_models_that_the_user_trained_in_its_folder_are_kept(zoo, out):
    short = ["--max-steps", 1, "--set", "held_out_examples=0"]
    command = ["retrofit", zoo.smallest(), out, *short, "--tasks", "outliers", "--samples", 1]
    cli(*command)
    cli("finetune", zoo.smallest(), out / "control", *short, "--match", out / "model")
    cli("finetune", out / "converted", out / "model", *short, "--recipe", "full", "--overwrite")
    before = listing(out)
    assert "`trains` was 'full'" in cli_error(*command)
    assert listing(out) == before
    cli(*command, "--overwrite")
    assert {name: before[name] for name in before if name.startswith("control/")}.items() <= listing(out).items()


def test_finished_stages_stay_done_without_their_checkpoints(zoo, unbroken, out):
    shutil.copytree(unbroken[0], out)
    shutil.rmtree(out / "model/checkpoints")
    shutil.rmtree(out / "control/checkpoints/checkpoint-4")
    assert "Training" not in cli("retrofit", zoo.smallest(), out, *FLAGS)


def test_an_interruption_names_no_flag_that_retrofit_lacks(zoo, unbroken, out, monkeypatch):
    at_step(monkeypatch, 2, lambda trainer: os.kill(os.getpid(), signal.SIGINT))
    message = cli_error("retrofit", zoo.smallest(), out, *FLAGS)
    assert "run the same command again" in message and "--" not in message
    assert (
        "step 1/4" not in cli("retrofit", zoo.smallest(), out, *FLAGS, "--overwrite").partition("Training control")[0]
    )
    assert outcome(out) == outcome(unbroken[0])


TRAINED_IN_THE_CONTROL = {"full": "", "attention": "self_attn", "second-map": r"\.[qk]_proj"}


@pytest.mark.parametrize("recipe", TRAINED_IN_THE_CONTROL)
def test_a_control_differs_in_its_attention_alone(zoo, out, recipe):
    options = {"max_steps": 1, "seq_len": 200, "held_out_examples": 0, "tasks": "outliers", "samples": 1}
    result = diffattn.retrofit(zoo.smallest(), out, control=True, recipe=recipe, **options)
    assert result.control.recipe == result.model.recipe
    expected = {name for name in weights(zoo.smallest()) if re.search(TRAINED_IN_THE_CONTROL[recipe], name)}
    assert changed(out / "control", zoo.smallest()) == expected


def test_a_control_that_cannot_be_fair_is_refused(zoo, out):
    assert "tensors of their own" in cli_error("retrofit", zoo.source("phi3"), out, *FLAGS, "--recipe", "second-map")


def test_after_qlora_the_merged_weights_are_scored_as_they_are(zoo, out):
    pytest.importorskip("bitsandbytes")
    options = {"max_steps": 2, "seq_len": 200, "held_out_examples": 4, "tasks": "outliers", "samples": 1}
    result = diffattn.retrofit(zoo.source("llama"), out, recipe="qlora", ablation=False, **options)
    results = result.evaluation.results
    assert [model["precision"] for model in results["models"].values()] == [result.model.loss_precision] * 2
    assert result.model.loss_precision == "float32"
    losses = [results["means"][name]["held_out.loss"] for name in ("source", "retrofit")]
    assert losses == pytest.approx([result.model.loss_before, result.model.loss_after], rel=1e-5)
    in_4_bits = [entry["eval_loss"] for entry in log(out / "model") if "eval_loss" in entry]
    assert losses[1] != pytest.approx(in_4_bits[1], rel=1e-4)


def test_too_few_held_out_rows_are_announced_with_the_number_that_would_do(zoo, tmp_path):
    def run(rows):
        path = tmp_path / f"{rows}.jsonl"
        path.write_text("".join(f'{{"prompt": "{n}?", "completion": "Yes."}}\n' for n in range(rows)))
        flags = ["--data", path, "--max-steps", 8, "--lr", 0.03, "--tasks", "outliers", "--samples", 1]
        flags += ["--metric", "loss"]
        return cli("retrofit", zoo.smallest(), tmp_path / str(rows), *flags, "--no-ablation")

    printed = run(80)
    assert (
        printed.index("4 distinct held-out examples") < printed.index("takes 101 examples") < printed.index("Training")
    )
    assert TOO_FEW in printed and "would take about 6 samples" in printed
    assert "Yes. The retrofit has a held-out loss of" in (printed := run(101))
    assert "Warning" not in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--layers", 7], "--layers"),
        (["--data", "absent.jsonl"], "absent.jsonl"),
        (["--recipe", "temperature"], "control for plain models"),
        (["--tasks", "speed"], "no task"),
        (["--lengths", 9999], "context"),
        (["--recipe", "full", "--lora-rank", 4], "`lora_rank` has no effect"),
        (["--private"], "--push-to-hub"),
    ],
)
def test_all_input_is_checked_before_the_first_stage(zoo, out, flags, message):
    assert message in cli_error("retrofit", zoo.smallest(), out, *FLAGS, *flags)
    assert not list(out.parent.iterdir())


@pytest.mark.sweep
def test_the_space_for_all_stages_is_checked_first(zoo, tmp_path_factory, out, monkeypatch):
    """On a model whose weights outweigh its tokenizer and code, which the estimate leaves out."""
    cli("retrofit", zoo.source("llama"), whole := tmp_path_factory.mktemp("whole") / "out", *FLAGS)
    used = sum(map(len, listing(whole).values()))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=used - 1))
    assert "Free some space" in cli_error("retrofit", zoo.source("llama"), out, *FLAGS)
    assert not list(out.parent.iterdir())


def test_out_of_memory_before_any_checkpoint_it_goes_on_with_another_recipe(zoo, out, monkeypatch):
    arguments = ["retrofit", zoo.smallest(), out, *FLAGS]
    short_of_memory(monkeypatch, 1, lambda trainer: trainer.recipe.seq_len == 200)
    assert "--seq-len (now 200)" in cli_error(*arguments)
    assert "Converted" not in cli(*arguments, "--seq-len", 180)
    assert last_step(out / "control")["recipe"]["seq_len"] == 180
    assert "`seq_len` was 180" in cli_error(*arguments)


def test_a_report_or_a_page_never_replaces_an_unfinished_step(zoo, out, monkeypatch):
    at_step(monkeypatch, 2, lambda trainer: os.kill(os.getpid(), signal.SIGINT))
    cli_error("retrofit", zoo.smallest(), out, *FLAGS)
    before = listing(out)
    for command in (["evaluate", "--tasks", "outliers"], ["view", "--text", "One two."]):
        assert "a folder of its own" in cli_error(*command, zoo.smallest(), "--out", out / "model", "--overwrite")
    assert listing(out) == before


SHORT = ["--max-steps", 1, "--set", "held_out_examples=0"]
BRIEF = [*SHORT, "--tasks", "outliers", "--samples", 1]


def test_a_changed_chat_template_reaches_every_model(zoo, out, tmp_path):
    source = shutil.copytree(zoo.smallest(), tmp_path / "source")
    text = write_text(tmp_path / "book.txt", 300)
    cli("retrofit", source, out, *BRIEF, "--data", text)
    (source / "chat_template.jinja").write_text("Be brief. " + CHATML)
    assert "the tokenizer changed" in cli_error("retrofit", source, out, *BRIEF, "--data", text)
    cli("retrofit", source, out, *BRIEF, "--data", text, "--lr", 0.01, "--overwrite")
    for name in ("converted", "model"):
        assert (out / name / "chat_template.jinja").read_text().startswith("Be brief.")


def test_overwrite_replaces_a_control_that_was_trained_by_hand(zoo, out):
    cli("retrofit", zoo.smallest(), out, *BRIEF)
    cli("finetune", zoo.smallest(), out / "control", *SHORT, "--lr", 0.5)
    assert "`lr` was 0.5" in cli_error("retrofit", zoo.smallest(), out, *BRIEF, "--control")
    cli("retrofit", zoo.smallest(), out, *BRIEF, "--control", "--overwrite")
    assert last_step(out / "control")["recipe"] == last_step(out / "model")["recipe"]
