"""lm-evaluation-harness, which is the tool for standard benchmarks."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import diffattn
from diffattn.data.encoding import Encoder
from tests.support import tiny
from tests.support.processes import run_python

pytestmark = pytest.mark.slow

TASK = """
task: local
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl}}
test_split: test
output_type: loglikelihood
doc_to_text: "{{text}}"
doc_to_target: "{{next}}"
metric_list: [{metric: perplexity, aggregation: perplexity, higher_is_better: false}]
"""


@pytest.mark.skipif(not find_spec("lm_eval"), reason="needs lm-eval")
@pytest.mark.sweep
def test_lm_eval_scores_a_conversion_as_its_source(zoo, tmp_path):
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/local.yaml").write_text(TASK)
    (tmp_path / "rows.jsonl").write_text(
        "".join(f'{{"text": "It was {n} and", "next": " {n + 1}"}}\n' for n in range(6))
    )
    code = """
        import functools, os, runpy, sys
        os.environ["HF_HOME"] = "home"
        from lm_eval.tasks import TaskManager  # most of a run would go to listing the tasks that it ships
        TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
        for number, folder in enumerate(sys.argv[1:]):  # the command, three times in one process
            sys.argv = ["lm_eval", "--model", "hf", "--model_args", f"pretrained={folder},trust_remote_code=True"]
            sys.argv += ["--include_path", "tasks", "--tasks", "local", "--device", "cpu", "--output_path", str(number)]
            runpy.run_module("lm_eval", run_name="__main__")
    """
    run_python(code, tmp_path, zoo.source("llama"), zoo.converted(), zoo.perturbed())
    source, converted, perturbed = (
        json.loads(next((tmp_path / number).rglob("results*.json")).read_text())["results"]["local"]["perplexity,none"]
        for number in "012"
    )
    assert converted == pytest.approx(source, rel=1e-5)
    assert perturbed != pytest.approx(source, rel=1e-2)


CHOICE_TASK = """
task: tickets
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl}, cache_dir: cache}
test_split: test
output_type: multiple_choice
doc_to_text: rendered
doc_to_choice: options
doc_to_target: gold
target_delimiter: ""
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


def compare_with_lm_eval(models, tokenizer, tickets):
    """lm-eval gets the rows as the chat template renders them, in the working directory."""
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    encoder, labels = Encoder(tokenizer), sorted({row["completion"] for row in tickets})
    options = [tokenizer.decode(encoder.answer(label)) for label in labels]
    with Path("rows.jsonl").open("w") as lines, Path("task.yaml").open("w") as task:
        task.write(CHOICE_TASK)
        for row in tickets:
            rendered = encoder.template.prompt([{"role": "user", "content": row["prompt"]}])
            print(
                json.dumps({"rendered": rendered, "options": options, "gold": labels.index(row["completion"])}),
                file=lines,
            )
    result = diffattn.evaluate(models, "report", test=tickets, metric="lm_eval:task.yaml", tasks=[], ablation=False)
    assert result.results["headline"]["measure"] == "lm_eval.acc"
    for name, folder in models.items():
        arguments = {"pretrained": str(folder), "dtype": result.results["settings"]["dtype"], "add_bos_token": False}
        own = simple_evaluate(
            "hf", arguments, ["task.yaml"], device="cpu", task_manager=TaskManager(include_defaults=False)
        )
        means = result.results["means"][name]
        assert means["lm_eval.acc"] == pytest.approx(own["results"]["tickets"]["acc,none"])
        assert means["test.choice"] == pytest.approx(means["lm_eval.acc"])
    return result


@pytest.mark.skipif(not find_spec("lm_eval"), reason="needs lm-eval")
def test_a_task_of_lm_eval_gives_its_own_mean_and_so_does_choice(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tickets = [{"prompt": f"{n * 37} {'ab' * n}", "completion": "xyz"[n % 7 % 3]} for n in range(30)]
    models = {"control": zoo.source("llama"), "retrofit": zoo.perturbed()}
    tokenizer = tiny.tokenizer()
    result = compare_with_lm_eval(models, tokenizer, tickets)
    assert any(row["differ"] for row in result.answers if row["task"] == "lm_eval")
    (tmp_path / "other.yaml").write_text(CHOICE_TASK.replace("aggregation: mean", "aggregation: median"))
    for task, words in (("other.yaml", "No metric of other.yaml is a mean"), ("rows.jsonl", "cannot load the task")):
        with pytest.raises(diffattn.SettingsError, match=words):
            diffattn.evaluate(models, "refused", metric=f"lm_eval:{task}")


@pytest.mark.hub
@pytest.mark.sweep
def test_the_same_on_real_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # lm-eval adds up the likelihoods in the model's dtype, where bf16 rounds close options to a tie.
    name = "fp32"
    AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype="float32").save_pretrained(name)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M").save_pretrained(name)
    diffattn.convert(name, "converted")
    kinds = {
        "animal": "dog cat horse wolf fox goat",
        "fruit": "pear plum lime fig peach mango",
        "tool": "saw axe rake drill",
    }
    rows = [
        {"prompt": f"Is a {word} a tool, a fruit or an animal?", "completion": word_kind}
        for word_kind, words in kinds.items()
        for word in words.split()
    ]
    result = compare_with_lm_eval({"source": name, "retrofit": "converted"}, AutoTokenizer.from_pretrained(name), rows)
    assert 0 < result.results["means"]["source"]["test.choice"] < 1
