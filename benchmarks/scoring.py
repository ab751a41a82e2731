"""The time of scoring, over that of reading its prompts alone and that of lm-evaluation-harness.

    python -m benchmarks.scoring HuggingFaceTB/SmolLM2-135M-Instruct --questions questions.jsonl

"The prompts alone" is one pass over each whole example, by itself and for its last logits. A shape's name stands for a
random model. With --card, it counts the launches and the waits on a simulated GPU instead.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

if "--card" in sys.argv:  # before Transformers looks for devices
    from tests.simulated_gpu.simulate import counts, plug_in

    plug_in("H100")

import torch

from benchmarks.cost.arms import SHAPES, random_source
from benchmarks.cost.measuring import device_name, interleaved
from benchmarks.markdown import table
from benchmarks.retrofit import save_tokenizer
from diffattn.data.readers import read_records
from diffattn.data.records import Question
from diffattn.evaluation.tasks.qa import QA, request_of
from diffattn.inference.subject import Subject
from diffattn.planning.scoring import choose_tasks
from diffattn.weights.opening import open_model
from diffattn_settings.commands import Evaluating

LM_EVAL_BATCHES = (1, 8)


def tasks_of(model: Any, options: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    sizes: dict[str, Any] = {"lengths": [options.length], "samples": options.samples}
    wanted = {name: Evaluating(tasks=name, **sizes) for name in ("needles", "icl", "perplexity")}
    wanted["questions among distractors"] = Evaluating(tasks="qa", distractors=[9], **sizes)
    if options.questions:
        records = (record for _, record in read_records(str(options.questions), "test") if isinstance(record, Question))
        rows = [
            {"question": row.question, "passages": [passage.text for passage in row.passages], "answers": row.answers}
            for row in islice(records, options.skip, options.skip + options.count)
        ]
        (scratch / "qa.json").write_text(json.dumps(rows))
        labelled = [
            row | {"answers": [("history", "science", "sport", "the arts")[n % 4]]} for n, row in enumerate(rows)
        ]
        wanted["questions"] = Evaluating(tasks="qa", qa=scratch / "qa.json", as_is=True)
        wanted["labels"] = Evaluating(tasks=[], test=labelled)
        wanted["loss"] = Evaluating(tasks=[], test=rows, metric="loss", samples=1)
    return {
        name: choose_tasks([model], own).tasks[0] for name, own in wanted.items() if name in (options.only or wanted)
    }


def examples_of(task: Any, subject: Subject) -> list[list[int]]:
    """As the task hands them to the model. Of several options, only the prompt counts."""
    found: list[list[int]] = []

    class Listening(Subject):
        def continued(self, rows: Any) -> Any:
            found.extend([*row.prompt, *(row.options[0] if len(row.options) == 1 else ())] for row in rows)
            return subject.continued(rows)

        def complete(self, requests: Any) -> Any:
            found.extend(request.prompt for request in requests if task.writes)
            return subject.complete(requests)

    task.run(Listening(subject.model, subject.encoder))  # which also warms it up
    return found


def read_alone(model: Any, examples: list[list[int]]) -> None:
    for ids in examples:
        model(torch.tensor([ids], device=model.device), use_cache=False, logits_to_keep=1)


def by_lm_eval(model: Any, task: QA, subject: Subject, batch_size: int) -> Callable[[], Any]:
    """The same prompts, with the same limit of tokens, and a stop at the end of the line."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    tokenizer = subject.encoder.tokenizer
    requests = [request_of(example.row, task.prompt, subject.encoder) for example in task.examples]
    asked = [(tokenizer.decode(own.prompt), {"until": ["\n"], "max_gen_toks": own.limit}) for own in requests]
    instances = [Instance("generate_until", {}, arguments, 0) for arguments in asked]
    return partial(HFLM(model, tokenizer=tokenizer, batch_size=batch_size).generate_until, instances, disable_tqdm=True)


def timed(name: str, task: Any, subject: Subject, plain: Any, rounds: int) -> dict[str, Any]:
    examples = examples_of(task, subject)
    sample = examples[:: max(len(examples) // 48, 1)]  # `icl` has hundreds
    runs: dict[str, Any] = {"ours": partial(task.run, subject), "alone": partial(read_alone, plain, sample)}
    if name == "questions" and find_spec("lm_eval"):
        runs |= {str(size): by_lm_eval(plain, task, subject, size) for size in LM_EVAL_BATCHES}
    seconds = {key: median(times) for key, times in interleaved(runs, rounds, plain.device).items()}
    ours, alone = seconds.pop("ours"), seconds.pop("alone") * sum(map(len, examples)) / sum(map(len, sample))
    over_lm_eval = ours / min(seconds.values()) if seconds else None
    return {
        "task": name,
        "examples": len(examples),
        "seconds": ours,
        "over_prompts": ours / alone,
        "over_lm_eval": over_lm_eval,
    }


def counted(name: str, task: Any, subject: Subject) -> dict[str, Any]:
    row: dict[str, Any] = {"task": name, "examples": len(task.examples)}
    for label, batch_size in (("one at a time", 1), ("by default", None)):
        before = counts()
        task.run(Subject(subject.model, subject.encoder, batch_size))
        launches, waits = (count / len(task.examples) for count in counts(before))
        row |= {f"launches, {label}": launches, f"waits, {label}": waits}
    return row


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--questions", type=Path, help="A file of questions with passages.")
    parser.add_argument("--count", type=int, default=32)
    parser.add_argument("--skip", type=int, default=0)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--only", nargs="+", metavar="TASK")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--dtype", default="bfloat16" if torch.cuda.is_available() else "float32")
    parser.add_argument("--card", action="store_true")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    device, dtype = torch.device("cuda" if torch.cuda.is_available() else "cpu"), getattr(torch, options.dtype)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        source = options.model
        if source in SHAPES:
            source = random_source(source, None, Path(scratch) / "model", dtype, device)
            save_tokenizer(source, min(SHAPES[options.model][-1], 2000))
        model = open_model(source)
        subject, plain = Subject.load(model, dtype, False, None), model.from_pretrained(dtype=dtype).to(device)
        for name, task in tasks_of(model, options, Path(scratch)).items():
            rows.append(
                counted(name, task, subject) if options.card else timed(name, task, subject, plain, options.rounds)
            )
            if options.json:
                options.json.write_text(json.dumps({"scoring": rows}, indent=1))
    cells = [
        [f"{value:,.2f}" if isinstance(value, float) else str(value or "") for value in row.values()] for row in rows
    ]
    print(f"{options.model} in {options.dtype} on {device_name(device)}")
    print(table([key.replace("_", " ") for key in rows[0]], cells))


if __name__ == "__main__":
    main()
