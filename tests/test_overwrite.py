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

TRAINING = ["--max-steps", 2, "--seq-len", 200, "--set", "held_out_examples=1", "--set", "save_every=1"]
TRAINING += ["--set", "keep_checkpoints=1"]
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
    """An audit hook that notes each change below `root`, and sends SIGKILL just before change number `point`."""

    root: Path
    point: int | None = None
    changes: int = 0

    def __call__(self, event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        is_change = writes or event in ("os.rename", "os.mkdir", "os.link", "os.remove", "os.rmdir", "shutil.rmtree")
        if is_change and str(self.root) in str(details):
            if self.changes == self.point:
                os.kill(os.getpid(), signal.SIGKILL)
            self.changes += 1
            with self.root.with_name("changes.txt").open("a") as notes:
                notes.write(f"{event} {details}\n")


def result_of(folder):
    """The names of all files, and the content of those that do not depend on the clock."""
    files = listing(folder)
    weights = {name: content for name, content in files.items() if name.endswith((".safetensors", "README.md"))}
    scores = [json.loads(content)["outcomes"] for name, content in files.items() if name.endswith("results.json")]
    return files.keys(), weights, scores


@pytest.mark.parametrize("where", ["in each stage", pytest.param("before each change", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_kill_keeps_the_earlier_result_and_the_users_files_and_a_rerun_finishes(zoo, tmp_path, command, where):
    place, earlier = tmp_path / "place", tmp_path / "earlier"
    arguments, other_settings, stages = COMMANDS[command]
    first = [command, *arguments(zoo, out := place / "out")]
    second = [*first, *other_settings]
    cli(*first)
    for folder in [out, *filter(Path.is_dir, out.rglob("*"))]:
        (folder / "mine.txt").write_text(f"mine, in {folder.name}")
    old = listing(out.rename(earlier))
    mine = {name: content for name, content in old.items() if name.endswith("mine.txt")}

    shutil.copytree(earlier, out)
    assert cli_watched(Killer(place), *second, "--overwrite") == 0
    changes, new = (tmp_path / "changes.txt").read_text().splitlines(), result_of(out)
    assert new != result_of(earlier) and mine.items() <= listing(out).items()
    points = [next(n for n, change in enumerate(changes) if stage in change) for stage in stages]
    after_the_swap = next(
        n for n, change in enumerate(changes) if change.startswith("shutil.rmtree") and n > points[-1]
    )

    for point in [*points, after_the_swap] if where == "in each stage" else range(len(changes)):
        shutil.rmtree(place)
        shutil.copytree(earlier, out)
        assert cli_watched(Killer(place, point), *second, "--overwrite") == -signal.SIGKILL
        if point < after_the_swap:
            assert old.items() <= listing(out).items(), changes[point]
        else:
            assert result_of(out) == new
        for config in (path for pattern in ("config.json", "*/config.json") for path in out.glob(pattern)):
            load(config.parent)
        resumes = command == "finetune" and (out / "checkpoints/replacement/checkpoints/run.json").exists()
        cli(*second, "--resume" if resumes else "--overwrite")
        assert result_of(out) == new, changes[point]
        assert mine.items() <= listing(out).items() and list(place.iterdir()) == [out]
