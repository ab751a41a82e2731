"""What a run is, is decided once: its arms, their roles, and the control of each."""

import json
import os
import shutil
import signal

import pytest
import yaml
from peft import LoraConfig, get_peft_model

import diffattn
from diffattn.core.typed_json import from_json, to_json
from diffattn.runs.plan import Plan
from tests.support.processes import cli, cli_error, listing
from tests.support.runs import at_step, changed, last_step, trained
from tests.support.tiny import edit_weights, load, with_untrained_end

pytestmark = pytest.mark.slow

SCORING = {"tasks": "perplexity", "lengths": [16], "samples": 1, "ablation": False}
BRIEF = ["--max-steps", 2, "--tasks", "perplexity", "--lengths", 16, "--samples", 1, "--no-ablation"]


def write_rows(path, count):
    rows = ({"prompt": f"Where is box {n}?", "completion": f"On shelf {n % 7}."} for n in range(count))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("rows") / "boxes.jsonl", 200)


@pytest.fixture
def plan_of(zoo, rows, out):
    def dry_run(source=None, **options):
        options = {"data": rows, "control": True, **SCORING} | options
        return diffattn.retrofit(source or zoo.source("llama"), out, dry_run=True, **options).plan

    return dry_run


def pairs_in(plan):
    return {pair.arm: pair.against for pair in plan.deciding}


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "own",
    [{"variant": "paper"}, {"kl_weight": 0.5}, {"max_steps": 3}, {"max_rows": 150}, {"lora_rank": 4}, {"lr": 0.02}],
    ids=str,
)
def test_an_arm_with_another_objective_data_or_schedule_gets_a_control_of_its_own(plan_of, own):
    plan = plan_of(arms={"usual": {}, "late": {"layers": [2], "lambda_lr": 0.1}, "other": own})
    assert pairs_in(plan) == {"usual": "control", "late": "control", "other": "control-other"}
    for name in ("usual", "other"):
        ours, control = plan.arm(name).trained, plan.arm(pairs_in(plan)[name]).trained
        assert (ours.data, ours.rates) == (control.data, control.rates)
        assert to_json(ours.recipe) | {"lora_rank": 16} == to_json(control.recipe)
        assert control.match.lora_rank == ours.recipe.lora_rank
    assert len(plan.data) == 1 + ("max_rows" in own)


def test_the_commands_settings_are_the_defaults_of_its_arms(plan_of):
    arms = {"a": {"lora-rank": 2, "variant": "shared"}, "b": None, "c": {"recipe": "attention", "lr": [1e-4, 2e-4]}}
    plan = plan_of(arms=arms, variant="split", lora_rank=4, lambda_init=0.3, control=False)
    assert [arm.kind for arm in plan.trained_arms] == ["shared", "split", "split"]
    assert [arm.trained.recipe.lora_rank for arm in plan.trained_arms[:2]] == [2, 4]
    assert {arm.changes["lambda_init"] for arm in plan.trained_arms} == {0.3}
    assert [arm.start for arm in plan.trained_arms] == ["converted-a", "converted-b", "converted-b"]
    assert plan.arm("c").trained.recipe.trains == "attention" and plan.arm("c").trained.rates == [1e-4, 2e-4]
    assert to_json(from_json(Plan, json.loads(json.dumps(to_json(plan))))) == to_json(plan)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arms": {}}, "takes names with their settings"),
        ({"arms": ["late"]}, "takes names with their settings"),
        ({"arms": {"../a": {}}}, "names a folder"),
        ({"arms": {"Control": {}}}, "needs the name Control"),
        ({"arms": {"a": {}, "A": {}}}, "would be written to the folder a"),
        ({"arms": {"a": {"seed": 1}}}, "cannot set `seed`"),
        ({"arms": {"a": {"variant": "v3"}}}, "must be one of"),
        ({"arms": {"a": {"lora_rnak": 2}}}, "Did you mean `lora_rank`"),
        ({"arms": {"a": {"layers": "0-9"}}}, "--layers takes"),
        ({"arms": {"a": {"recipe": "full", "lora_rank": 2}, "b": {"lora_rank": 2}}}, "`lora_rank` has no effect"),
        ({"arms": {"a": {}}, "variant": "split,v2"}, "both name the arms"),
    ],
)
def test_a_mistake_in_the_arms_is_named(plan_of, options, message):
    with pytest.raises(diffattn.SettingsError, match=message):
        plan_of(**options)


def test_named_arms_are_killed_go_on_and_then_do_nothing(zoo, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(
        f"source: {zoo.smallest()}\noutput: 1.10\ndata: {rows}\ncontrol: yes\nseeds: 2\n"
        "arms:\n  no: {layers: [0]}\n  007: {variant: shared, max_rows: 150}\n"
    )
    command, run = ["retrofit", "--config", "run.yaml", *BRIEF], tmp_path / "1.10"
    assert "007 (retrofit, in 007-seed0, 007-seed1)" in cli(*command, "--dry-run") and not run.exists()
    at_step(monkeypatch, 1, lambda trainer: os.kill(os.getpid(), signal.SIGTERM))
    cli_error(*command)
    assert len(trained(cli(*command))) == 8
    results = json.loads((run / "report/results.json").read_text())
    assert results["headline"]["pairs"] == [["no", "control"], ["007", "control-007"]]
    assert last_step(run / "007-seed1")["data"] == last_step(run / "control-007-seed0")["data"]
    assert last_step(run / "007-seed1")["data"] != last_step(run / "control-seed0")["data"]
    assert list(yaml.safe_load((run / "report/command.yaml").read_text())["arms"]) == ["no", "007"]
    before = stamps(run)
    cli(*command)
    cli(*command, "--overwrite")
    assert stamps(run) == before


def test_a_pretraining_takes_named_arms(arguments, out, tmp_path):
    (file := tmp_path / "run.yaml").write_text("arms: {low: {variant: shared, lambda_init: 0.2}, long: {max_steps: 6}}")
    command = arguments(out, "--control", "--config", file)
    assert trained(cli(*command)) == ["low", "long", "control", "control-long"]
    assert [last_step(out / name)["steps"] for name in ("low", "control", "long", "control-long")] == [4, 4, 6, 6]
    assert load(out / "low").config.diff_lambda_init == 0.2 and len(list(out.glob("data*"))) == 1


def test_a_larger_variant_that_is_added_does_not_get_a_smaller_control(zoo, rows, out):
    command = ["retrofit", zoo.smallest(), out, "--data", rows, *BRIEF, "--control"]
    cli(*command, "--variant", "grouped")
    assert trained(cli(*command, "--variant", "grouped,split")) == ["split", "control-split"]
    for ours, control in (("model", "control"), ("split", "control-split")):
        assert last_step(out / ours)["trained_parameters"] == pytest.approx(
            last_step(out / control)["trained_parameters"], rel=0.01
        )


def test_a_source_that_was_tuned_before_is_no_control(zoo, rows, tmp_path, out):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(load(zoo.smallest()), config).save_pretrained(tmp_path / "adapter")
    for control, against in ((False, "source"), (True, "control")):
        found = diffattn.retrofit(tmp_path / "adapter", out, data=rows, control=control, max_steps=2, **SCORING)
        headline = found.results["headline"]
        assert (headline["pairs"], headline["has_control"]) == ([["retrofit", against]], control)


def test_a_base_model_whose_end_of_turn_is_trained_goes_on_with_its_own_run(rows, tmp_path, out):
    command = ["retrofit", with_untrained_end(tmp_path / "base", num_hidden_layers=1), out, "--data", rows, *BRIEF]
    cli(*command)
    assert trained(cli(*command, "--control")) == ["control"] and trained(cli(*command, "--control")) == []
    ours, control = last_step(out / "model"), last_step(out / "control")
    assert ours["recipe"]["token_rows"] == control["recipe"]["token_rows"] != []
    assert control["trained_parameters"] == pytest.approx(ours["trained_parameters"], rel=0.002)


@pytest.mark.parametrize("file", ["model.safetensors", "chat_template.jinja"])
def test_a_source_that_changes_during_the_run_stops_it(zoo, rows, tmp_path, out, monkeypatch, file):
    source = shutil.copytree(zoo.smallest(), tmp_path / "source")
    before = (source / file).read_bytes()

    def save_again(trainer):
        (source / "notes.txt").write_text("This file does not count.")
        if file == "model.safetensors":
            edit_weights(source, lambda tensors: tensors["model.norm.weight"].add_(1))
        else:
            (source / file).write_text("Be brief. " + before.decode())

    command = ["retrofit", source, out, "--data", rows, *BRIEF, "--control"]
    at_step(monkeypatch, 2, save_again)
    assert f"{file} changed while" in cli_error(*command) and not (out / "control/config.json").exists()
    (source / file).write_bytes(before)
    assert "step 1/2" not in cli(*command).partition("Training control")[0]
    assert "model.norm.weight" not in changed(out / "control", zoo.smallest())


@pytest.mark.parametrize(("count", "tested"), [(160, 6), (200, 6), (320, 8)])
def test_choosing_a_rate_leaves_the_verdict_its_rows(zoo, tmp_path, out, count, tested):
    data = write_rows(tmp_path / "rows.jsonl", count)
    found = diffattn.retrofit(zoo.smallest(), out, data=data, lr=[1e-3, 1e-2], max_steps=1, **SCORING)
    table = found.to_pandas()
    assert set(table[table.measure == "held_out.loss"].samples) == {tested}
    assert last_step(found.model.output)["held_out"] == count // 20 - tested


def test_a_sweep_that_could_not_conclude_is_refused_before_any_training(zoo, tmp_path, out):
    data = write_rows(tmp_path / "rows.jsonl", 140)
    message = cli_error("retrofit", zoo.smallest(), out, "--data", data, *BRIEF, "--lr", "1e-3,1e-2")
    assert "the verdict 6 others, but there are 7" in message and not out.exists()


def test_a_card_loses_its_verdict_when_another_rate_does_better(zoo, rows, out):
    command = ["retrofit", zoo.smallest(), out, "--data", rows, *BRIEF]
    cli(*command, "--lr", 1e-6)
    assert "retrofit against source" in (out / "model/README.md").read_text()
    cli(*command, "--lr", "1e-6,1e-2")
    answer = json.loads((out / "report/results.json").read_text())["advice"]["answer"]
    assert "against source" not in (out / "model/README.md").read_text()
    assert json.loads((out / "model-lr0.01/diffattn.json").read_text())["evaluation"][0].endswith(answer)


def test_overwrite_loses_only_what_is_obsolete(zoo, rows, out, monkeypatch):
    def run(rank, **options):
        arms = {"a": {"lora_rank": rank}, "b": {}}
        return diffattn.retrofit(zoo.smallest(), out, data=rows, arms=arms, max_steps=3, **SCORING, **options)

    def stop_in_b(trainer, *args, real=diffattn.finetuning.trainer.DiffTrainer.training_step):
        steps.append((trainer.checkpoints.folder.parent.name, trainer.state.global_step))
        if steps[-1] == ("b", 1):
            os.kill(os.getpid(), signal.SIGTERM)
        return real(trainer, *args)

    steps = []
    monkeypatch.setattr(diffattn.finetuning.trainer.DiffTrainer, "training_step", stop_in_b)
    with pytest.raises(diffattn.TrainingError):
        run(2)
    before = listing(out)
    with pytest.raises(diffattn.SettingsError, match="`lora_rank` was 2 and is now 4"):
        run(4)
    assert listing(out) == before
    steps.clear()
    run(4, overwrite=True)
    assert list(dict.fromkeys(steps)) == [("a", 0), ("a", 1), ("a", 2), ("b", 2)]


def test_a_damaged_plan_is_named_and_reaches_no_other_folder(zoo, rows, out):
    command = ["retrofit", zoo.smallest(), out, "--data", rows, *BRIEF]
    cli(*command)
    whole = (file := out / "checkpoints/run.json").read_text()
    for damaged in (whole.replace('"folder": "model"', '"folder": "../model"'), whole.replace('"trials"', '"tries"')):
        file.write_text(damaged)
        assert "run.json is damaged" in cli_error(*command)
