"""Every setting against every recipe: it reaches the run, or it is refused by name."""

import json
from functools import cache

import pytest
from transformers import TrainerCallback, integrations

import diffattn
from diffattn.finetuning import training
from diffattn.planning.requests import RECIPES
from diffattn.weights.recipe import SETTINGS
from tests.support.processes import cli, cli_error
from tests.support.runs import log

USUAL = {"seq_len": 40, "batch_size": 2, "prompt": "{context} {question}", "save_every": 1, "max_rows": 8}
OTHER_VALUES = {
    **{"trains": "attention", "load_in_4bit": True, "lora_rank": 2, "lora_scale": 1, "lora_dropout": 0.5},
    **{"lora_targets": "attention", "lr": 0.05, "lambda_lr": 0.05, "weight_decay": 0.5, "scheduler": "linear"},
    **{"warmup": 0.9, "max_grad_norm": 1e-9, "kl_weight": 50, "norm_ramp": 1, "epochs": 0.5, "max_steps": 1},
    **{"batch_size": 4, "seed": 3, "seq_len": 128, "pack": False, "prompt": "{question} {context}", "distractors": 1},
    **{"max_rows": 4, "held_out_examples": 0, "precision": "bf16", "micro_batch_size": 2, "log_every": 1},
    **{"gradient_checkpointing": True, "attn_implementation": "eager", "eval_every": 1, "save_every": 9},
    **{"keep_checkpoints": 1, "report_to": "tracker", "sync_each_batch": True, "token_rows": "2"},
    **{"adam_beta2": 0.1, "pack_len": 16, "equal_steps": False},
}
# These leave the weights as they are, so their effect is looked for where it belongs.
SEEN_IN = {
    "micro_batch_size": lambda trainer, out: trainer.get_train_dataloader().batch_sampler.batch_size,
    "gradient_checkpointing": lambda trainer, out: trainer.model.is_gradient_checkpointing,
    "attn_implementation": lambda trainer, out: trainer.model.config._attn_implementation,
    "log_every": lambda trainer, out: [entry["step"] for entry in log(out) if "loss" in entry],
    "eval_every": lambda trainer, out: [entry["step"] for entry in log(out) if "eval_loss" in entry],
    "save_every": lambda trainer, out: sorted(path.name for path in out.glob("checkpoints/checkpoint-*")),
    "keep_checkpoints": lambda trainer, out: len(list(out.glob("checkpoints/checkpoint-*"))),
    "report_to": lambda trainer, out: "Tracker" in trainer.callback_handler.callback_list,
}
LORA_ONLY = {"load_in_4bit", "lora_rank", "lora_scale", "lora_dropout", "lora_targets"}
ALWAYS = {"norm_ramp", "sync_each_batch"}  # these need a `paper` model, and several processes
NOT_FOR_TEMPERATURES = {"weight_decay", "equal_steps"}
REFUSED = {
    **{"lora": ALWAYS, "qlora": ALWAYS | {"trains"}, "temperature": ALWAYS | LORA_ONLY | NOT_FOR_TEMPERATURES},
    **dict.fromkeys(("second-map", "attention"), ALWAYS | LORA_ONLY),
    "full": ALWAYS | LORA_ONLY | {"token_rows"},
}


class Tracker(TrainerCallback):
    pass


@pytest.fixture(scope="module")
def observe(zoo, tmp_path_factory):
    root, trainers = tmp_path_factory.mktemp("settings"), []
    rows = [{"question": f"{n}?", "context": f"A{n}", "answer": f"A{n}"} for n in range(9)]
    (root / "rows.json").write_text(json.dumps(rows))

    @cache
    def run(recipe, **changes):
        model, out = zoo.smallest() if recipe == "temperature" else zoo.smallest_converted(), root / str(len(trainers))
        settings = USUAL | {"epochs": None if "max_steps" in changes else 1.5} | changes
        diffattn.finetune(model, out, data=root / "rows.json", recipe=recipe, **settings)
        seen = {name: look(trainers[-1], out) for name, look in SEEN_IN.items()}
        return seen | {"weights": (out / "model.safetensors").read_bytes()}

    with pytest.MonkeyPatch.context() as patch:
        real = training._build_trainer
        patch.setattr(training, "_build_trainer", lambda *args: trainers.append(real(*args)) or trainers[-1])
        patch.setitem(integrations.INTEGRATION_TO_CALLBACK, "tracker", Tracker)
        yield run


# Only these settings reach code that differs between recipes. The sweep tries every setting with each.
BY_RECIPE = {"trains", "lr", "lambda_lr", "weight_decay", "kl_weight", "gradient_checkpointing"}
CASES = [
    ("lora", {"lr", "lambda_lr", "lora_rank", "equal_steps"}),
    ("temperature", BY_RECIPE | REFUSED["temperature"]),
]
CASES += [pytest.param(recipe, OTHER_VALUES.keys(), marks=pytest.mark.sweep) for recipe in RECIPES]


@pytest.mark.parametrize(("recipe", "names"), CASES)
@pytest.mark.slow
def test_each_setting_has_an_effect_or_is_refused_by_name(observe, recipe, names):
    assert OTHER_VALUES.keys() == SETTINGS.keys() - {"data_workers"}  # which `test_workers.py` covers
    if recipe == "qlora":
        pytest.importorskip("bitsandbytes")
    own = {"qlora": {"load_in_4bit": False}, "attention": {"trains": "full"}, "temperature": {"equal_steps": True}}
    values = OTHER_VALUES | own.get(recipe, {})
    idle = []
    for name, value in ((name, values[name]) for name in sorted(names)):
        if name in REFUSED[recipe]:
            with pytest.raises(diffattn.SettingsError, match=f"`{name}"):
                observe(recipe, **{name: value})
            continue
        place = name if name in SEEN_IN else "weights"
        idle += [name] * (observe(recipe, **{name: value})[place] == observe(recipe)[place])
    assert idle == []
    assert observe(recipe, seed=0) == observe(recipe)


@pytest.mark.parametrize(
    ("family", "flags", "name"),
    [
        ("llama", ["--set", "lambda_lr=0.1"], "lambda_lr"),
        ("llama", ["--recipe", "temperature", "--set", "lambda_lr=0.1"], "lr"),
        ("mixtral", ["--set", "lora_targets=all"], "lora_targets"),
        ("llama", ["--set", "epochs=2"], "epochs"),
        ("llama", ["--eval-data", "any.jsonl", "--set", "held_out_examples=5"], "held_out_examples"),
        ("llama", ["--set", "held_out_examples=0", "--set", "eval_every=5"], "eval_every"),
        ("llama", ["--distractors", 2], "distractors"),
        ("llama", ["--prompt", "{context}{question}"], "prompt"),
    ],
)
def test_a_setting_that_the_model_or_the_data_leaves_idle_is_refused(zoo, arguments, out, family, flags, name):
    assert f"`{name}` has no effect" in cli_error(*arguments(out, *flags, model=zoo.source(family)))
    assert not list(out.parent.iterdir())


@pytest.mark.slow
def test_a_control_may_share_its_recipe_file_and_a_flag_may_shorten_it(zoo, arguments, tune, out, tmp_path):
    (tmp_path / "mine.yaml").write_text("lora_rank: 4\nlambda_lr: 0.02\nepochs: 3")
    flags = ["--recipe", tmp_path / "mine.yaml", "--match", tune("tuned", "--recipe", tmp_path / "mine.yaml")]
    control = arguments(out, *flags, "--dry-run", model=zoo.source("llama"))
    assert "Warning: `lambda_lr` has no effect" in cli(*control)
    assert "`lora_rank` has no effect" in cli_error(*control, "--lora-rank", 4)
