"""The number of processes that tokenize changes nothing."""

import hashlib
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path

import pytest

import diffattn
from diffattn.data import parallel
from diffattn.data.account import Account
from diffattn.data.corpus import build_corpus
from diffattn.data.encoding import Encoder
from diffattn.data.readers import read_records
from tests.support import tiny
from tests.support.processes import environment, listing
from tests.support.rows import SETTINGS, TEMPLATES, WORDS

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="elsewhere one process tokenizes"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]


def row_of(kind, seed):
    """Some are too long, and some chats get a note."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    if kind == "text":
        return {"text": words(200)}
    if kind == "chats":
        roles = ["user", "assistant"] * rng.randint(1, 3)
        return {"messages": [{"role": role, "content": words(15), "reasoning_content": "So."} for role in roles]}
    return {"question": f"{words(5)} {seed}?", "context": f"{words(60)} is {seed}.", "answer": str(seed)}


def write_rows(path, kind, rows=150):
    path.write_text("".join(json.dumps(row_of(kind, seed)) + "\n" for seed in range(rows)))
    return path


@pytest.fixture
def started(monkeypatch):
    """Makes a few kilobytes enough for several workers, and lists how many were started each time."""
    found, real = [], parallel._in_processes
    monkeypatch.setattr(parallel, "_BATCH_CHARS", 2000)
    monkeypatch.setattr(parallel, "_in_processes", lambda *arguments: found.append(arguments[2]) or real(*arguments))
    return found


def prepared(path, workers, most_tokens=1e9, **settings):
    folder, account = path.with_name(f"by-{workers}"), Account()
    records = read_records(str(path), account=account)
    encoder, settings = Encoder(tiny.tokenizer(TEMPLATES["plain"])), replace(SETTINGS, seq_len=200, **settings)
    return build_corpus("data", records, encoder, settings, folder, 8, False, account, most_tokens, workers)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("text", {}), ("text", {"most_tokens": 20_000}), ("chats", {}), ("questions", {"distractors": 2})],
)
def test_the_same_files_and_the_same_report(tmp_path, started, kind, options):
    path = write_rows(tmp_path / "rows.jsonl", kind)
    one = prepared(path, 1, **options)
    assert not started
    several = prepared(path, 3, **options)
    assert started[0] == 3
    assert listing(several.folder) == listing(one.folder) and asdict(several.report) == asdict(one.report)
    assert (one.report.rows < 150) == ("most_tokens" in options)
    assert prepared(write_rows(path, kind, 20), 2, **options).report.fingerprint != one.report.fingerprint


def test_the_fingerprint_is_that_which_stored_runs_have(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", "chats", 10)
    encoder, settings = Encoder(tiny.tokenizer()), replace(SETTINGS, pack=False)
    corpus = build_corpus("data", read_records(str(path)), encoder, settings, tmp_path / "corpus", 0)
    text = "".join(json.dumps([False, example.ids, example.supervised]) for example in corpus.train.examples())
    assert corpus.report.fingerprint == hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize("first", ["refused by the template", "unreadable"])
def test_of_two_faults_the_first_is_named(tmp_path, started, first):
    lines = write_rows(tmp_path / "rows.jsonl", "chats", 40).read_text().splitlines()
    faults = [json.dumps({"prompt": "Stop", "completion": "No."}), "{"]
    lines[30], lines[35] = faults[::-1] if first == "unreadable" else faults
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    template = "{% if messages[0].content == 'Stop' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATES["plain"]
    records, encoder = read_records(str(tmp_path / "rows.jsonl")), Encoder(tiny.tokenizer(template))
    with pytest.raises(diffattn.DataError, match="line 31"):
        build_corpus("data", records, encoder, SETTINGS, tmp_path / "corpus", 0, workers=2)
    assert started == [2]


def test_an_endless_stream_is_read_only_as_its_results_come(started):
    """Every batch but the first waits until the first result is here."""
    numbers, taken = count(), multiprocessing.Semaphore(0)

    def work(batch):
        if batch[0] and taken.acquire():
            taken.release()
        return [os.getpid()] * len(batch)

    pairs = parallel.in_order(work, numbers, lambda _: 1000, 2)
    first = next(pairs)
    taken.release()
    assert first[1] != os.getpid() and next(numbers) == (2 * 4 + 1) * 2


def test_a_slow_worker_holds_up_no_other_and_changes_no_order(started):
    """The first batch waits for the last."""
    is_last_done = multiprocessing.Event()

    def work(batch):
        if batch[-1] == 59:
            is_last_done.set()
        return [-number for number in batch] if batch[0] or is_last_done.wait(20) else []

    assert list(parallel.in_order(work, range(60), lambda _: 1000, 2)) == [(n, -n) for n in range(60)]


def test_a_workers_own_error_keeps_its_words(started):
    def refuse(batch):
        raise diffattn.DataError("No.")

    with pytest.raises(diffattn.DataError, match=r"^No\.$"):
        list(parallel.in_order(refuse, range(20), lambda _: 1000, 2))
    assert started == [2]


def test_the_setting_and_a_machine_without_datasets(zoo, tmp_path, out, started, monkeypatch):
    rows = [row_of("text", seed) for seed in range(40)]

    def fingerprint(workers):
        return diffattn.finetune(zoo.smallest(), out, data=rows, data_workers=workers, dry_run=True).data[0].fingerprint

    monkeypatch.setitem(sys.modules, "datasets", None)
    expected = fingerprint(1)
    assert fingerprint(2) == expected and started == [2]


STUCK = """
import os, sys, time
from pathlib import Path
from diffattn.data.parallel import in_order, using_workers

def work(batch):
    Path(f"{os.getpid()}.worker").touch()
    time.sleep(300)

try:
    with using_workers():
        list(in_order(work, range(100), lambda _: 1 << 17, 2))
except BaseException as error:
    print(type(error).__name__, error)
"""


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize(
    ("end", "printed"),
    [
        (lambda parent, workers: os.kill(parent, signal.SIGKILL), ""),
        (lambda parent, workers: os.killpg(parent, signal.SIGINT), "Keyboard"),
        (lambda parent, workers: os.kill(workers[0], signal.SIGKILL), "workers=1"),
    ],
    ids=["killed", "interrupted", "worker-killed"],
)
@pytest.mark.sweep
def test_no_worker_outlives_the_command(tmp_path, end, printed):
    options = {"cwd": tmp_path, "env": environment(tmp_path), "start_new_session": True, "text": True}
    with subprocess.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE, **options) as process:
        while len(workers := [int(path.stem) for path in tmp_path.glob("*.worker")]) < 2 and process.poll() is None:
            time.sleep(0.05)
        assert len(workers) == 2 and all(map(is_running, workers))
        end(process.pid, workers)
        assert printed in process.communicate(timeout=60)[0]  # which waits for all that hold the pipe
    time.sleep(0.1)
    assert not any(map(is_running, workers))
