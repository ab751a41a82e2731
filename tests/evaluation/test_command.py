"""`diffattn evaluate` and its report."""

import csv
import json
import re
import shutil
from functools import partial
from html.parser import HTMLParser

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import diffattn
from diffattn.evaluation.advice import advise
from diffattn.evaluation.comparison import TIE, TOO_FEW
from diffattn.evaluation.report import render_report
from diffattn.inference.subject import Subject
from diffattn.planning.scoring import TASKS
from tests.support import tiny
from tests.support.processes import cli, cli_error, listing

SMALL = ["--lengths", 512, "--samples", 1, "--distractors", 1]
MARKUP = '<img src=x onerror="alert(1)">'


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    shape = {"num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1, "hidden_size": 48}
    model = tiny.random_model("mistral", max_position_embeddings=1024, sliding_window=None, **shape)
    source = tiny.save(model, root / "source")
    return source, diffattn.convert(source, root / "converted").output


def results(out):
    return json.loads((out / "results.json").read_text())


@pytest.mark.slow
def test_a_model_and_its_fresh_conversion_tie_on_every_task(models, out):
    printed = cli("evaluate", *models, "--out", out, *SMALL, "--collapse")
    found = results(out)
    first, ablation, collapsed, _ = found["comparisons"]
    assert {key.split(".")[0] for key in first["measures"]} == set(TASKS)
    for comparison in (first, ablation, collapsed):
        assert {measure["verdict"] for measure in comparison["measures"].values()} == {TIE, TOO_FEW}
        assert not any(measure["differing"] for measure in comparison["measures"].values())
        assert (
            max(abs(measure["difference"]) for key, measure in comparison["measures"].items() if "outl" not in key)
            < 1e-4
        )
    assert f"converted against source: {TOO_FEW} in needles found, easy; " in printed
    assert "No measurable difference in forgetting" in printed
    assert "questions in place of 3" in printed
    assert (ablation["model"], ablation["against"]) == ("converted, second map off", "converted")
    assert [m["cache_bytes_per_token"] for m in found["models"].values()] == [256, 384]
    assert str(models[0].parent) not in (out / "results.json").read_text() + (out / "report.html").read_text()


@pytest.mark.slow
def test_batch_size_changes_no_result(models, tmp_path):
    changed = tiny.perturb(shutil.copytree(models[1], tmp_path / "changed"))
    tasks = ["--tasks", "perplexity,needles,qa,quantization", "--no-ablation"]
    for size in (1, 3):
        cli("evaluate", changed, "--out", tmp_path / str(size), *SMALL, *tasks, "--batch-size", size)
    one, three = (results(tmp_path / size)["outcomes"]["changed"] for size in "13")
    assert one["qa"] == three["qa"]
    answers = [
        list(csv.DictReader((tmp_path / size / "answers.csv").open(encoding="utf-8", newline=""))) for size in "13"
    ]
    assert answers[0] == answers[1] and len({row["changed"] for row in answers[0]}) > 1
    for task in one:
        for key, values in one[task]["scores"].items():
            assert three[task]["scores"][key] == pytest.approx(values, abs=1e-4)


def test_finished_tasks_survive_an_interruption(models, out, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    options = {"tasks": "perplexity,qa", "lengths": [512], "samples": 1, "distractors": [1]}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Subject, "complete", interrupt)
        diffattn.evaluate(models[0], out, **options)
    assert not (out / "results.json").exists()
    unbroken = diffattn.evaluate(models[0], tmp_path / "unbroken", **options).results
    monkeypatch.setattr(Subject, "score", interrupt)
    assert diffattn.evaluate(models[0], out, **options).results["outcomes"] == unbroken["outcomes"]
    with pytest.raises(diffattn.SettingsError, match="`seed` was 0 and is now 1"):
        diffattn.evaluate(models[0], out, seed=1, **options)
    with pytest.raises(diffattn.SettingsError, match="the models changed"):
        diffattn.evaluate(models[1], out, **options)
    fewer = diffattn.evaluate(models[0], out, overwrite=True, **options | {"tasks": "perplexity"}).results
    assert fewer["outcomes"]["source"] == {"perplexity": unbroken["outcomes"]["source"]["perplexity"]}


@pytest.mark.slow
def test_other_architectures_a_baseline_and_users_files(models, tmp_path, out):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "gpt2", n_layer=2, n_embd=16, n_head=2, vocab_size=tiny.VOCABULARY, eos_token_id=2, bos_token_id=0
    )
    gpt2 = tiny.save(AutoModelForCausalLM.from_config(config), tmp_path / "gpt2")
    (tmp_path / "text.txt").write_text("Some words of mine. " * 40)
    paragraphs = [
        {"context": f"It is {n}.", "qas": [{"question": "What?", "answers": [{"text": str(n)}]}]} for n in range(4)
    ]
    (tmp_path / "squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    files = ["--text", tmp_path / "text.txt", "--qa", tmp_path / "squad.json"]
    cli("evaluate", gpt2, models[0], "--baseline", models[0], "--out", out, *SMALL, *files)
    found = results(out)
    assert [(c["model"], c["against"]) for c in found["comparisons"]] == [("gpt2", "source")]
    assert found["means"]["gpt2"].keys() == found["measures"].keys()
    assert found["means"]["gpt2"]["perplexity.loss"] == pytest.approx(
        torch.tensor(tiny.VOCABULARY).log().item(), abs=0.1
    )
    assert "What?" in (out / "answers.csv").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_model_that_is_offloaded(models, out, tmp_path, monkeypatch):
    offload = {"device_map": "auto", "max_memory": {"cpu": 200_000}, "offload_folder": tmp_path / "offload"}
    monkeypatch.setattr(
        AutoModelForCausalLM, "from_pretrained", partial(AutoModelForCausalLM.from_pretrained, **offload)
    )
    cli("evaluate", models[1], "--out", out, *SMALL, "--tasks", "attention,quantization")
    assert "offloaded" in results(out)["outcomes"]["converted"]["quantization"]["note"]
    assert results(out)["models"]["converted"]["lambda_by_layer"] == [[0, 0.5], [1, 0.5]]


@pytest.mark.slow
def test_four_bits(models, out):
    pytest.importorskip("bitsandbytes")
    cli("evaluate", models[1], "--out", out, *SMALL, "--tasks", "quantization", "--load-in-4bit")
    outcome = results(out)["outcomes"]["converted"]["quantization"]
    assert "quantized" in outcome["note"] and outcome["scores"].keys() == {f"logits_{n}" for n in (16, 8, 6, 4)}


@pytest.mark.slow
def test_a_model_that_gives_nan_loses_and_is_still_reported(models, tmp_path, out):
    broken = shutil.copytree(models[1], tmp_path / "broken")
    tiny.edit_weights(broken, lambda tensors: tensors["model.layers.0.self_attn.diff_mix.g"].fill_(torch.nan))
    assert "broken against source: worse in forgetting" in cli("evaluate", models[0], broken, "--out", out, *SMALL)
    assert "NaN" not in (out / "results.json").read_text()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_the_report_is_self_contained_and_markup_stays_text(models, tmp_path, out):
    tuned = diffattn.finetune(models[1], tmp_path / MARKUP, max_steps=2, seq_len=256, held_out_examples=2).output
    found = diffattn.evaluate([models[0], tuned], out, lengths=[512], samples=1, distractors=[1]).scores
    found.outcomes["source"]["attention"].details["example"]["sentences"][0] = "</p><script>{{ 7 * 7 }}</script>"
    page = Page(html := render_report(found, advise(found, {}), True))
    assert MARKUP in page.text and "<script>{{ 7 * 7 }}" in page.text
    assert not page.tags & {"img", "script", "link", "iframe"} and not page.attributes & {"src", "onerror"}
    assert re.findall('href="(.*?)"', html) == ["answers.html", "answers.csv"]
    assert "url(" not in page.text
    parts = [
        "cache bytes per token",
        f"{MARKUP} against source",
        "Needles found",
        "From the token before",
        "λ over training",
    ]
    assert [page.text.index(part) for part in parts] == sorted(page.text.index(part) for part in parts)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lengths", "512,2048"], "2048 tokens, and the context of"),
        (["--lengths", "1k"], "--lengths takes whole numbers"),
        (["--lengths", "32"], "cannot hold the needles"),
        (["--distractors", "40"], "Lower --distractors"),
        (["--samples", "0"], "--samples"),
        (["--samples", "1000000000"], "from 1 to 10,000"),
        (["--tasks", "needles,speed"], "no task 'speed'"),
        (["--qa", "bad.jsonl"], "bad.jsonl, line 2"),
        (["--qa", "chats.jsonl"], "chats.jsonl, line 1: --qa takes"),
        (["--text", "chats.jsonl"], "--text takes plain text"),
        (["--tasks", "needles", "--qa", "bad.jsonl"], "No chosen task reads --qa"),
        (["--prompt", "Hello"], "--prompt"),
        (["other-tokenizer"], "different tokenizers"),
        (["./absent"], "no folder"),
    ],
)
def test_mistakes_are_named_before_any_model_is_loaded(models, tmp_path, out, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Subject, "load", None)
    (tmp_path / "bad.jsonl").write_text('{"question": "q", "context": "c", "answers": ["c"]}\n{"question": "q"}')
    (tmp_path / "chats.jsonl").write_text('{"prompt": "a", "completion": "b"}')
    other = shutil.copytree(models[0], tmp_path / "other-tokenizer")
    vocabulary = json.loads((other / "tokenizer.json").read_text())["model"]
    tiny.edit_json(other / "tokenizer.json", model=vocabulary | {"merges": vocabulary["merges"][:5]})
    assert message in cli_error("evaluate", models[0], "--out", out, *SMALL, *flags)
    assert not out.exists()


def test_a_report_never_replaces_a_model(models):
    before = listing(models[1])
    assert "holds a model" in cli_error("evaluate", models[0], "--out", models[1], *SMALL, "--overwrite")
    assert listing(models[1]) == before
