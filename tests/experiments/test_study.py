"""The pretraining study: its recall task, its parts at toy size, and the tables on its page."""

import json
import random
import sys

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.pretraining import __main__ as study
from benchmarks.pretraining import protocol, recall, two_maps
from diffattn.data.encoding import Encoder
from diffattn.data.records import Chat
from tests.support.rows import write_text
from tests.support.runs import last_step, weights


def test_a_recall_example_supervises_the_right_values_and_nothing_else(tmp_path):
    tokenizer, rng = AutoTokenizer.from_pretrained(recall.write_task(tmp_path, 1)[1]), random.Random(1)
    for _ in range(20):
        (example,) = Encoder(tokenizer).chat(Chat(recall.example(rng)))
        words = tokenizer.convert_ids_to_tokens(example.ids)
        pairs = dict(word.split("=") for word in words[: -2 * recall.ASKED])
        assert len(words) == len(pairs) + 2 * recall.ASKED <= recall.LONGEST
        assert example.supervised == [False] * len(pairs) + [False, True] * recall.ASKED
        assert [pairs[key] for key in words[len(pairs) :: 2]] == words[len(pairs) + 1 :: 2]


@pytest.mark.slow
@pytest.mark.sweep
def test_all_parts_at_toy_size(tmp_path, out, monkeypatch, capsys):
    (books := tmp_path / "books").mkdir()
    write_text(books / "book.txt", 40_000)
    monkeypatch.setattr(protocol, "TEXT_SIZES", [(48, 1)])
    monkeypatch.setattr(protocol, "RECALL_SIZES", [(16, 1)])
    monkeypatch.setitem(protocol.SHARED, "seeds", 2)
    monkeypatch.setitem(protocol.SHARED, "variant", "v2")
    monkeypatch.setattr(two_maps, "COLLAPSE_TOKENS", 1024)
    monkeypatch.setattr(study.logging, "basicConfig", lambda **options: None)
    for part, folder in (("text", out), ("recall", out), ("midway", out), ("summary", out / "results")):
        monkeypatch.setattr(sys, "argv", ["", part, str(folder), "--books", str(books), "--scale", "0.01"])
        study.main()
    assert capsys.readouterr().out.count("collapsing adds") == 3
    (run, _) = json.loads((out / "results/midway.json").read_text())
    assert len(run["points"]) == 6 and run["points"][0]["loss"] != run["points"][0]["control_loss"]
    steps = [last_step(out / "midway/seed0" / name)["steps"] for name in ("converted", "control")]
    assert steps[1] == 5 * round(steps[0] / 5 * run["flops_ratio"]) and run["flops_ratio"] > 1.1
    start = weights(out / "midway/seed0/start")
    groups = torch.stack([start[name].flatten() for name in start if name.endswith("q_proj.weight")])
    assert abs(torch.corrcoef(groups)[0, 1]) < 0.1
