"""`--overwrite` loses nothing, wherever a command is killed."""

import json
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.processes import cli, cli_watched, listing
from tests.support.tiny import load

pytestmark = pytest.mark.slow

TRAINING = ["--max-steps", 2, "--seq-len", 200, "--set", "held_out_examples=1", "--set", "save_every=1"]
TRAINING += ["--set", "keep_checkpoints=1", "--batch-size", 1]
SCORING = ["--tasks", "outliers", "--lengths", 64, "--samples", 1]
# By command: its arguments, what makes the second result differ, and a part of the first path of each of its stages.
COMMANDS = {
    "convert": (
        lambda zoo, out: [zoo.smallest(), out],
        ["--variant", "shared"],
        ["tmp/model.safetensors", "tmp/diffattn.json", "tmp/mine.txt"],
    ),
    "export": (
        lambda zoo, out: [zoo.smallest_converted(), out, "--to", "stock"],
        ["--dtype", "float16"],
        ["tmp/model.safetensors", "tmp/diffattn.json", "tmp/mine.txt"],
    ),
    "finetune": (
        lambda zoo, out: [zoo.smallest_converted(), out, *TRAINING],
        ["--seed", 1],
        [
            *("train.tokens", "run.json", "checkpoint-2/trainer_state", "checkpoints/checkpoint-1/optimizer"),
            *("tmp/model.safetensors", ".out.diffattn-tmp/config.json", "tmp/mine.txt"),
        ],
    ),
    "evaluate": (
        lambda zoo, out: [zoo.smallest(), zoo.smallest_converted(), "--out", out, *SCORING],
        ["--samples", 2],
        ["run.json", "1-outliers", "tmp/report.html", "tmp/mine.txt"],
    ),
    "retrofit": (
        lambda zoo, out: [zoo.smallest(), out, "--control", "--no-ablation", *TRAINING, *SCORING],
        ["--variant", "shared", "--seed", 1],
        [
            *("train.tokens", "converted.diffattn-tmp/config", "model/checkpoints/.partial/checkpoint-2"),
            *("model.diffattn-tmp/config", "control/checkpoints/.partial/checkpoint-2", "2-outliers"),
            *("model.diffattn-scratch/README", "tmp/model/mine.txt"),
        ],
    ),
}


@dataclass
class Killer:
    """An audit hook that sends SIGKILL just before a change below `root`, once changes have matched all `signs`."""

    root: Path
    signs: list[str]

    def __call__(self, event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        is_change = writes or event in ("os.rename", "os.mkdir", "os.link", "os.remove", "os.rmdir", "shutil.rmtree")
        if is_change and str(self.root) in str(details) and self.signs[0] in f"{event} {details}":
            del self.signs[0]
            if not self.signs:
                os.kill(os.getpid(), signal.SIGKILL)


def result_of(folder):
    """The names of all files, and the content of those that do not depend on the clock."""
    files = listing(folder)
    weights = {name: content for name, content in files.items() if name.endswith((".safetensors", "README.md"))}
    scores = [json.loads(content)["outcomes"] for name, content in files.items() if name.endswith("results.json")]
    return files.keys(), weights, scores


class Overwriting:
    """A finished result with a file of the user's in each folder, and the command that replaces it."""

    def __init__(self, zoo, root, command):
        arguments, other_settings, self.stages = COMMANDS[command]
        self.out, self.earlier = root / "place/out", root / "earlier"
        cli(command, *arguments(zoo, self.out))
        for folder in [self.out, *filter(Path.is_dir, self.out.rglob("*"))]:
            (folder / "mine.txt").write_text(f"mine, in {folder.name}")
        self.old = listing(shutil.copytree(self.out, self.earlier))
        self.arguments = [command, *arguments(zoo, self.out), *other_settings]
        cli(*self.command())
        self.new = result_of(self.out)
        assert self.new != result_of(self.earlier)

    def restore(self):
        shutil.rmtree(self.out.parent)
        shutil.copytree(self.earlier, self.out)

    def command(self):
        begun = self.arguments[0] == "finetune" and (self.out / "checkpoints/replacement/checkpoints/run.json").exists()
        return [*self.arguments, "--resume" if begun else "--overwrite"]

    def killed(self, *signs):
        """Which result stands after the kill, or `None` if the command finished first."""
        if (status := cli_watched(Killer(self.out.parent, list(signs)), *self.command())) == 0:
            return None
        assert status == -signal.SIGKILL
        for config in (path for pattern in ("config.json", "*/config.json") for path in self.out.glob(pattern)):
            load(config.parent)
        if self.old.items() <= listing(self.out).items():
            return "earlier"
        assert result_of(self.out) == self.new
        return "new"

    def finish(self):
        cli(*self.command())
        assert result_of(self.out) == self.new and list(self.out.parent.iterdir()) == [self.out]
        assert {item for item in self.old.items() if item[0].endswith("mine.txt")} <= listing(self.out).items()


@pytest.mark.parametrize("command", [pytest.param(c, marks=[pytest.mark.sweep] * (c == "retrofit")) for c in COMMANDS])
def test_killed_in_each_stage_it_keeps_the_earlier_result_and_the_users_files(zoo, tmp_path, command):
    (run := Overwriting(zoo, tmp_path, command)).restore()
    for stage in run.stages:  # each rerun gets past the kill before it
        assert run.killed(stage) == "earlier", stage
    assert run.killed(run.stages[-1], "shutil.rmtree") == "new"
    assert result_of(run.out) == run.new
    run.finish()


@pytest.mark.sweep
@pytest.mark.parametrize("command", COMMANDS)
def test_killed_before_any_change_on_disk_a_rerun_finishes(zoo, tmp_path, command):
    run, results = Overwriting(zoo, tmp_path, command), []
    run.restore()
    while result := run.killed(*[""] * (len(results) + 1)):
        results.append(result)
        run.finish()
        run.restore()
    assert results == sorted(results) and results.count("earlier") > 20 and "new" in results
