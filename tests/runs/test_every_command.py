"""A kill, a full disk and a second writer lose nothing, for every command that writes a folder."""

import json
import os
import resource
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

from diffattn import OutputError
from diffattn.runs import output
from diffattn.runs.locking import locked, replacement_of
from tests.support.processes import cli, cli_error, cli_watched, listing
from tests.support.rows import write_text
from tests.support.tiny import load

pytestmark = pytest.mark.slow

TRAINING = ["--max-steps", 2, "--seq-len", 200, "--set", "held_out_examples=1", "--set", "save_every=1"]
TRAINING += ["--set", "keep_checkpoints=1", "--batch-size", 1]
SCORING = ["--tasks", "outliers", "--lengths", 64, "--samples", 1]
PRETRAINING = ["--max-steps", 2, "--seq-len", 32, "--set", "held_out_examples=4", "--set", "save_every=1"]


def pretraining_inputs(zoo, out):
    return [zoo.smallest(), out, "--data", write_text(out.parents[1] / "book.txt", 3000)]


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
    "collapse": (
        lambda zoo, out: [zoo.smallest_converted(), out, "--all", "--tokens", 512, "--seq-len", 32],
        ["--tokens", 1024],
        ["scratch/", "tmp/diffattn.json", "tmp/mine.txt"],
    ),
    "view": (
        lambda zoo, out: [zoo.smallest_converted(), "--out", out, "--text", "One two three."],
        ["--queries", 1],
        ["tmp/view.html", "tmp/mine.txt"],
    ),
    "finetune": (
        lambda zoo, out: [zoo.smallest_converted(), out, *TRAINING],
        ["--seed", 1],
        [
            *("train.tokens", "run.json", "checkpoint-2/trainer_state", "checkpoints/checkpoint-1/optimizer"),
            *("tmp/model.safetensors", "tmp/config.json", "tmp/mine.txt"),
        ],
    ),
    "evaluate": (
        lambda zoo, out: [zoo.smallest(), zoo.smallest_converted(), "--out", out, *SCORING],
        ["--samples", 2],
        ["run.json", "scores/", "tmp/report.html", "tmp/mine.txt"],
    ),
    "retrofit": (
        lambda zoo, out: [zoo.smallest(), out, "--control", "--no-ablation", *TRAINING, *SCORING],
        ["--variant", "shared", "--seed", 1],
        [
            *("train.tokens", "tmp/config.json", "model/checkpoints/.partial/checkpoint-2"),
            *("tmp/adapter", "control/checkpoints/.partial/checkpoint-2", "scores/"),
            *("scratch/README", "tmp/model/mine.txt"),
        ],
    ),
    "pretrain": (
        lambda zoo, out: [*pretraining_inputs(zoo, out), "--no-ablation", *PRETRAINING, *SCORING[:2], "--samples", 1],
        ["--seed", 1],
        ["tmp/data.json", "v2/checkpoints/.partial/checkpoint-2", "scores/", "tmp/v2/mine.txt"],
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
    weights = {
        name: content for name, content in files.items() if name.endswith((".safetensors", "README.md", "view.html"))
    }
    scores = [json.loads(content).get("outcomes") for name, content in files.items() if name.endswith("results.json")]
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

    def command(self, out=None):
        return [*(out if out and word == self.out else word for word in self.arguments), "--overwrite"]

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


ALIKE = ("collapse", "pretrain")  # They write as `export` and `retrofit` do.


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[pytest.mark.sweep] * (name in ALIKE)) for name in COMMANDS]
)
def prepared(request, zoo, tmp_path_factory):
    return Overwriting(zoo, tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def run(prepared):
    prepared.restore()
    return prepared


def test_killed_in_each_stage_it_keeps_the_earlier_result_and_the_users_files(run):
    for stage in run.stages:  # each rerun gets past the kill before it
        assert run.killed(stage) == "earlier", stage
    assert run.killed(run.stages[-1], "shutil.rmtree") == "new"
    run.finish()


@pytest.mark.sweep
def test_killed_before_any_change_on_disk_a_rerun_finishes(run):
    results = []
    while result := run.killed(*[""] * (len(results) + 1)):
        results.append(result)
        run.finish()
        run.restore()
    assert results == sorted(results) and results.count("earlier") > 8 and "new" in results


def test_a_full_disk_ends_in_one_message_and_leaves_the_earlier_result(run):
    """A limit on the size of files makes real writes fail, also those of the libraries."""
    largest = max(map(len, run.old.values()))
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    for limit in (10, 4000, largest // 2):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
        try:
            message = cli_error(*run.command())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        assert "Free some space" in message and listing(run.out) == run.old
    run.finish()


def test_a_second_writer_is_refused_in_the_folder_inside_it_and_around_it(run, monkeypatch):
    def put_in_place(*arguments, real=output.put_in_place):
        if not refusals:
            refusals.append(cli_error(*run.command()))
            refusals.extend(
                cli_error(*run.command(folder)) for folder in (run.out / "inner", replacement_of(run.out) / "inner")
            )
            with pytest.raises(OutputError, match="Another process"), locked(run.out.parent):
                pass
        real(*arguments)

    refusals = []
    monkeypatch.setattr(output, "put_in_place", put_in_place)
    run.finish()
    assert ["Another process" in message for message in refusals] == [True] * 3


def test_a_pretraining_that_is_killed_before_it_cleans_up_does_so_later(zoo, tmp_path):
    run = Overwriting(zoo, tmp_path, "pretrain")
    run.restore()
    assert run.killed("checkpoint-2", "tmp/diffattn.json", "os.mkdir", "shutil.rmtree", "shutil.rmtree") == "earlier"
    left = replacement_of(run.out)
    assert (left / "v2/config.json").exists() and (left / "v2.start").exists()
    run.finish()
