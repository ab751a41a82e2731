"""Which model to ship, and the questions that `retrofit` asks."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from math import nan

import pytest
import torch

import diffattn
from diffattn.evaluation import advice, scoring
from diffattn.evaluation.advice import advise
from diffattn.inference.subject import Subject
from tests.support import tiny
from tests.support.processes import cli
from tests.support.results import made_up
from tests.support.runs import weights

FOLDERS = {"source": "s", "retrofit": "model", "control": "my control"}
TASKS = ("held_out.loss", "perplexity.loss")
COLLAPSE = "collapse model collapsed --all --tokens 99 --seq-len 33"


def results(units=40, tuned_source=False, **losses):
    """Each model has its loss on held-out data and on the packaged text. Its samples scatter around those."""
    scores = {}
    for name, pair in losses.items():
        scatter = [0.01 * (-1) ** (unit + len(name)) for unit in range(units)]
        by_task = {task: [mean + step for step in scatter] for task, mean in zip(TASKS, pair, strict=True)}
        scores["retrofit, collapsed" if name == "collapsed" else name] = [by_task]
    return made_up(scores, tuned_source)


@pytest.mark.parametrize(
    ("retrofit", "control", "collapsed", "answer", "command"),
    [
        ((2, 3), (2, 3), (2, 3), "Not measurably", "push 'my control'"),
        ((2, 4), (2, 3), (2, 4), "Not measurably", "push 'my control'"),
        ((2, 2), (1, 3), (2, 2), "Perhaps not.", "push 'my control'"),
        ((1, 4), (2, 3), (1, 4), "Perhaps.", COLLAPSE),
        ((1, 3), (2, 3), (1, 3), "Perhaps.", COLLAPSE),
        ((1, 3), (2, 3), (2, 3), "Perhaps.", "push model"),
        ((1, 3), (2, 3), (nan, nan), "Perhaps.", "push model"),
        ((1, 3), None, (1, 3), "No fine-tuned control", COLLAPSE),
        ((1, 3), (nan, nan), (2, 3), "control is not finite", "push model"),
        ((nan, nan), (1, 3), (nan, nan), "retrofit is not finite", "push 'my control'"),
    ],
)
def test_the_retrofit_is_shipped_only_if_it_earns_its_cost(retrofit, control, collapsed, answer, command):
    losses = {"source": (3, 3), "retrofit": retrofit, "collapsed": collapsed} | (
        {"control": control} if control else {}
    )
    found = advise(results(**losses), FOLDERS)
    assert answer in found.answer and found.command.startswith(f"diffattn {command}")


@pytest.mark.parametrize(
    "losses",
    [
        {"retrofit": (5, 3), "control": (4, 3)},
        {"retrofit": (4, 3), "control": (5, 3)},
        {"retrofit": (3, 4), "control": (3, 4)},
        {"retrofit": (nan, nan), "control": (nan, nan)},
        {"retrofit": (4, 2)},
        {"retrofit": (5, 3), "control": (4, 3), "units": 3},
    ],
)
def test_no_model_that_is_worse_than_its_source_is_shipped(losses):
    found = advise(results(source=(3, 3), collapsed=losses["retrofit"], **losses), FOLDERS)
    assert found.next_step.endswith("Keep source.") and not found.command


def test_the_advice_goes_by_all_seeds_as_the_report_does():
    def seeds(*means):
        return [{"held_out.loss": [mean + 0.01 * (-1) ** unit for unit in range(40)]} for mean in means]

    content = made_up({"source": seeds(3), "retrofit": seeds(3.2, 1, 1), "control": seeds(3.2, 1, 1)})
    assert content.finding("control", "source").measures["held_out.loss"].verdict != "worse"
    assert advise(content, FOLDERS).next_step.startswith("Ship control")
    assert (
        "did worse"
        in advise(made_up({"source": seeds(3), "retrofit": seeds(3.2), "control": seeds(3.2)}), FOLDERS).next_step
    )


def test_a_source_that_was_tuned_before_is_kept_too():
    content = results(source=(3, 3), retrofit=(5, 5), control=(4, 4), collapsed=(5, 5), tuned_source=True)
    assert advise(content, FOLDERS).next_step.endswith("Keep source.")


def test_a_collapse_that_ties_with_its_model_must_not_be_worse_than_the_source():
    content = results(source=(3, 3), retrofit=(2.999, 2), collapsed=(3.001, 2))
    assert advise(content, FOLDERS).command.startswith("diffattn push model")


def test_a_collapse_is_not_shipped_on_too_few_samples():
    content = results(source=(9, 9), retrofit=(1, 3), control=(5, 3), collapsed=(1, 3))
    assert "collapse model" in advise(content, FOLDERS).command
    content.outcomes["retrofit, collapsed"]["held_out"].scores["loss"][:2] = [-20, 22]
    assert advise(replace(content), FOLDERS).command.startswith("diffattn push model")


@pytest.mark.slow
def test_the_command_makes_the_collapse_that_was_scored(zoo, tmp_path, out, monkeypatch):
    scored, real = [], Subject.load

    def load(checkpoint, *args, **options):
        scored.append({name: tensor.load() for name, tensor in checkpoint.tensors.items()})
        return real(checkpoint, *args, **options)

    monkeypatch.setattr(Subject, "load", load)
    monkeypatch.setattr(advice, "_is_as_good", lambda *args: True)
    for module in (advice, scoring):
        monkeypatch.setattr(module, "to_ship", lambda results: ("retrofit", []))
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"Box {n}?", "completion": f"Shelf {n}."} for n in range(60)]
    settings = {"max_steps": 4, "lr": 0.01, "seq_len": 64, "tasks": "perplexity", "lengths": [64], "samples": 2}
    step = diffattn.retrofit(zoo.smallest(), out, data=rows, **settings).evaluation.next_step
    command = shlex.split(step.splitlines()[-1])[1:]
    cli(*command)
    assert weights(tmp_path / "collapsed").keys() == scored[-1].keys()
    assert all(torch.equal(tensor, scored[-1][name]) for name, tensor in weights(tmp_path / "collapsed").items())
    cli(*command[:-2], "--overwrite")  # without its data
    assert not all(torch.equal(tensor, scored[-1][name]) for name, tensor in weights(tmp_path / "collapsed").items())


@pytest.mark.slow
def test_a_model_of_nan_is_found_though_its_scores_are_finite(zoo, tmp_path, out):
    broken = shutil.copytree(zoo.smallest(), tmp_path / "broken")
    tiny.edit_weights(broken, lambda tensors: tensors["model.norm.weight"].fill_(nan))
    options = {"tasks": "needles", "lengths": [512], "samples": 1, "ablation": False}
    step = diffattn.evaluate([broken, zoo.smallest_converted()], out, **options).next_step
    assert "broken is not finite" in step and "Keep broken" not in step


@pytest.mark.slow
def test_retrofit_asks_its_held_out_questions_and_the_card_asks_alike(zoo, out, monkeypatch, capsys):
    rows = [{"question": f"Who is {n}?", "context": f"{n} is A{n}.", "answer": f"A{n}"} for n in range(60)]
    asked, real = [], Subject.complete
    monkeypatch.setattr(Subject, "complete", lambda s, requests: asked.extend(requests) or real(s, requests))
    settings = {"max_steps": 2, "seq_len": 64, "prompt": "'{context}\n```{question}", "lengths": [64], "samples": 1}
    result = diffattn.retrofit(zoo.smallest(), out, data=rows, control=True, tasks="qa", **settings)
    questions = result.evaluation.answers
    assert all(row["question"].startswith("Who is") for row in questions)
    assert [len(row["passages"]) for row in questions] == [1] * 3 + [2] * 3 + [3] * 3
    assert f"{out}/control" in result.evaluation.next_step and str(out) not in json.dumps(result.evaluation.results)

    code = re.search(r"````python\n(.*?)\n````", (out / "model/README.md").read_text(), re.DOTALL)[1]
    code = code.replace("YOUR PASSAGES", questions[0]["passages"][0][0]).replace(
        "YOUR QUESTION", questions[0]["question"]
    )
    exec(code.replace('"."', repr(str(out / "model"))).replace(", trust_remote_code=True", ""), names := {})
    assert names["inputs"]["input_ids"][0].tolist() == asked[0].prompt
