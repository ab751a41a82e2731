"""Which model to ship, and the questions that `retrofit` asks."""

import json
import re

import pytest

import diffattn
from diffattn.stages.evaluate.advice import advise
from diffattn.stages.evaluate.comparison import TIE, TOO_FEW
from diffattn.stages.evaluate.subject import Subject


def results(against_control, collapsed):
    def comparison(model, against, *verdicts):
        measures = {
            key: {"verdict": verdict} for key, verdict in zip(("held_out.loss", "other"), verdicts, strict=True)
        }
        return {"model": model, "against": against, "measures": measures}

    plain = {"variant": None, "model_type": "llama", "tuned": True}
    return {
        "measures": {"held_out.loss": {"better": -1}, "other": {"better": 1}},
        "models": {"source": plain | {"tuned": False}, "retrofit": plain | {"variant": "v2"}, "control": plain},
        "comparisons": [
            comparison("retrofit", "source", "better", "better"),
            *([comparison("retrofit", "control", *against_control)] if against_control else []),
            comparison("retrofit, collapsed", "retrofit", collapsed, TIE),
        ],
    }


@pytest.mark.parametrize(
    ("against_control", "collapsed", "answer", "command"),
    [
        ((TIE, TIE), TIE, "Not measurably", "push 'my control'"),
        ((TOO_FEW, TOO_FEW), TIE, "This run cannot tell", "push 'my control'"),
        ((TIE, "worse"), TIE, "No.", "push 'my control'"),
        (("worse", "better"), TIE, "Partly", "push 'my control'"),
        (("better", "worse"), TIE, "Partly", "collapse model"),
        (("better", TIE), TIE, "Yes.", "collapse model"),
        (("better", TIE), "worse", "Yes.", "push model"),
        (None, TIE, "No fine-tuned control", "collapse model"),
    ],
)
def test_the_retrofit_is_shipped_only_if_it_earns_its_cost(against_control, collapsed, answer, command):
    advice = advise(results(against_control, collapsed), {"source": "s", "retrofit": "model", "control": "my control"})
    assert answer in advice.answer and advice.command.startswith(f"diffattn {command} ")


@pytest.mark.slow
def test_retrofit_asks_its_held_out_questions_and_the_card_asks_alike(zoo, out, monkeypatch, capsys):
    rows = [{"question": f"Who is {n}?", "context": f"{n} is A{n}.", "answer": f"A{n}"} for n in range(60)]
    asked, real = [], Subject.complete
    monkeypatch.setattr(Subject, "complete", lambda s, requests: asked.extend(requests) or real(s, requests))
    settings = {"max_steps": 2, "seq_len": 64, "prompt": "'{context}\n```{question}", "lengths": [64], "samples": 1}
    result = diffattn.retrofit(zoo.smallest(), out, data=rows, control=True, tasks="qa", **settings)
    questions = result.evaluation.results["questions"]
    assert len(questions) == 3 and all(row["question"].startswith("Who is") for row in questions)
    assert f"{out}/control" in result.evaluation.next_step and str(out) not in json.dumps(result.evaluation.results)

    code = re.search(r"````python\n(.*?)\n````", (out / "model/README.md").read_text(), re.DOTALL)[1]
    code = code.replace("YOUR PASSAGES", questions[0]["passages"][0][0]).replace(
        "YOUR QUESTION", questions[0]["question"]
    )
    exec(code.replace('"."', repr(str(out / "model"))).replace(", trust_remote_code=True", ""), names := {})
    assert tuple(names["inputs"]["input_ids"][0].tolist()) == asked[0][0]
