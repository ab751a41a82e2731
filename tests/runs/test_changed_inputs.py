"""Change any one input of a finished run. The result is that of a fresh run, or the command names the change."""

import json
import random
import shutil
from pathlib import Path

import pytest

import diffattn
from tests.support.processes import listing
from tests.support.rows import write_text
from tests.support.tiny import CHATML, edit_weights

pytestmark = pytest.mark.slow

SCORING = {"tasks": "perplexity", "text": "text.txt", "lengths": [16], "samples": 1, "ablation": False}
TRAINING = {"data": "rows.jsonl", "max_steps": 2, "held_out_examples": 8, "warmup": 0.5}
COMMANDS = {
    "finetune": {"model": "source", **TRAINING},
    "evaluate": {"models": ["source", "other"], "test": "rows.jsonl", **SCORING},
    "retrofit": {"source": "source", "control": True, **TRAINING, **SCORING},
    "pretrain": {"config": "source", "control": True, "seq_len": 64, "batch_size": 2, **TRAINING, **SCORING},
}
TRAINS = ("finetune", "retrofit", "pretrain")
COMPARES = ("retrofit", "pretrain")


def setting(name, *values, words=None):
    return lambda options, rng: options.update({name: rng.choice(values)}) or words or f"`{name}`"


def dropped(name):
    return lambda options, rng: options.pop(name) and f"`{name}`"


def edited(name, words):
    """One letter, anywhere, so that the file keeps its size."""

    def edit(options, rng):
        text = Path(name).read_text()
        at = rng.choice([at for at in range(len(text)) if text.startswith(" key", at)])
        Path(name).write_text(text[:at] + " kex" + text[at + 4 :])
        return words

    return edit


def longer_rows(options, rng):
    """Every default that goes by the data has to be decided again."""
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("key", "key" + " and key" * rng.randint(3, 5)))
    return "the data changed"


def one_weight(options, rng):
    edit_weights(Path("source"), lambda tensors: tensors[rng.choice(sorted(tensors))].view(-1)[-1].add_(0.5))
    return "the model"


def eval_data(options, rng):
    options.update(eval_data="text.txt", held_out_examples=None)
    return "the data changed"


def template(options, rng):
    Path("source/chat_template.jinja").write_text("Be brief. " + CHATML)
    return "changed"


CHANGES = {
    "a row": (tuple(COMMANDS), edited("rows.jsonl", "the data changed|the examples changed")),
    "longer rows": (TRAINS, longer_rows),
    "a weight": (("finetune", "evaluate", "retrofit"), one_weight),
    "the template": (tuple(COMMANDS), template),
    "the text": (("evaluate", *COMPARES), edited("text.txt", "the examples changed")),
    "lr": (TRAINS, setting("lr", 0.003, 0.02)),
    "seed": (TRAINS, setting("seed", 1, 2)),
    "batch_size": (TRAINS, setting("batch_size", 3, 4, words="was")),
    "seq_len": (TRAINS, setting("seq_len", 80, 96)),
    "max_rows": (TRAINS, setting("max_rows", 150, 170)),
    "held_out_examples": (TRAINS, setting("held_out_examples", 6, 7)),
    "precision": (TRAINS, setting("precision", "bf16")),
    "weight_decay": (TRAINS, setting("weight_decay", 0.5)),
    "recipe": (("finetune", "retrofit"), setting("recipe", "attention", "full", words="`trains`")),
    "eval_data": (("finetune", "retrofit"), eval_data),
    "no warmup": (TRAINS, dropped("warmup")),
    "no max_steps": (("finetune",), dropped("max_steps")),
    "variant": (COMPARES, setting("variant", "shared", "grouped", words="would not make|`variant`")),
    "lambda_init": (("retrofit",), setting("lambda_init", 0.3)),
    "context_length": (("retrofit",), setting("context_length", 2048, words="the model changed")),
    "seeds": (COMPARES, setting("seeds", 2)),
    "no control": (COMPARES, setting("control", False, words="would not make control")),
    "samples": (("evaluate", *COMPARES), setting("samples", 2)),
    "tasks": (("evaluate", *COMPARES), setting("tasks", "perplexity,outliers")),
}
CASES = [(command, name) for name, (commands, _) in CHANGES.items() for command in commands]
QUICK = random.Random(0).sample(CASES, 8)


def run(command, output, options):
    return getattr(diffattn, command)(**options, **{"out" if command == "evaluate" else "output": output})


def outcome(folder):
    """The weights, whatever their folders are called, and all the scores and verdicts."""
    files = listing(Path(folder))
    weights = sorted(content for name, content in files.items() if name.endswith("model.safetensors"))
    results = [json.loads(content) for name, content in files.items() if name.endswith("results.json")]
    return weights, [(found["outcomes"], found["comparisons"], found["advice"]["answer"]) for found in results]


@pytest.fixture(scope="module")
def finished(zoo, tmp_path_factory):
    """A folder with the inputs, in which each command is run when it is first asked for."""
    root = tmp_path_factory.mktemp("finished")
    shutil.copytree(zoo.smallest(), root / "source")
    shutil.copytree(zoo.smallest_converted(), root / "other")
    write_text(root / "text.txt", 60)
    rows = ({"prompt": f"{n}: the key?", "completion": f"At {n % 7}."} for n in range(200))
    (root / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def with_run(command):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(root)
            if not (root / command).exists():
                run(command, command, COMMANDS[command])
        return root

    return with_run


@pytest.mark.parametrize(
    ("command", "change"), [pytest.param(*case, marks=[pytest.mark.sweep] * (case not in QUICK)) for case in CASES]
)
def test_the_result_is_that_of_a_fresh_run_or_the_change_is_named(finished, tmp_path, monkeypatch, command, change):
    monkeypatch.chdir(shutil.copytree(finished(command), tmp_path / "copy"))
    options, before = dict(COMMANDS[command]), listing(Path(command))
    words = CHANGES[change][1](options, random.Random(f"{command} {change}"))
    run(command, "fresh", options)
    has_effect = outcome("fresh") != outcome(command)
    try:
        run(command, command, options)
        assert has_effect or change == "the text"  # of which only a part is scored
    except diffattn.SettingsError as refusal:
        assert any(one in str(refusal) for one in words.split("|")) and listing(Path(command)) == before
        run(command, command, options | {"overwrite": True})
    assert outcome(command) == outcome("fresh")
