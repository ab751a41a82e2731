"""The examples and the README's snippets run, and the docs name only what exists."""

import json
import logging
import re
import runpy
import shlex
import shutil
import sys

import pytest
import typer

import diffattn
from diffattn.weights.recipe import SETTINGS
from diffattn_cli.app import app
from tests.support.pages import SOURCE, anchors, blocks, commands
from tests.support.processes import ROOT, cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.slow
@pytest.mark.sweep
def test_the_python_api_then_a_question_then_an_export(zoo, example, tmp_path):
    assert "tuned against control" in example("python_api.py", zoo.smallest(), tmp_path, 2)
    assert "DiffLlamaForCausalLM: " in example("ask.py", tmp_path / "tuned", 2)
    odd = tmp_path / "it's $(here)"
    assert shlex.split(example("serve_export.py", tmp_path / "tuned", odd).splitlines()[1]) == [
        "vllm",
        "serve",
        str(odd),
    ]


@pytest.mark.slow
def test_a_users_own_trl_run(zoo, example, out):
    pytest.importorskip("trl")
    example("trl_sft.py", zoo.converted(), out)
    assert all(layer.distance > 0 and layer.lambda_mean != 0.5 for layer in diffattn.inspect(out).layers)


@pytest.mark.slow
def test_models_from_a_users_own_dpo_get_a_verdict(zoo, example, out):
    pytest.importorskip("trl")
    _, *command = shlex.split(example("trl_dpo.py", zoo.smallest(), out).splitlines()[-1])
    assert "of the pairs rightly and the control" in cli(*command)
    results = json.loads((out / "report/results.json").read_text())
    found = results["comparisons"][0]
    assert (found["against"], found["measures"]["test.preference"]["seeds"]) == ("control", 2)
    assert found["measures"]["test.preference"]["units"] == 96


@pytest.mark.slow
def test_the_readme_runs_from_top_to_bottom(zoo, hub, tmp_path, monkeypatch, capsys):
    """With a tiny model in the source's place, and little data."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_TOKEN", "writer")
    shutil.copytree(zoo.smallest(), tmp_path / "tiny")
    (tmp_path / "train.jsonl").write_text("".join(f'{{"prompt": "{n}?", "completion": "{n}!"}}\n' for n in range(40)))
    swaps = {SOURCE: "tiny", "YOUR_NAME/smollm2-diff": "acme/tiny"}
    quick = {
        "retrofit": ["--tasks", "perplexity"],
        "evaluate": ["--tasks", "perplexity"],
        "collapse": ["--tokens", 512, "--seq-len", 64],
    }
    for command in commands(PAGES[0]):
        words = [swaps.get(word, word) for word in command]
        cli(*words, *quick.get(command[0], []))
    assert "model.safetensors" in hub.files("acme/tiny")
    (snippet,) = blocks(PAGES[0], "python")
    (output,) = blocks(PAGES[0], "text")
    exec(snippet.replace(SOURCE, "tiny"), {})
    assert capsys.readouterr().out == output


def test_the_docs_use_only_real_flags_and_links():
    group = typer.main.get_command(app)
    for page in PAGES:
        for name, *words in commands(page):
            if not name.startswith("--"):
                flags = {flag for option in group.commands[name].params for flag in option.opts + option.secondary_opts}
                assert {word for word in words if word.startswith("--")} <= flags | {"--help"}, page
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{page} links to {target}#{anchor}"


def test_the_reference_lists_every_flag_setting_and_function():
    reference = (ROOT / "docs/reference.md").read_text()
    updated = runpy.run_path(ROOT / "docs/reference.py")["updated"]
    assert all(updated(page.read_text()) == page.read_text() for page in PAGES), "run `make reference`"
    assert updated(reference.replace("| `lora_rank` | `16` |", "| `lora_rank` | `8` |")) == reference
    assert not [name for name in SETTINGS if f"| `{name}` |" not in reference]
    assert not [
        name for name in diffattn.__all__ if not re.match("Diff.*(Config|Model|For)|_", name) and name not in reference
    ]


def test_the_reference_gives_each_command_exactly_its_flags():
    """They stand in the command's own section, or in a shared one that it links to."""
    reference = (ROOT / "docs/reference.md").read_text()
    sections = dict(re.findall(r"^### (.*)\n((?:(?!#).*\n)*)", reference, re.MULTILINE))
    for name, command in typer.main.get_command(app).commands.items():
        text = sections[name]
        for group in re.findall(r"\(#(\w+)-flags\)", text):
            text += sections[f"{group.title()} flags"]
        labels = " ".join(re.findall(r"^- ([^:]*):", text, re.MULTILINE))
        flags = {flag for option in command.params for flag in option.opts + option.secondary_opts}
        assert set(re.findall(r"--[\w-]+", labels)) == {flag for flag in flags if flag.startswith("--")}, name


def test_the_changelog_begins_with_the_version_of_the_package():
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == diffattn.__version__


def test_version_and_completion(monkeypatch):
    assert cli("--version") == f"diffattn {diffattn.__version__}\n"
    monkeypatch.setenv("_TYPER_COMPLETE_TEST_DISABLE_SHELL_DETECTION", "1")
    monkeypatch.setattr("shellingham.detect_shell", lambda: ("bash", shutil.which("bash")))
    assert "complete -o default" in cli("--show-completion", "bash")


@pytest.mark.slow
@pytest.mark.sweep
def test_the_notebook_at_toy_size(zoo, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "basicConfig", lambda **options: None)
    toy = {"max_steps": 2, "seq_len": 200}, {"tasks": "perplexity", "lengths": [64], "samples": 1}
    names = {}
    for cell in json.loads((ROOT / "examples/retrofit.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
        if "parameters" in cell["metadata"].get("tags", ()):
            assert [names["training"].keys(), names["measuring"].keys()] == [settings.keys() for settings in toy]
            names |= {"source": zoo.smallest(), "training": toy[0], "measuring": toy[1]}
    printed = capsys.readouterr().out
    assert printed.startswith("retrofit against control") and "Reply:" in printed
