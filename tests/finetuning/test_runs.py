"""What must not change a run's result, and what happens when a run ends early."""

import errno
import json
import os
import resource
import shutil
import signal
import sys
import weakref
from functools import partial

import pytest
import torch
from transformers import TrainerCallback, integrations

import diffattn
from diffattn.finetuning import job, pace, result
from diffattn.planning import tuning
from diffattn.weights.training_log import lambda_by_layer
from tests.support import tiny
from tests.support.processes import cli, cli_error, cli_killed, listing
from tests.support.runs import assert_same_update, at_step, changed, last_step, log, short_of_memory, update_distance
from tests.support.tiny import load, logits
from tests.support.tolerances import UPDATE

pytestmark = pytest.mark.slow


def saved_steps(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoints/checkpoint-*"))


def test_accumulation_and_gradient_checkpointing_change_nothing(zoo, tune):
    tune = partial(tune, model=(start := zoo.smallest_converted()))
    usual = tune("usual")
    for flags in (["--micro-batch-size", 1], ["--micro-batch-size", 2], ["--set", "gradient_checkpointing=true"]):
        other = tune(str(flags[1]), *flags)
        assert_same_update(other, usual, start)
        assert log(other)[1]["loss"] == pytest.approx(log(usual)[1]["loss"], rel=1e-5)
    assert update_distance(tune("seed", "--seed", 1), usual, start) > 0.1


def test_packing_changes_no_held_out_loss_which_is_the_models_own(zoo, tune, chats, tmp_path):
    text, chats = chats.read_text(), tmp_path / "other.jsonl"
    chats.write_text("\n".join(text.replace("Count", "Go").splitlines()[:12]))
    packed, single = (
        tune(pack, "--eval-data", chats, "--max-steps", 1, "--set", f"pack={pack}") for pack in ("true", "false")
    )
    model, tokenizer, total, count = load(zoo.perturbed()), tiny.tokenizer(), 0, 0
    for messages in (json.loads(line)["messages"] for line in chats.read_text().splitlines()):
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
        answer = tokenizer(messages[1]["content"] + "<|im_end|>", add_special_tokens=False).input_ids
        predicted = logits(model, torch.tensor([prompt + answer]))[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(predicted, torch.tensor(answer), reduction="sum").item()
        count += len(answer)
    for run in (packed, single):
        assert [last_step(run)["loss_before"], log(run)[0]["eval_loss"]] == pytest.approx([total / count] * 2, rel=1e-5)


def test_logs_reach_the_console_the_file_and_a_tracker(arguments, out, monkeypatch):
    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **unused):
            tracked.update(logs)

    tracked = {}
    monkeypatch.setitem(integrations.INTEGRATION_TO_CALLBACK, "tracker", Tracker)
    printed = cli(*arguments(out, "--set", "report_to=tracker", "--set", "eval_every=2"))
    assert all(words in printed for words in ("tokens/s", "held-out loss", "  λ 0.", "step 4/4"))
    assert {"eval_loss", "tokens_per_second", "lambda/layer_2"} <= tracked.keys()
    assert [entry["step"] for entry in log(out) if "eval_loss" in entry] == [0, 2, 4]
    expected = [layer.self_attn.diff_mix.lam().mean().item() for layer in load(out).model.layers]
    assert list(lambda_by_layer(log(out)[-1]).values()) == pytest.approx(expected)
    assert {"diffattn", "torch", "transformers", "peft"} == last_step(out)["versions"].keys()


def test_without_data_it_says_so_and_needs_no_datasets(zoo, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    monkeypatch.setattr("datasets.load_dataset", None)
    assert "No --data was given" in cli(
        "finetune", zoo.converted(), out, "--max-steps", 2, "--set", "held_out_examples=2"
    )
    assert changed(out, zoo.converted())


def test_dry_run_marks_the_supervised_tokens(arguments, out):
    printed = cli(*arguments(out, "--dry-run"))
    assert "Count to 1. Please.<|im_end|>\n<|im_start|>assistant\n⟦12<|im_end|>⟧" in printed
    assert not list(out.parent.iterdir())


def test_sources_mix_by_weight_and_the_longest_batch_goes_first(arguments, out, tmp_path, monkeypatch):
    (tmp_path / "a=b.txt").write_text("z" * 949)
    seen = []
    at_step(monkeypatch, 1, lambda trainer: seen.extend(trainer.train_dataset[i] for i in range(16)))
    cli(*arguments(out, "--data", f"{tmp_path}/a=b.txt=0.333333", "--set", "pack=false"))
    assert [len(sequence) == 96 for sequence in seen] == [True] * 4 + [False] * 12


@pytest.mark.parametrize(
    ("content", "message"), [(None, "no file or folder"), (b"{oops", "line 1"), (b"\n", "no rows")]
)
def test_unreadable_data_leaves_nothing(arguments, tmp_path, content, message):
    (tmp_path / "place").mkdir()
    if content is not None:
        (tmp_path / "bad.jsonl").write_bytes(content)
    error = cli_error(*arguments(tmp_path / "place/out", "--data", tmp_path / "bad.jsonl"))
    assert message in error and "bad.jsonl" in error
    assert not list((tmp_path / "place").iterdir())


LONGER = ["--max-steps", 12, "--set", "save_every=2", "--set", "lora_dropout=0.1"]  # an epoch has 6 steps or so


@pytest.mark.parametrize(
    ("number", "variant", "recipe"),
    [(signal.SIGINT, "split", "lora"), (signal.SIGTERM, "paper", "lora"), (signal.SIGTERM, "paper", "full")],
)
def test_a_signal_saves_a_checkpoint_and_resuming_ends_as_an_unbroken_run(
    zoo, arguments, tune, out, monkeypatch, number, variant, recipe
):
    options = {"model": zoo.smallest_converted(variant)}
    flags = [*LONGER[: 6 if recipe == "lora" else 4], "--recipe", recipe]
    unbroken = tune("unbroken", *flags, **options)
    assert saved_steps(unbroken) == [10, 12]
    at_step(monkeypatch, 3, lambda trainer: os.kill(os.getpid(), number))
    assert "Stopped at step 3" in cli_error(*arguments(out, *flags, **options))
    assert saved_steps(out) == [2, 3] and not (out / "config.json").exists()
    assert "step 0/" not in cli(*arguments(out, *flags, **options))
    assert changed(out, options["model"]) and not changed(out, unbroken)
    assert last_step(out) == last_step(unbroken)


def test_a_run_killed_while_saving_resumes_as_an_unbroken_one(zoo, arguments, tune, out, tmp_path):
    start = zoo.smallest_converted()
    cli_killed("checkpoint-6/trainer_state", *arguments(out, *LONGER, model=start))
    assert saved_steps(out) == [2, 4]
    cli(*arguments(out, *LONGER, model=start))
    assert changed(out, start) and not changed(out, tune("unbroken", *LONGER, model=start))
    assert not list(tmp_path.rglob(".*"))


def test_resume_refuses_other_data_settings_or_model(zoo, arguments, out, chats, tmp_path, monkeypatch):
    at_step(monkeypatch, 2, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    cli_error(*arguments(out))
    before = listing(out)
    assert "`lr` was 0.003 and is now 0.1" in cli_error(*arguments(out, "--lr", 0.1))
    assert "the model changed" in cli_error(*arguments(out, model=zoo.converted()))
    (tmp_path / "edited.jsonl").write_text(chats.read_text().replace("Count to 5.", "Count to 6."))
    swapped = [tmp_path / "edited.jsonl" if argument == chats else argument for argument in arguments(out)]
    assert "the data changed" in cli_error(*swapped)
    assert listing(out) == before
    shutil.copy(chats, tmp_path / "edited.jsonl")  # where the data lies does not matter
    assert "step 4/4" in cli(*swapped, "--micro-batch-size", 2)


def test_resume_keeps_the_defaults_that_the_run_began_with_on_another_machine(zoo, chats, tmp_path, monkeypatch):
    def run(name, *flags):
        return ["finetune", zoo.perturbed(), tmp_path / name, "--data", chats, "--max-steps", 3, *flags]

    cli(*run("unbroken"))
    at_step(monkeypatch, 2, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    cli_error(*run("out"))
    elsewhere = {"batch_size": 8, "seq_len": 128, "precision": "bf16", "lr": 0.1}

    def complete(recipe, *others, real=tuning.complete, **options):
        return real(recipe.filled_in(elsewhere), *others, **options)

    monkeypatch.setattr(tuning, "complete", complete)
    monkeypatch.setattr(pace, "_backend", lambda *_: "eager")
    cli(*run("out", "--overwrite"))
    assert last_step(tmp_path / "out")["recipe"]["attn_implementation"] == "eager"
    assert_same_update(tmp_path / "out", tmp_path / "unbroken", zoo.perturbed())


def test_resuming_a_finished_run_changes_nothing(arguments, tune, out):
    (tune("out") / "README.md").write_text("My own card.")
    shutil.rmtree(out / "checkpoints/checkpoint-4")
    before = listing(out)
    assert "Training" not in cli(*arguments(out, "--set", "log_every=3"))
    assert listing(out) == before


def test_an_output_inside_the_data_folder_resumes(zoo, arguments, tune, chats, tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    shutil.copy(chats, data)
    command = [data if word == chats else word for word in arguments(data / "runs/out")]
    at_step(monkeypatch, 2, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    cli_error(*command)
    (data / "runs/out/notes.txt").write_text("Stopped for the night.")
    assert "prepared already" in cli(*command)
    assert not changed(data / "runs/out", tune("unbroken"))


def test_a_users_files_in_training_checkpoints_outlive_rotation_and_a_new_start(arguments, out, monkeypatch):
    at_step(monkeypatch, 4, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    cli_error(*arguments(out, *LONGER))
    mine = {
        f"checkpoints/{name}": b"mine"
        for name in ("2025-results.json", "checkpoint-2/b.txt", "checkpoint-99/README.md")
    }
    for name in mine:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(b"mine")
    assert "unfinished run in" in cli(*arguments(out, *LONGER, "--seed", 1, "--overwrite"))
    assert mine.items() <= listing(out).items()
    assert list(listing(out / "checkpoints/checkpoint-2")) == ["b.txt"] and saved_steps(out) == [2, 10, 12, 99]
    assert "discarded" not in cli(*arguments(out, "--overwrite"))


def test_an_interrupted_overwrite_leaves_the_earlier_result_and_can_go_on(arguments, tune, out, monkeypatch):
    before = listing(tune("out"))
    at_step(monkeypatch, 2, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    assert "run the same command again" in cli_error(*arguments(out, "--seed", 1, "--overwrite"))
    assert "Training" not in cli(*arguments(out))  # the finished run, by its own settings
    assert before == listing(out)
    assert "step 1/4" not in cli(*arguments(out, "--seed", 1, "--overwrite"))
    assert last_step(out)["recipe"]["seed"] == 1 and list(out.parent.iterdir()) == [out]


def test_another_command_says_that_it_discards_an_unfinished_run(zoo, arguments, out, monkeypatch):
    at_step(monkeypatch, 2, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    cli_error(*arguments(out))
    assert "--overwrite" in cli_error("convert", zoo.source("llama"), out)
    assert "unfinished run in" in cli("convert", zoo.source("llama"), out, "--overwrite")
    assert listing(out) == listing(zoo.converted())
    assert "already exists" in cli_error(*arguments(out))


def test_a_full_temporary_folder_is_named(arguments, out):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
    try:
        with pytest.raises(diffattn.OutputError, match="TMPDIR"):
            diffattn.finetune(arguments(out)[1], out, dry_run=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_state_before(arguments, out, monkeypatch):
    def poison(trainer):
        trainer.model.get_base_model().model.norm.register_forward_hook(lambda module, args, output: output * torch.nan)

    at_step(monkeypatch, 4, poison)
    assert "not finite at step 4" in cli_error(*arguments(out, *LONGER))
    assert saved_steps(out) == [2, 3]
    assert all(
        t.isfinite().all() for t in tiny.load_file(out / "checkpoints/checkpoint-3/adapter_model.safetensors").values()
    )
    assert not (out / "config.json").exists()


def test_running_out_of_memory_names_the_flags(arguments, out, monkeypatch):
    at_step(monkeypatch, 1, lambda trainer: torch.empty(1 << 50))
    message = cli_error(*arguments(out, "--micro-batch-size", 2, "--set", "gradient_checkpointing=false"))
    assert "--micro-batch-size" in message and "--seq-len" in message
    assert "prepared already" in cli(*arguments(out, "--lr", 0.1))  # no training binds it


def test_out_of_memory_later_names_the_settings_that_let_the_run_go_on(zoo, arguments, tune, out, monkeypatch):
    arguments, tune = (partial(call, model=zoo.smallest_converted()) for call in (arguments, tune))
    at_step(monkeypatch, 4, lambda trainer: torch.empty(1 << 50))
    flags = LONGER[:-2]  # dropout's masks depend on the size of a micro-batch
    message = cli_error(*arguments(out, *flags, "--set", "gradient_checkpointing=false"))
    going_on, _, starting_again = message.partition("If that fails")
    assert "gradient_checkpointing=true" in going_on and "same command" in going_on and "--seq-len" not in going_on
    assert "--overwrite" in starting_again and "--seq-len" in starting_again
    cli(*arguments(out, *flags, "--micro-batch-size", 1, "--set", "gradient_checkpointing=true"))
    assert_same_update(out, tune("unbroken", *flags), arguments(out)[1])


def test_out_of_memory_it_steps_down_by_itself_to_the_same_weights(zoo, chats, tmp_path, out, monkeypatch):
    start, tried = zoo.smallest_converted(), []
    usual = {"data": chats, "max_steps": 3, "seq_len": 96, "batch_size": 4, "lr": 3e-3, "save_every": 1}
    unbroken = diffattn.finetune(start, tmp_path / "unbroken", **usual).output

    def is_too_much(trainer):
        tried.append((trainer.args.per_device_train_batch_size, trainer.model.is_gradient_checkpointing))
        return tried[-1] != (1, True)

    monkeypatch.setattr(job, "left_open", lambda *_, **__: pace.FOR_SPEED)  # as on a GPU
    short_of_memory(monkeypatch, 2, is_too_much)
    recipe = diffattn.finetune(start, out, **usual).recipe
    assert list(dict.fromkeys(tried)) == [(4, False), (2, False), (1, False), (1, True)]
    assert (recipe["micro_batch_size"], recipe["gradient_checkpointing"]) == (1, True)
    assert_same_update(out, unbroken, start)
    halved = diffattn.finetune(start, tmp_path / "halved", **usual | {"batch_size": 2}).output
    assert update_distance(halved, unbroken, start) > 10 * UPDATE
    assert [entry["step"] for entry in log(out)] == [entry["step"] for entry in log(unbroken)]


def fill_disk(*args, **kwargs):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_checkpoints_outlive_a_full_disk_and_a_failed_merge(zoo, arguments, tune, out, monkeypatch):
    arguments, tune = (partial(call, model=zoo.smallest_converted()) for call in (arguments, tune))
    with monkeypatch.context() as patch:
        at_step(patch, 4, lambda trainer: patch.setattr(torch, "save", fill_disk))
        assert "same command again" in cli_error(*arguments(out, *LONGER))
    assert saved_steps(out) == [2]
    with monkeypatch.context() as patch:
        patch.setattr(result, "write_model", fill_disk)
        assert "disk filled up" in cli_error(*arguments(out, *LONGER))
    assert saved_steps(out) == [10, 12] and not (out / "config.json").exists()
    assert "Training" not in cli(*arguments(out, *LONGER))
    assert not changed(out, tune("unbroken", *LONGER))


def test_an_output_inside_the_model_is_refused(zoo, arguments):
    assert "overlaps" in cli_error(*arguments(zoo.perturbed() / "tuned"))


def test_the_model_is_freed_when_the_run_ends(tune, monkeypatch):
    models = []
    at_step(monkeypatch, 1, lambda trainer: models.append(weakref.ref(trainer.model.get_base_model().lm_head)))
    tune("out")
    assert models[0]() is None


def test_overwrite_with_another_model_replaces_the_result(zoo, tune):
    flags = ["--set", "held_out_examples=0", "--overwrite"]  # so that only the model tells the runs apart
    tune("out", *flags)
    assert not changed(tune("out", *flags, model=zoo.converted()), tune("fresh", *flags, model=zoo.converted()))


def test_overwrite_leaves_nothing_of_the_earlier_run(zoo, tune):
    tune("out", "--max-steps", 6)
    tuned = tune("out", "--recipe", "second-map", "--overwrite")
    assert saved_steps(tuned) == [4] and not (tuned / "adapter").exists()
    cli("convert", zoo.source("llama"), tuned, "--overwrite")
    assert listing(tuned) == listing(zoo.converted())


def test_a_discarded_run_does_not_decide_the_defaults_of_the_next(zoo, out, tmp_path, monkeypatch):
    def write(repeats):
        rows = [{"prompt": f"Say {n}." + " Please." * repeats, "completion": str(n)} for n in range(8)]
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    flags = ["--data", tmp_path / "rows.jsonl", "--max-steps", 2, "--set", "save_every=1", "--set", "pack_len=64"]
    command = ["finetune", zoo.smallest(), out, *flags, "--overwrite"]
    write(1)
    at_step(monkeypatch, 1, lambda trainer: os.kill(os.getpid(), signal.SIGINT))
    cli_error(*command)
    write(12)
    cli(*command)
    assert last_step(out)["recipe"]["seq_len"] > 64
