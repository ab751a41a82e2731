"""A real OpenAI client gets the greedy text of `generate` from `diffattn serve`."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import diffattn
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn_cli.app import app
from tests.support import tiny
from tests.support.launching import free_port
from tests.support.processes import cli_error, environment

pytestmark = pytest.mark.slow

CHATS = [
    [{"role": "user", "content": text}] for text in ("One?", "Where was Ada born?", "12345", "Say it again, please.")
]


def _serve(arguments, temporary):
    if temporary:
        tempfile.tempdir = str(temporary)
    os.setsid()
    multiprocessing.current_process().daemon = False
    app(arguments)


@contextmanager
def client_of(folder, *flags, temporary=None):
    openai = pytest.importorskip("openai")
    context, port = multiprocessing.get_context("forkserver"), free_port()
    context.set_forkserver_preload(["tests.support.preloaded"])
    server = context.Process(target=_serve, args=(["serve", str(folder), "--port", str(port), *flags], temporary))
    server.start()
    try:
        while server.is_alive():
            with suppress(OSError), socket.create_connection(("localhost", port)):
                break
            time.sleep(0.1)
        yield openai.OpenAI(base_url=f"http://localhost:{port}/v1", api_key="none", max_retries=0, timeout=100)
        if temporary:  # it gets the chance to clean up
            server.terminate()
            server.join(60)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.join()


def greedy(folder):
    model, tokenizer = tiny.load(folder), tiny.tokenizer()
    prompts = (tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in CHATS)
    replies = (model.generate(**p, max_new_tokens=8, do_sample=False)[0, p["input_ids"].shape[1] :] for p in prompts)
    return [tokenizer.decode(reply, skip_special_tokens=True) for reply in replies]


def readable(texts):
    """A random model writes bytes that are no characters, and a stream may hold those back."""
    return [text.replace("\ufffd", "").strip() for text in texts]


BATCHING = ["--continuous-batching", "--cb-num-blocks", "16", "--cb-max-batch-tokens", "64"]
CASES = [(variant, flags) for variant in VARIANTS for flags in ([], BATCHING)]


@pytest.mark.parametrize(
    ("variant", "flags"), [pytest.param(*case, marks=[pytest.mark.sweep] * (case != ("v2", []))) for case in CASES]
)
def test_plain_streamed_and_four_at_once(zoo, variant, flags):
    folder = zoo.perturbed("llama", variant)
    with client_of(folder, *flags) as client:

        def ask(chat, **options):
            return client.chat.completions.create(
                model=str(folder), messages=chat, max_tokens=8, temperature=0, **options
            )

        with ThreadPoolExecutor(4) as pool:
            at_once = [reply.choices[0].message.content for reply in pool.map(ask, CHATS)]
        streamed = [
            "".join(c.choices[0].delta.content or "" for c in ask(chat, stream=True) if c.choices) for chat in CHATS
        ]
    assert readable(at_once) == readable(streamed) == readable(greedy(folder)) != readable(greedy(zoo.source("llama")))


@pytest.mark.parametrize(
    ("recipe", "part"),
    [
        ("lora", "checkpoints/checkpoint-2"),
        ("lora", "adapter"),
        ("second-map", "checkpoints/checkpoint-2"),
    ],
)
@pytest.mark.sweep
def test_an_adapter_or_a_checkpoint_is_served_under_its_own_name(zoo, tmp_path, out, recipe, part):
    start = zoo.perturbed("llama", "v2")
    rows = [{"prompt": f"{n}?", "completion": f"{n}!"} for n in range(9)]
    settings = {"max_steps": 2, "seq_len": 48, "batch_size": 1, "held_out_examples": 0, "lr": 0.05}
    diffattn.finetune(start, out, data=rows, recipe=recipe, **settings)
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    name = str(out / part)
    with client_of(name, temporary=temporary) as client:
        replies = [client.chat.completions.create(model=name, messages=c, max_tokens=8, temperature=0) for c in CHATS]
        assert bool(list(temporary.glob("diffattn-*"))) == (part != "adapter")
    texts = [reply.choices[0].message.content for reply in replies]
    assert readable(texts) == readable(greedy(out)) != readable(greedy(start))
    assert not list(temporary.glob("diffattn-*"))


def test_a_missing_model_is_one_message(tmp_path):
    assert "Name the model" in cli_error("serve")
    assert str(tmp_path) in cli_error("serve", tmp_path)


@pytest.mark.sweep
def test_transformers_chat_talks_to_it(zoo, tmp_path):
    folder = zoo.perturbed("llama", "v2")
    with client_of(folder) as client:
        command = [Path(sys.executable).with_name("transformers"), "chat", folder, str(client.base_url).rstrip("/")]
        command += ["do_sample=False", "max_new_tokens=8"]
        options = {"cwd": tmp_path, "env": environment(tmp_path, HF_HUB_OFFLINE="0"), "timeout": 200}
        chat = subprocess.run(command, input="One?\nn\n!exit\n", capture_output=True, text=True, **options)
    assert "8 tokens" in chat.stdout, chat.stdout + chat.stderr
