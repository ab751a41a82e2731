"""Runs code and commands as a user would, in a process of their own."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

from typer.testing import CliRunner

from diffattn_cli.app import app

ROOT = Path(__file__).parents[2]
WITHOUT_DIFFATTN = "import sys; sys.modules['diffattn'] = None\n"  # makes any import of it fail
WITHOUT_GC = "import atexit, gc; gc.disable(); atexit.register(gc.freeze)\n"  # saves a quarter of a short script's time


def environment(tmp_path, **changes):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    fixed = {"HF_MODULES_CACHE": str(tmp_path / "modules"), "OMP_NUM_THREADS": "1", "PYTHONPATH": path}
    return os.environ | fixed | {"HF_HUB_OFFLINE": "1"} | changes


def run(command, tmp_path, timeout=300, **changes):
    options = {"cwd": tmp_path, "env": environment(tmp_path, **changes), "stdin": subprocess.DEVNULL}
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    return result.stdout


def run_python(code, tmp_path, *arguments, package=False, ranks=1):
    script = tmp_path / "script.py"
    script.write_text(WITHOUT_GC + ("" if package else WITHOUT_DIFFATTN) + textwrap.dedent(code))
    return run([*launcher(ranks), script, *arguments], tmp_path)


def launcher(ranks):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--rdzv-backend", "c10d"]
    return [
        sys.executable,
        *([*torchrun, "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"] if ranks > 1 else []),
    ]


def cli(*arguments):
    """The real command line, in this process. Returns what it printed."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def cli_error(*arguments):
    """The one message with which the command fails. A traceback would be raised here."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 1, result.output
    (message,) = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    return message


def cli_killed(on_opening, *arguments):
    """Run a command in another process, which gets SIGKILL as it opens a file whose path contains `on_opening`."""
    assert cli_watched(partial(kill_on_opening, on_opening), *arguments) == -signal.SIGKILL, on_opening


def kill_on_opening(name, event, details):
    if event == "open" and name in str(details[0]):
        os.kill(os.getpid(), signal.SIGKILL)


def cli_watched(audit_hook, *arguments):
    """Run a command in another process, under an audit hook. Returns its exit code."""
    context = multiprocessing.get_context("forkserver")  # imports once, for all the processes of a test run
    context.set_forkserver_preload(["tests.support.preloaded"])
    process = context.Process(target=_run_watched, args=(audit_hook, arguments))
    process.start()
    process.join(120)
    return process.exitcode


def _run_watched(audit_hook, arguments):
    sys.addaudithook(audit_hook)
    cli(*arguments)


def listing(folder):
    """Every file under `folder`, hidden ones too, with its content."""
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
