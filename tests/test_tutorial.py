"""The tutorial's commands, in order, from the page itself. `test_install.py` covers its first step."""

import json
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.pages import SOURCE, shell_lines
from tests.support.processes import ROOT, cli, environment, run

pytestmark = pytest.mark.slow

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)


def start_server(words, folder, cleanup):
    options = {"env": environment(folder), "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    server = cleanup.enter_context(subprocess.Popen([Path(sys.executable).with_name(words[0]), *words[1:]], **options))
    cleanup.callback(server.kill)
    printed = ""
    for line in server.stderr:
        printed += line
        if "running on" in line:
            break
    assert "running on" in printed
    return printed


def outline(text):
    """Without the figures and the verdicts, which depend on the machine."""
    return " ".join(re.sub(r"[-+]?\d[\d.,]*(e-\d+)?", "0", text).split())


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=[pytest.mark.hub, pytest.mark.sweep])])
def test_from_a_file_to_a_served_model(zoo, tmp_path, monkeypatch, capsys, real):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    printed = []
    with ExitStack() as cleanup:
        for language, block in BLOCKS:
            block = block.replace("8000", port).replace(SOURCE, SOURCE if real else str(zoo.smallest()))
            if language == "python":
                exec(block, {})
                printed.append(capsys.readouterr().out)
            if language != "sh" or block.startswith("pip install"):
                continue
            for words in shell_lines(block):
                if words[0] == "diffattn":
                    printed.append(cli(*words[1:]))
                elif words[:2] == ["vllm", "serve"]:  # as the page says to do without it; see test_vllm.py
                    printed.append(start_server(["diffattn", *words[1:]], tmp_path, cleanup))
                else:
                    printed.append(run(words, tmp_path))

    assert not Path("trial").exists() and Path("run/report/report.html").exists()
    name, _, asked = printed[2].partition(" says: ")
    served = json.loads(printed[-1])["choices"][0]["message"]["content"]
    assert (name, asked.strip()) == ("DiffLlamaForCausalLM", served.strip()) and served.strip()
    if real:
        everything = outline("\n".join([Path("examples/tickets.csv").read_text(), *printed]))
        shown = [part for language, block in BLOCKS if language == "text" for part in re.split("[…\n]", block)]
        assert [part for part in shown if outline(part) not in everything] == []
