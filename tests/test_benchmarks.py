"""The benchmarks work at toy size, and count what they say. Nothing here asserts a time."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

import diffattn
from benchmarks import defaults, long_rows
from benchmarks.cost.arms import ARMS, load_arms
from benchmarks.cost.measuring import with_peak
from benchmarks.cost.workloads import decode, prefill
from benchmarks.gpu_check import run_module
from benchmarks.turns import Job
from diffattn.data.readers import read_records
from tests.support.processes import ROOT, run
from tests.support.tiny import load, logits
from tests.support.tolerances import assert_differs, assert_same

CPU = torch.device("cpu")


@pytest.mark.sweep
@pytest.mark.skipif(torch.cuda.is_available(), reason="run `make gpu-check` itself")
def test_gpu_check_rehearsed_on_the_cpu(tmp_path):
    command = ["make", "-C", ROOT, "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--rehearse --out {tmp_path}"]
    run(command, tmp_path, timeout=600)
    (path,) = tmp_path.glob("gpu-check-*.json")
    results = json.loads(path.read_text())
    assert "CPU" in results["device"]
    passed = {name.partition("[")[0] for name, outcome in results["tests"]["outcomes"].items() if outcome == "passed"}
    assert len(passed) == (ROOT / "tests/test_gpu.py").read_text().count("\ndef test_")
    rows = {(row["workload"], row["arm"]): row for benchmark in results["benchmarks"] for row in benchmark["rows"]}
    assert {(workload, arm) for workload in ("prefill", "decode", "train") for arm in ARMS} < rows.keys()
    assert ("compiled-decode", "split") in rows
    for run_of in results["benchmarks"][0]["runs"].values():
        assert run_of["kernels"] == ["_scaled_dot_product_flash_attention_for_cpu"]
        assert run_of["tokens_per_second"] > 0 < run_of["estimated_bytes"] and run_of["peak_bytes"] > 0
    scoring, speeds = results["benchmarks"][1:3]
    assert {"needles", "icl", "perplexity"} < {row["task"] for row in scoring["scoring"] if row["over_prompts"] > 0}
    assert list(speeds["tokens_per_second"]) == list(speeds["share_of_peak"]) == ["the source", "the retrofit", "TRL"]
    assert rows["decode", "diffllama"]["over"] == "even-llama"
    caches = {arm: rows["decode", arm]["cache_bytes"] / rows["decode", "source"]["cache_bytes"] for arm in ARMS[:-1]}
    assert {arm: size for arm, size in caches.items() if size != 1} == {"split": 1.5, "paper": 1.5, "split-export": 2}


@pytest.mark.parametrize("kind", long_rows.USUAL)
@pytest.mark.slow
def test_the_benchmark_of_long_rows_charges_what_the_long_data_adds(zoo, monkeypatch, kind):
    """A clock and a peak of memory stand in for the real ones. Both rise with the tokens that were prepared."""
    tokens, real = [], diffattn.finetune

    def finetune(*args, **options):
        result = real(*args, **options)
        tokens.append(sum(report.tokens for report in result.data))
        return result

    monkeypatch.setattr(diffattn, "finetune", finetune)
    monkeypatch.setattr(long_rows, "time", SimpleNamespace(perf_counter=lambda: sum(tokens)))
    monkeypatch.setattr(long_rows, "peak_megabytes", lambda: 3 * max(tokens))
    seconds, memory = long_rows.measure(str(zoo.smallest()), kind, 12)  # a longer chat would not fit, and be dropped
    added = tokens[-1] - tokens[0]
    assert added > 0 and (seconds, memory) == (added, 3 * added)


@pytest.mark.parametrize("kind", long_rows.USUAL)
def test_the_long_rows_are_as_long_as_is_said(tmp_path, kind):
    (_, longest), *_ = reversed(list(read_records(str(long_rows.write_data(kind, 200, tmp_path)))))
    assert len(getattr(longest, "messages", None) or longest.text) in (199, 200)


def test_the_arms_are_what_the_product_would_load(zoo):
    arms = load_arms(zoo.source("llama"), list(ARMS), torch.float32, CPU)
    expected = logits(load(zoo.source("llama")))
    for name in ARMS[:-1]:
        assert_same(logits(arms[name].build("sdpa")), expected, name=name)
    assert_differs(logits(arms["diffllama"].build("sdpa")), expected)
    first, twin = (arms["split"].state[f"model.layers.0.self_attn.{part}q_proj.weight"] for part in ("", "twin."))
    assert first.data_ptr() != twin.data_ptr()


def test_floors_of_a_known_shape(zoo):
    """A layer has 72·(144 + 48 + 48 + 144 + 3·64) weights, a twin 72·144 more, and the head 72·384."""
    arms = load_arms(zoo.source("llama"), ["shared"], torch.float32, CPU)
    weights, head, attention = 3 * 72 * (576 + 144), 72 * 384, 3 * 18 * 16 * 2 * 100
    assert prefill(arms["shared"].build("sdpa"), 100).least == (2 * weights + attention) * 100 + 2 * head
    assert decode(arms["shared"].build("sdpa"), 104).least == 4 * (weights + head + 3 * 2 * 48 * 100)


def test_peak_memory_counts_what_is_held_at_once():
    def action():
        held = torch.empty(1000, dtype=torch.uint8)
        for _ in range(3):
            torch.empty(500, dtype=torch.uint8)
        return len(held)

    assert with_peak(action, CPU) == (1000, 1500)


@pytest.mark.sweep
def test_gpu_check_stops_a_part_that_runs_out_of_time_and_tells_a_failure():
    assert run_module(["timeit", "-n", 1, "import time; time.sleep(100)"], 0.5) == "out of time"
    assert run_module(["timeit", "-n", 1, "1 / 0"], 60) == "failed"


@pytest.mark.slow
def test_the_check_of_the_defaults_names_a_variant_that_loses(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "VARIANTS", ["grouped"])
    monkeypatch.setattr(defaults, "SEEDS", [0])
    text = "One two three four. " * 100
    bench = defaults.Bench(str(zoo.smallest()), tmp_path, text, text)
    row, lost = defaults.compare_variants(bench)
    assert float(row[2]) < float(row[1]) and not lost
    control = bench.result("control-0")["held_out"]
    (tmp_path / "smallest-grouped-0.json").write_text(json.dumps({"held_out": control + 0.04}))
    assert defaults.compare_variants(bench)[1] == ["grouped on smallest"]


def test_a_job_is_charged_only_for_its_own_turns():
    job = Job(print, turns=[(0, 1), (3, 4), (6, 7)])
    assert job.seconds((0.5, 6.25)) == 1.75 and job.seconds((1, 3)) == 0 and job.seconds((0, 1), (3.5, 9)) == 2.5
