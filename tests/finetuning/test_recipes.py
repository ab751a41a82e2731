"""Each recipe trains what it says, and what is written is what was trained."""

from dataclasses import asdict

import pytest
import torch
import yaml
from accelerate.commands.config.config_args import load_config_from_file
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file

import diffattn
from diffattn.devices.hardware import Hardware
from diffattn.finetuning import training
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.planning.defaults import complete
from diffattn.planning.requests import RECIPES, read_request
from diffattn.planning.yaml_files import read_settings
from diffattn.weights.opening import open_model
from diffattn.weights.recipe import Recipe
from tests.support import tiny
from tests.support.bad_input import ALIAS_BOMB
from tests.support.processes import ROOT, cli, cli_error
from tests.support.runs import changed, last_step, log, weights
from tests.support.tiny import load, logits
from tests.support.tolerances import BF16, SHIFTED, assert_differs, assert_same


@pytest.fixture
def trainers(monkeypatch):
    """The `Trainer` of each run, for a look at the live model."""
    built = []

    def build(*arguments, real=training._build_trainer):
        built.append(real(*arguments))
        return built[-1]

    monkeypatch.setattr(training, "_build_trainer", build)
    return built


def live_logits(trainer):
    model = trainer.model.get_base_model() if isinstance(trainer.model, PeftModel) else trainer.model
    return logits(model.eval())


def is_new(name):
    return ".twin." in name or ".diff_mix." in name


TRAINED = {
    "lora": lambda name: name.endswith("_proj.weight") or ".diff_mix." in name,
    "second-map": is_new,
    "attention": lambda name: ".self_attn." in name,
    "full": lambda name: True,
    "temperature": lambda name: ".q_proj." in name,
}


@pytest.mark.parametrize("recipe", TRAINED)
@pytest.mark.slow
def test_the_merged_output_is_the_trained_model(zoo, tune, trainers, recipe):
    start = zoo.source("llama") if recipe == "temperature" else zoo.converted()
    tuned = tune("out", "--recipe", recipe, "--lr", 0.01 if recipe == "temperature" else 0.003, model=start)
    assert changed(tuned, start) == set(filter(TRAINED[recipe], weights(start)))
    assert last_step(tuned)["trained_parameters"] == trainers[0].get_num_trainable_parameters()
    assert last_step(tuned)["loss_after"] < last_step(tuned)["loss_before"]
    assert_same(logits(load(tuned)), live_logits(trainers[0]))
    assert_differs(logits(load(tuned)), logits(load(start)))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_every_new_tensor_moves_and_the_adapter_alone_restores_it(zoo, tune, tmp_path, variant, precision):
    start = diffattn.convert(zoo.shallow(), tmp_path / "start", variant=variant, verify=False).output
    tuned = tune("out", "--batch-size", 1, "--set", f"precision={precision}", "--set", "lambda_lr=1e-4", model=start)
    assert {name for name in weights(start) if is_new(name) and "bias" not in name} <= changed(tuned, start)
    assert all(tensor.dtype == torch.float32 for name, tensor in weights(tuned).items() if ".diff_mix." in name)
    assert all(layer.distance > 0 for layer in diffattn.inspect(tuned).layers)
    for restored in (
        PeftModel.from_pretrained(load(start), tuned / "adapter"),
        AutoPeftModelForCausalLM.from_pretrained(tuned / "adapter"),
    ):
        assert_same(logits(restored), logits(load(tuned)))
        state = restored.merge_and_unload().state_dict()
        assert all(torch.equal(state[name], tensor) for name, tensor in weights(tuned).items() if ".diff_mix." in name)


@pytest.mark.slow
def test_a_bf16_checkpoint_keeps_its_dtype_and_loses_no_update(tmp_path, tune, trainers):
    source = tiny.save(tiny.random_model("llama").bfloat16(), tmp_path / "source")
    tuned = tune("out", model=diffattn.convert(source, tmp_path / "converted").output)
    assert load(tuned, dtype="auto").dtype == torch.bfloat16
    live = live_logits(trainers[0])
    assert_same(logits(load(tuned)), live, SHIFTED)
    assert_differs(logits(load(tuned, dtype=torch.bfloat16).float()), live, 2 * SHIFTED)


@pytest.mark.slow
def test_qlora_trains_in_4_bits_and_merges_into_the_unquantized_weights(tmp_path, tune, trainers):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    source = tiny.save(
        tiny.random_model("llama", hidden_size=64, num_attention_heads=4, num_key_value_heads=2), tmp_path / "source"
    )
    start = diffattn.convert(source, tmp_path / "converted").output
    tuned = tune("out", "--recipe", "qlora", model=start)
    attention = trainers[0].model.get_base_model().model.layers[0].self_attn
    assert isinstance(attention.twin.q_proj.base_layer, bitsandbytes.nn.Linear4bit)
    assert attention.diff_mix.g.dtype == torch.float32
    assert last_step(tuned)["loss_after"] < last_step(tuned)["loss_before"]
    assert_same(logits(load(tuned)), logits(PeftModel.from_pretrained(load(start), tuned / "adapter")))
    assert_differs(logits(load(tuned)), logits(load(start)), BF16)


@pytest.mark.slow
def test_lambda_has_its_own_rate_and_no_decay(zoo, tune):
    flags = ["--max-steps", 1, "--set", "lambda_lr=0.05", "--set", "weight_decay=10", "--recipe", "attention"]
    before, after = weights(zoo.perturbed()), weights(tune("out", *flags))
    gain, output = (f"model.layers.2.self_attn.{name}" for name in ("diff_mix.gain", "o_proj.weight"))
    assert (after[gain] - before[gain]).abs().tolist() == pytest.approx([0.05] * 9, rel=1e-2)  # Adam's first step
    assert after[output].norm() / before[output].norm() == pytest.approx(1 - 10 * 3e-3, abs=2e-3)


@pytest.mark.parametrize("recipe", ["lora", "full"])
@pytest.mark.slow
def test_the_kl_term_keeps_the_model_near_its_start(zoo, tune, recipe):
    def drift(weight):
        flags = ["--recipe", recipe, "--max-steps", 12, "--lr", 1e-3, "--kl-weight", weight]
        tuned = tune(str(weight), *flags, model=zoo.smallest_converted())
        ids = torch.tensor(
            [tiny.tokenizer()("<|im_start|>user\nCount to 7.<|im_end|>\n<|im_start|>assistant\n123").input_ids]
        )
        start, end = (logits(load(folder), ids)[0, -4:].log_softmax(-1) for folder in (zoo.smallest_converted(), tuned))
        return (start.exp() * (start - end)).sum().item(), log(tuned)[1]["loss"]

    (free, first_loss), (held, same_first_loss) = drift(0), drift(30)
    assert held < free / 3
    assert same_first_loss == pytest.approx(first_loss, abs=1e-4)  # the teacher is the starting model


@pytest.mark.slow
def test_the_paper_variants_norm_is_calibrated_and_ramped_in(zoo, tune, tmp_path):
    start = zoo.converted("llama", "paper")
    frozen = ["--lr", 1e-9, "--set", "lambda_lr=1e-9"]
    tuned = tune(
        "out", *frozen, "--set", "norm_ramp=1", "--set", "save_every=1", "--set", "keep_checkpoints=4", model=start
    )
    blend = "base_model.model.model.layers.0.self_attn.diff_mix.norm_blend"
    saved = [load_file(tuned / f"checkpoints/checkpoint-{step}/adapter_model.safetensors") for step in (1, 2, 3, 4)]
    assert [state[blend].item() for state in saved] == [0.25, 0.5, 0.75, 1.0]
    assert last_step(tuned)["recipe"]["kl_weight"] > 0

    ids = torch.tensor([tiny.tokenizer()("<|im_start|>user\nCount to 7. Please.<|im_end|>\n").input_ids])
    exact, calibrated, raw = load(start), load(tuned), load(start)
    for layer in raw.model.layers:
        layer.self_attn.diff_mix.norm_blend.fill_(1)
    assert (logits(calibrated, ids) - logits(exact, ids)).norm() < 0.7 * (logits(raw, ids) - logits(exact, ids)).norm()
    assert diffattn.export(tuned, tmp_path / "exported", to="diffllama").logit_difference < 1e-4
    assert last_step(tune("again", "--max-steps", 1, model=tuned))["recipe"]["kl_weight"] == 0  # nothing left to ramp


@pytest.mark.parametrize("recipe", ["lora", "second-map"])
@pytest.mark.slow
def test_a_matched_control_trains_as_many_parameters(zoo, tune, trainers, recipe):
    tuned = tune("tuned", "--recipe", recipe, "--max-steps", 1)
    control = tune("control", "--match", tuned, model=zoo.source("llama"))
    assert last_step(control)["trained_parameters"] == pytest.approx(last_step(tuned)["trained_parameters"], abs=108)
    assert last_step(control)["data"] == last_step(tuned)["data"]
    assert_same(logits(load(control)), live_logits(trainers[1]))
    assert not list(control.glob("*.py"))


def test_a_flag_beats_the_file_which_beats_the_default(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "extends: full\r\nseed: &n 3\r\nseq-len: 64\r\nweight_decay: 1e-2\r\nlog_every: *n", "utf-8-sig"
    )
    recipe = read_request(tmp_path / "mine.yaml", {"seed": 5, "lr": None}).recipe
    assert (recipe.trains, recipe.lr, recipe.seed, recipe.seq_len, recipe.weight_decay) == ("full", 2e-5, 5, 64, 0.01)
    assert set(RECIPES) == {*TRAINED, "qlora"}


@pytest.mark.parametrize(
    ("recipe", "settings", "weight", "rate"),
    [
        ("lora", {}, 0.5, 1e-3),
        ("lora", {}, 0.1, 5e-4),
        ("qlora", {}, 0.04, 2e-4),
        ("lora", {}, 0.005, 1e-4),
        ("lora", {"lr": 5e-5}, 0.125, 5e-5),
        ("lora", {"trains": "full"}, 0.125, 2e-4),
        ("full", {}, 0.125, 2e-5),
    ],
)
def test_only_loras_default_rate_goes_by_the_size_of_the_weights(source, out, recipe, settings, weight, rate):
    tiny.edit_weights(source, lambda tensors: [tensor.normal_(0, weight) for tensor in tensors.values()])
    for folder in (source, diffattn.convert(source, out, variant="v2", verify=False).output):
        request = read_request(recipe, settings)
        assert complete(request.recipe, open_model(folder), Hardware.detect(), generated=True).lr == rate


@pytest.mark.slow
def test_the_recorded_recipe_can_be_used_again(tune, tmp_path):
    first = tune("first", "--seed", 4)
    (tmp_path / "again.yaml").write_text(yaml.safe_dump(last_step(first)["recipe"]))
    assert not changed(tune("second", "--recipe", tmp_path / "again.yaml"), first)


def test_a_recipe_file_and_a_whole_recipe_may_hold_idle_settings(zoo, out, tmp_path, caplog):
    chosen = {"max_steps": 1, "seq_len": 200, "held_out_examples": 0, "lambda_lr": 0.1}  # a plain model has no λ
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(chosen))
    for given in ({"recipe": tmp_path / "mine.yaml"}, asdict(Recipe(**chosen))):
        caplog.clear()
        diffattn.finetune(zoo.smallest(), out, dry_run=True, **given)
        assert caplog.text.count("has no effect") == caplog.text.count("`lambda_lr` has no effect") == 1
    with pytest.raises(diffattn.SettingsError, match="`lambda_lr` has no effect"):
        diffattn.finetune(zoo.smallest(), out, dry_run=True, **chosen)


def test_text_in_a_file_stays_as_it_was_written(tmp_path):
    (path := tmp_path / "run.yaml").write_text("output: 1.10\ncolumns: {text: no, label: }\ndata: [007, 2027-01-01]")
    expected = {"output": "1.10", "columns": {"text": "no", "label": None}, "data": ["007", "2027-01-01"]}
    assert read_settings(path) == expected


def test_settings_given_as_text_equal_those_given_as_values():
    text = {"lr": "1e-3", "max_steps": "2e1", "pack": "False", "report_to": "wandb, tensorboard,", "epochs": "2"}
    values = {"lr": 0.001, "max_steps": 20, "pack": False, "report_to": ["wandb", "tensorboard"], "epochs": 2.0}
    assert repr(read_request("lora", text).recipe) == repr(Recipe(**values))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lora_rnak: 4", "no setting `lora_rnak` in .*Did you mean `lora_rank`"),
        ("lora_rank: 0", "`lora_rank` in .* is '0'"),
        ("lr: .nan", "`lr`"),
        ("lr: 0,001", "`lr`"),
        ("lr: yes", "`lr` .* should be a number"),
        ("lora_rank: 2.5", "should be a whole number"),
        ("lora_rank: yes", "should be a whole number"),
        ("lora_rank: .inf", "should be a whole number"),
        ("lr: .inf", "should be a number"),
        ("warmup: .nan", "should be a number"),
        ("pack: ''", "true or false"),
        ("pack: 2", "true or false"),
        ("seed: 4294967296", "below 2³²"),
        ("lora_rank:", "should be a whole number"),
        ("warmup: 1", "below 1"),
        ("pack: maybe", "true or false"),
        ("scheduler: [linear]", "one of cosine"),
        ("report_to: {a: b}", "a list"),
        ("prompt: [3]", "should be text"),
        ("seed: 1\nseed: 2", "`seed` twice"),
        ("prompt: no slots", "must contain {context} and {question}"),
        ("extends: other", "`extends`"),
        (ALIAS_BOMB, "with its aliases written out"),
        (
            ALIAS_BOMB.replace("[*", "{<<: [*").replace("]\n", "]}\n").replace("[x, x]}", "{x: x}"),
            "aliases written out",
        ),
        ("report_to: &a [*a]", "nested too deeply"),
        ("report_to: " + "[" * 50_000, "nested too deeply"),
        ("seed: 1\n" + "#" * 1_000_000 + "\nseed: 2", "longer than the limit"),
        ("", "setting: value"),
        ("- lora", "setting: value"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_recipe_is_refused(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(diffattn.SettingsError, match=message):
        read_request(tmp_path / "bad.yaml", {})


@pytest.mark.parametrize(
    ("family", "flags", "message"),
    [
        (None, ["--recipe", "temperature"], "control for plain models"),
        (None, ["--recipe", "absent"], "no recipe absent"),
        (None, ["--set", "colour=red"], "no setting `colour`"),
        (None, ["--seq-len", 999], "context is 256"),
        (None, ["--recipe", "full", "--set", "load_in_4bit=true"], "needs `trains: lora`"),
        (None, ["--set", "attn_implementation=magic"], "magic"),
        (None, ["--set", "report_to=nowhere"], "nowhere"),
        (None, ["--max-steps", 10**12], "at most 100,000,000 sequences"),
        ("llama", ["--recipe", "second-map"], "no second map"),
    ],
)
def test_settings_that_do_not_fit_are_refused(zoo, arguments, out, family, flags, message):
    assert message in cli_error(*arguments(out, *flags, model=family and zoo.source(family)))
    shows_on_loading = message == "magic"  # by then the data is prepared, and is kept
    assert [path.name for path in out.parent.glob("*/*")] == ["checkpoints"] * shows_on_loading


@pytest.mark.parametrize("name", [path.stem for path in sorted(ROOT.glob("diffattn/finetuning/presets/*.yaml"))])
def test_accelerate_reads_each_preset(name):
    config = load_config_from_file(cli("preset", name).strip())
    assert config.mixed_precision == "bf16"
    assert (config.num_processes == 1) == (name == "one-gpu")
