"""Tokens a second at 16 concurrent requests, for a source and for its conversion on three servers.

    .venv-vllm/bin/python -m benchmarks.serving HuggingFaceTB/SmolLM2-135M SCRATCH

`make test-engines` builds that environment. The servers run side by side and are asked in turn, so that a busy machine
slows all alike.
"""

import argparse
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import diffattn
from benchmarks.markdown import table
from diffattn.evaluation.settings import SAMPLE_TEXT

REQUESTS = 16
SLOW_ROUNDS = 2  # one round of `diffattn serve` takes as long as several of all the others
# It reports no usage, and talks only to this machine.
VLLM_ENVIRONMENT = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "VLLM_CPU_KVCACHE_SPACE"), "1"),
    **{"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind"},
}


@contextmanager
def server(program: str, model: Any, flags: list[str], log: Path) -> Iterator[Any]:
    """Gives a function that waits until the server is up, and returns its client."""
    from openai import OpenAI

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [str(Path(sys.executable).with_name(program)), "serve", str(model), "--port", str(port)]
    command += ["--host", "127.0.0.1"]
    options: dict[str, Any] = {"env": os.environ | VLLM_ENVIRONMENT, "cwd": log.parent, "start_new_session": True}

    def client() -> Any:
        while process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
            time.sleep(0.5)
        raise RuntimeError(log.read_text()[-3000:])

    with log.open("w") as file, subprocess.Popen(command + flags, stdout=file, stderr=file, **options) as process:
        try:
            yield client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def tokens_a_second(client: Any, model: Any, prompts: list[str], tokens: int) -> float:
    def ask(prompt: str) -> int:
        reply = client.completions.create(model=str(model), prompt=prompt, max_tokens=tokens, temperature=0)
        return reply.usage.completion_tokens

    time.sleep(2)  # the server that was asked last spins for a second, on a core that this one needs
    started = time.perf_counter()
    with ThreadPoolExecutor(REQUESTS) as pool:
        return sum(pool.map(ask, prompts)) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="A base model, which writes on until it is stopped.")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--variant", default="shared")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--eager", action="store_true", help="Keep vLLM from compiling the models.")
    options = parser.parse_args()
    scratch = options.scratch.resolve()
    # vLLM's scheduler keeps a core busy. A model's threads that have to share it wait for each other at random.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) - 1)))
    converted = diffattn.convert(options.source, scratch / "converted", variant=options.variant, overwrite=True).output
    exported = diffattn.export(converted, scratch / "exported", to="stock", dtype=options.dtype, overwrite=True).output
    dtype = ["--dtype", options.dtype]
    vllm = [*dtype, "--max-model-len", "512", "--gpu-memory-utilization", "0.2", *["--enforce-eager"] * options.eager]
    arms = {
        "the source in vLLM": ("vllm", options.source, vllm),
        "the plugin": ("vllm", converted, vllm),
        "the export in vLLM": ("vllm", exported, vllm),
        "`diffattn serve`": ("diffattn", converted, dtype),
    }
    words = SAMPLE_TEXT.read_text().split()
    speeds: dict[str, list[float]] = {name: [] for name in arms}
    with ExitStack() as servers:
        waiting = [servers.enter_context(server(*arm, scratch / f"{n}.log")) for n, arm in enumerate(arms.values())]
        clients = [client() for client in waiting]
        for number in range(options.rounds + 1):  # the first warms up, and each has prompts that no cache holds
            prompts = [" ".join([f"{number}.", *words[start : start + 24]]) for start in range(0, 40 * REQUESTS, 40)]
            for (name, (program, model, _)), client in zip(arms.items(), clients, strict=True):
                if program == "vllm" or number <= SLOW_ROUNDS:
                    speeds[name].append(tokens_a_second(client, model, prompts, options.tokens if number else 2))
    source = speeds["the source in vLLM"][1:]
    rows = []
    for name, (_, *own) in speeds.items():
        times = [theirs / ours for theirs, ours in zip(source, own, strict=False)]
        spread = f"{statistics.median(times):.2f} ({min(times):.2f} to {max(times):.2f})"
        rows.append([name, f"{statistics.median(own):.0f}", spread])
    print(table(["server", "tokens a second", "time, over the source's"], rows))


if __name__ == "__main__":
    main()
