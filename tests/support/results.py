"""The results of an evaluation, from scores that a test makes up."""

from types import SimpleNamespace

from diffattn.evaluation.results import Arm, assemble, finite_or_null
from diffattn.evaluation.tasks.perplexity import HeldOut, Perplexity
from diffattn.evaluation.tasks.qa import QA


def made_up(scores):
    """`scores` has, for each arm, a dict for each seed from a measure's key to its scores."""
    arms, measured = [], {"outcomes": {}, "models": {}, "collapsed": {}}
    for name, seeds in scores.items():
        variant = None if name in ("source", "control") else "v2"
        facts = {"variant": variant, "model_type": "llama", "tuned": name != "source", "finite": True}
        for seed, by_key in enumerate(seeds):
            model = SimpleNamespace(last_finetune={"recipe": {"seed": seed}})
            against = None if seed or name == "source" else name.rpartition(",")[0] or "source"
            arms.append(Arm(f"{name} {seed}" if seed else name, model, against, repeats=name if seed else None))
            outcomes = {key.split(".")[0]: {"scores": {key.split(".")[1]: values}} for key, values in by_key.items()}
            measured["outcomes"][arms[-1].name] = outcomes
            if name.endswith("collapsed"):
                measured["collapsed"][name] = {"tokens": 99, "seq_len": 33, "has_data": False, "finite": True}
            else:
                measured["models"][arms[-1].name] = dict(facts)
    tasks = [task for task in (HeldOut, Perplexity, QA) if task.name in outcomes]
    measured["settings"] = {"qa": "qa" in outcomes, "text": None}
    variants = [name for name in scores if name in measured["models"] and measured["models"][name]["variant"]]
    pairs = [(name, "control") for name in variants if "control" in scores]
    return finite_or_null(assemble(arms, tasks, measured, pairs))
