"""Ollama and llama.cpp write what Transformers does, from an export and from a collapse."""

import json
import os
import shutil
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import diffattn
from tests.support import tiny
from tests.support.launching import free_port
from tests.support.processes import run

CONVERTER = Path(os.environ.get("LLAMA_CPP_DIR", "")) / "convert_hf_to_gguf.py"

pytestmark = [
    *(pytest.mark.engines, pytest.mark.hub, pytest.mark.sweep),
    pytest.mark.skipif(not (shutil.which("ollama") and shutil.which("llama-completion")), reason="needs both on PATH"),
    pytest.mark.skipif(not CONVERTER.is_file(), reason="needs llama.cpp's repository in LLAMA_CPP_DIR"),
]

SOURCE = "HuggingFaceTB/SmolLM2-135M"
TEXT = "The keeper of the lighthouse counted her steps, and"
TOKENS = 10


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    converted = diffattn.convert(SOURCE, folder / "converted", verify=False).output
    rows = [{"text": f"{TEXT} found {n} gulls asleep on the rail."} for n in range(40)]
    return diffattn.finetune(converted, folder / "tuned", data=rows, max_steps=4, lr=2e-3, held_out_examples=0).output


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    """Its address. It keeps its models in the test's folder."""
    address = f"127.0.0.1:{free_port()}"
    for name, value in {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    with subprocess.Popen(["ollama", "serve"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and subprocess.run(["ollama", "list"], capture_output=True).returncode:
            time.sleep(0.2)
        yield address
        process.terminate()


def continuation(model):
    tokenizer = AutoTokenizer.from_pretrained(SOURCE)
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    return tokenizer.decode(model.generate(ids, max_new_tokens=TOKENS, do_sample=False)[0, ids.shape[1] :]).strip()


@pytest.mark.parametrize("command", ["export", "collapse"])
def test_both_engines(tuned, tmp_path, request, command):
    options = {"export": {"to": "stock"}, "collapse": {"all": True, "tokens": 256, "seq_len": 64}}[command]
    folder = getattr(diffattn, command)(tuned, tmp_path / "plain", **options).output
    expected = continuation(tiny.load(folder))
    assert expected != continuation(AutoModelForCausalLM.from_pretrained(SOURCE))

    run([sys.executable, CONVERTER, folder, "--outtype", "f32", "--outfile", "model.gguf"], tmp_path)
    flags = ["-n", TOKENS, "--temp", 0, "-no-cnv", "--no-display-prompt", "-c", 256, "-t", 1]
    assert run(["llama-completion", "-m", "model.gguf", "-p", TEXT, *flags], tmp_path).strip() == expected

    address = request.getfixturevalue("ollama")
    (tmp_path / "Modelfile").write_text("FROM ./model.gguf\n")
    subprocess.run(["ollama", "create", "ours"], cwd=tmp_path, check=True, capture_output=True)
    greedy = {"temperature": 0, "repeat_penalty": 1, "num_predict": TOKENS, "num_thread": 1}
    body = json.dumps({"model": "ours", "prompt": TEXT, "raw": True, "stream": False, "options": greedy})
    with urllib.request.urlopen(f"http://{address}/api/generate", body.encode()) as reply:
        assert json.load(reply)["response"].strip() == expected
