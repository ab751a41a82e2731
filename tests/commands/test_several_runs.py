"""Variants, rates and seeds in one `retrofit`, the file that repeats it, and its dry run."""

import json
import re
from collections import Counter

import pytest
import torch
import yaml
from transformers import AutoTokenizer

import diffattn
from diffattn.evaluation.tasks.perplexity import HeldOut
from diffattn.inference.subject import Subject
from tests.support.browser import SCHEMES, WIDTHS, opened
from tests.support.launching import on_two_ranks
from tests.support.processes import ROOT, cli, cli_error, listing
from tests.support.runs import last_step, trained, update_distance

pytestmark = pytest.mark.slow

BRIEF = ["--max-steps", 2, "--seq-len", 200, "--tasks", "outliers", "--samples", 1, "--lengths", 32, "--no-ablation"]
BRIEF += ["--metric", "loss"]


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "boxes.jsonl"
    found = ({"question": f"Who is {n}?", "context": f"{n} is A{n}.", "answer": f"A{n}"} for n in range(320))
    path.write_text("".join(json.dumps(row) + "\n" for row in found))
    return path


@pytest.fixture(scope="module")
def whole(zoo, rows, tmp_path_factory):
    """The result, and how often each model was scored on each held-out example."""
    scored = Counter()

    def run(task, subject, real=HeldOut.run):
        model = sum(parameter.sum().item() for parameter in subject.model.parameters())
        scored.update((model, *example.ids) for example in task.examples)
        return real(task, subject)

    options = {"variant": "split,grouped", "lr": [1e-5, 1e-2], "seeds": 2, "control": True, "max_steps": 3}
    options |= {"prompt": "{context}{question}", "seq_len": 64, "tasks": "qa", "samples": 2, "ablation": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HeldOut, "run", run)
        patch.setattr("diffattn.inference.replies.ANSWER_TOKENS", 2)
        return diffattn.retrofit(zoo.smallest(), tmp_path_factory.mktemp("whole") / "out", data=rows, **options), scored


def test_each_arm_keeps_its_best_rate_on_examples_that_the_verdict_never_sees(whole):
    result, scored = whole
    runs = ("lr1e-05-seed0", "lr0.01-seed0", "lr0.01-seed1")
    made = {f"{arm}-{run}" for arm in ("split", "grouped", "control") for run in runs}
    made |= {"checkpoints", "report", "converted-split", "converted-grouped"}
    assert {path.name for path in result.model.output.parent.iterdir()} == made
    assert (result.model.output.name, result.control.output.name) == ("split-lr0.01-seed0", "control-lr0.01-seed0")
    assert result.control.trained_parameters == pytest.approx(result.model.trained_parameters, rel=0.01)
    assert set(scored.values()) == {1}
    # Each of the nine runs and the source meets a choosing example. The runs at the worse rate meet no other.
    models_by_example = Counter(key[1:] for key in scored)
    assert Counter(models_by_example.values()) == {10: 8, 7: 8}
    choosing = [ids for ids, count in models_by_example.items() if count == 10]
    texts = "".join(AutoTokenizer.from_pretrained(result.model.output).batch_decode(choosing))
    assert "Who is" in texts and not [row for row in result.evaluation.answers if row["question"] in texts]


def test_the_results_name_the_experiment_and_make_a_table(whole):
    result = whole[0]
    experiment = result.results["experiment"]
    assert (experiment["data"], experiment["steps"], experiment["seeds"]) == (["boxes.jsonl"], 3, 2)
    assert [len(row["passages"]) for row in result.evaluation.answers] == [n for n in (1, 2, 4, 8) for _ in range(6)]
    table = result.to_pandas()
    losses = table[table.measure == "held_out.loss"]
    assert list(losses.arm) == ["source", "split", "split", "grouped", "grouped", "control", "control"]
    assert losses.seed.isna().sum() == 1 and list(losses.seed[1:]) == [0, 1] * 3 and losses.value.is_unique
    assert losses.value[losses.arm == "split"].mean() == pytest.approx(
        result.results["means"]["split"]["held_out.loss"]
    )
    card = result.control.output.with_name("control-lr0.01-seed1") / "README.md"
    assert "this model is control" in card.read_text() and "split against control" in card.read_text()


@WIDTHS
@SCHEMES
def test_the_report_opens_with_what_was_done_and_found(browser, whole, width, scheme):
    with opened(browser, whole[0].evaluation.report, width, scheme) as page:
        opening = page.locator("#opening").inner_text()
        wanted = [whole[0].results["experiment"]["model"], "boxes.jsonl", "3 steps", "6 questions", "cannot tell"]
        assert [opening.index(words) for words in wanted] == sorted(opening.index(words) for words in wanted)
        assert page.locator("h2").all_text_contents() == ["Training", "Cost", "Diagnostics"]
        lines = page.locator("#main polyline").all()
        assert [len(line.get_attribute("points").split()) for line in lines] == [4] * 4
        assert all(len({line.get_attribute(key) for line in lines}) == 4 for key in ("stroke", "stroke-dasharray"))
        lambdas = page.locator("svg[aria-label^='λ over'] polyline").all()
        assert [line.bounding_box()["height"] < 20 for line in lambdas] == [True, True]


@pytest.mark.sweep
def test_from_one_of_each_it_grows_by_what_is_new(zoo, rows, out):
    command = ["retrofit", zoo.smallest(), out, "--data", rows, *BRIEF, "--control"]
    assert trained(cli(*command, "--variant", "grouped", "--lr", 0.01)) == ["model", "control"]
    printed = cli(*command, "--variant", "grouped", "--lr", 0.01, "--seeds", 2)
    assert trained(printed) == ["model-seed1", "control-seed1"] and "Converted" not in printed
    assert re.findall(r"(.*): \w+ took", printed) == []  # training has stored their held-out losses
    printed = cli(*command, "--variant", "v2,grouped", "--lr", 0.01, "--seeds", 2)
    # The first control trains fewer parameters than `v2`.
    assert (
        trained(printed) == ["v2-seed0", "v2-seed1", "control-v2-seed0", "control-v2-seed1"]
        and printed.count("Converted") == 1
    )
    assert trained(cli(*command, "--variant", "v2,grouped", "--lr", 0.01, "--seeds", 2)) == []
    assert [last_step(out / name)["recipe"]["lambda_lr"] for name in ("model", "v2-seed0")] == [1e-2, 3e-4]
    printed = cli(*command, "--variant", "v2,grouped", "--lr", "1e-6,0.01", "--seeds", 2)
    assert set(trained(printed)) == {f"{arm}-lr1e-06-seed0" for arm in ("v2", "grouped", "control", "control-v2")}
    verdict, table, _, path = printed.split("\n\n")[:4]
    assert "control" in verdict and len(table.splitlines()) == 6 and path.startswith("Wrote")


def test_the_written_file_repeats_a_run_and_flags_win_over_it(zoo, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("retrofit", zoo.smallest(), "runs/first", "--data", rows, *BRIEF, "--set", "lr=0.01", "--set", "warmup=0.5")
    assert "push runs/first/model " in (tmp_path / "runs/first/report/report.html").read_text()
    file = "runs/first/report/command.yaml"
    assert trained(cli("retrofit", "--config", file)) == []
    again = diffattn.retrofit(**yaml.safe_load((tmp_path / file).read_text()) | {"output": "again"}).model.output
    assert listing(again)["model.safetensors"] == listing(tmp_path / "runs/first/model")["model.safetensors"]
    cli("retrofit", zoo.smallest(), "other", "--config", file, "--max-steps", 1)
    assert last_step(tmp_path / "other/model")["recipe"].items() >= {"max_steps": 1, "warmup": 0.5, "lr": 0.01}.items()


def test_pretrain_takes_a_file_too(configs, text, tmp_path, out):
    settings = {"config": str(configs["small"]), "output": str(out), "data": str(text), "control": "yes"}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(settings | {"dry_run": True}))
    assert re.findall(r"^(\w+) +1 ", cli("pretrain", "--config", file, "--variant", "paper"), re.M) == [
        "paper",
        "control",
    ]
    assert cli("pretrain", "3m", "--config", file) != cli("pretrain", "--config", file) and not out.exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("output: o", "SOURCE is missing"),
        ("source: SRC\noutput: o\nseeds: many", "`seeds` in"),
        ("source: SRC\noutput: o\ncontrol: 3", "true or false"),
        ("source: SRC\noutput: o\nvariant: [split, v3]", "--variant takes"),
        ("source: SRC\noutput: o\nmax_step: 3", "Did you mean `max_steps`"),
        ("source: SRC\noutput: o\nlr: 1\nlr: 2", "twice"),
        ("- source", "setting: value"),
    ],
)
def test_a_mistake_in_the_file_is_named(zoo, tmp_path, monkeypatch, content, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.yaml").write_text(content.replace("SRC", str(zoo.smallest())))
    assert message in cli_error("retrofit", "--config", "run.yaml") and not (tmp_path / "o").exists()


@pytest.mark.distributed
@pytest.mark.skipif(torch.accelerator.is_available(), reason="it needs CPU ranks")
@pytest.mark.sweep
def test_the_same_file_on_two_ranks(zoo, rows, tmp_path, out):
    flags = ["--lr", "1e-5,0.01", "--seeds", 2, "--batch-size", 2, "--set", "precision=fp32"]
    cli("retrofit", zoo.smallest(), one := tmp_path / "one", "--data", rows, *BRIEF, *flags)
    command = ["retrofit", zoo.smallest(), out, "--config", one / "report/command.yaml"]
    ended, printed = on_two_ranks("ddp", tmp_path, command)
    assert ended and printed.count("report.html") == 1, printed
    name, other, start = "model-lr0.01-seed1", "model-lr0.01-seed0", one / "converted"
    assert last_step(out / name)["processes"] == 2
    assert update_distance(out / name, one / name, start) < 0.05 < update_distance(out / name, one / other, start)


def test_the_dry_run_of_the_example_shows_its_cost_and_writes_nothing(zoo, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Subject, "load", None)
    flags = ["--data", rows, "--qa", rows, "--seq-len", 256, "--distractors", 1, "--tasks", "qa", "--dry-run"]
    printed = cli("retrofit", zoo.smallest(), "--config", ROOT / "examples/decisive.yaml", *flags)
    assert re.findall(r"^(\w+) +5 ", printed, re.MULTILINE) == ["split", "grouped", "control"]
    assert all(words in printed for words in ("⟦A", "memory", "of disk", "FLOPs.")) and not list(tmp_path.iterdir())


def test_a_collapse_is_fitted_only_if_it_could_be_shipped_or_is_asked_for(zoo, rows, out):
    command = [
        "retrofit",
        zoo.smallest(),
        out,
        "--data",
        rows,
        *(word for word in BRIEF if word != "--no-ablation"),
        "--control",
    ]
    assert "Ship control" in (printed := cli(*command)) and "collapsed" not in printed
    assert "Fitting retrofit, collapsed" in cli(*command, "--collapse")
