"""lm-evaluation-harness, which is the tool for standard benchmarks."""

import json
from importlib.util import find_spec

import pytest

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
