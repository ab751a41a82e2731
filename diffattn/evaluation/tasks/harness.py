"""A task of lm-evaluation-harness. That library runs it, and its scores by example go into the paired statistics."""

import copy
import hashlib
import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from diffattn.data.encoding import Encoder
from diffattn.errors import SettingsError
from diffattn.evaluation.metrics import LM_EVAL
from diffattn.evaluation.settings import Measure, Outcome, Task
from diffattn.inference.subject import Subject

_FEWSHOT_SEED = 1234  # that of the library's command


class Harness(Task):
    name = LM_EVAL
    ablated = True
    cuts_to_fit = True

    def __init__(self, task: str) -> None:
        """`task` is a name, or the path of a task's YAML file."""
        try:
            from lm_eval.tasks import TaskManager
        except ImportError as error:
            raise SettingsError('That metric needs lm-evaluation-harness: pip install "diffattn[lm-eval]"') from error
        try:
            self._loaded = TaskManager(include_defaults=not os.path.isfile(task)).load([task])
            self.examples = [(own, doc) for own in self._tasks for doc in own.eval_docs]
        except Exception as error:  # its tasks, their files and the Hub raise their own
            raise SettingsError(f"lm-eval cannot load the task {task}: {' '.join(str(error).split())}") from error
        if any(getattr(own, "UNSAFE_CODE", False) for own in self._tasks):
            raise SettingsError(f"The task {task} runs the code that a model writes. Run it with lm_eval itself.")
        self._metric = self._first_mean(task)
        name = Path(task).name
        better = 1 if self._tasks[0].higher_is_better()[self._metric] else -1
        label = f"{self._metric} on {name}"
        self.measures = {self._metric: Measure(label, better, ".4g", f"scores {{}} in {label}", has_own_scale=True)}
        self.notes = [f"lm-eval runs {name} without a chat template, and overlap with it is not checked."]

    @property
    def _tasks(self) -> list[Any]:
        return list(self._loaded["tasks"].values())

    def _first_mean(self, task: str) -> str:
        for metric in self._tasks[0].aggregation() if self.examples else ():
            if all(getattr(own.aggregation().get(metric), "__name__", "") == "mean" for own in self._tasks):
                return metric
        raise SettingsError(f"No metric of {task} is a mean over examples, so it cannot give a paired verdict.")

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        configs = [
            own.dump_config() | {"metadata": None, "num_fewshot": own.config.num_fewshot or 0} for own in self._tasks
        ]
        for part in (*configs, *(doc for _, doc in self.examples)):
            digest.update(json.dumps(part, sort_keys=True, default=lambda value: type(value).__name__).encode())
        return digest.hexdigest()

    def sizes(self, encoder: Encoder) -> list[int]:
        """Roughly."""
        return [len(str(doc)) // 4 for _, doc in self.examples]

    def listed(self) -> list[dict[str, Any]]:
        return [
            {"question": str(own.doc_to_text(doc)), "answers": [_target(own, doc)], "passages": []}
            for own, doc in self.examples
        ]

    def run(self, subject: Subject) -> Outcome:
        """One rank runs it all."""
        (answers,) = subject.one_by_one([subject], self._answers)
        return Outcome({self._metric: [own["scores"][self._metric] for own in answers]}, {"answers": answers})

    def _answers(self, subject: Subject) -> list[dict[str, Any]]:
        from lm_eval.evaluator import evaluate
        from lm_eval.models.huggingface import HFLM

        for own in self._tasks:  # as `simple_evaluate` does, which has no result for any rank but the first
            own.set_config("num_fewshot", own.config.num_fewshot or 0)
            own.set_fewshot_seed(_FEWSHOT_SEED)
        tokenizer = copy.deepcopy(subject.encoder.tokenizer)  # which gets a token for padding
        batch_size = subject.batch_size or ("auto" if subject.model.device.type == "cuda" else 8)
        model = HFLM(subject.model, backend="causal", tokenizer=tokenizer, batch_size=batch_size)
        by_task = evaluate(model, self._loaded, bootstrap_iters=0)["samples"]
        return [
            {"prediction": _prediction(sample), "scores": {self._metric: float(sample[self._metric])}}
            for samples in map(by_task.get, self._loaded["tasks"])
            for sample in samples
            if sample["filter"] == samples[0]["filter"]
        ]


def _target(task: Any, doc: Any) -> str:
    target = task.doc_to_target(doc)
    is_index = isinstance(target, int) and task.config.doc_to_choice is not None
    return str(task.doc_to_choice(doc)[target] if is_index else target)


def _prediction(sample: dict[str, Any]) -> str:
    """The reply, or the likeliest of several continuations."""
    responses = sample["filtered_resps"]
    if isinstance(responses[0], str):
        return responses[0]
    return str(max(zip(responses, sample["arguments"], strict=True))[1][-1]).strip() if len(responses) > 1 else ""
