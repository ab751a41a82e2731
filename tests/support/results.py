"""The results of an evaluation, from scores that a test makes up."""

from dataclasses import asdict

from diffattn.evaluation import metrics
from diffattn.evaluation.results import CollapseFacts, Facts, Results, finite_or_null
from diffattn.evaluation.settings import Measure, Outcome, Settings, Suite
from diffattn.evaluation.tasks.perplexity import HeldOut, Perplexity
from diffattn.evaluation.tasks.qa import QA
from diffattn.runs.plan import Arm, Comparison, Plan, Scoring

OWN = {f"test.{name}": metrics.MEASURES[name] for name in ("choice", "preference")}
OWN |= {key: Measure(key, 1, ".4g", has_own_scale=True) for key in ("test.rare", "test.skewed", "lm_eval.acc")}
MEASURES = ("qa.f1", "held_out.loss", "perplexity.loss")


def facts(name, tuned):
    return Facts("llama", None if name in ("source", "control") else "v2", True, 1, 1, [], "float32", tuned, {})


def made_up(scores, tuned_source=False):
    """`scores` has, for each arm, a dict for each seed from a measure's key to its scores."""
    seeds, outcomes, models, collapsed, of_forms = {}, {}, {}, {}, []
    for name, by_seed in scores.items():
        seeds[name] = {str(seed): f"{name} {seed}" if seed else name for seed in range(len(by_seed))}
        for model, by_key in zip(seeds[name].values(), finite_or_null(by_seed), strict=True):
            outcomes[model] = {key.split(".")[0]: Outcome({key.split(".")[1]: own}) for key, own in by_key.items()}
            own = facts(name, tuned_source or name != "source")
            if name.endswith("collapsed"):
                fit = {"kl": 0, "agreement": 1, "error_by_layer": [], "tokens": 99, "seq_len": 33, "has_data": False}
                collapsed[name] = CollapseFacts(**asdict(own), **fit)
                of_forms += [Comparison(name, name.rpartition(",")[0]), Comparison(name, "source")]
            else:
                models[model] = own
    arms = [Arm(name, name if name in ("source", "control") else "retrofit", []) for name in scores if name in models]
    has_control = "control" in scores
    pairs = [Comparison(arm.name, "control", True) for arm in arms if arm.role == "retrofit" and has_control]
    pairs += [Comparison(arm.name, "source", not has_control) for arm in arms if arm.role != "source"]
    keys = [key for key in (*OWN, *MEASURES) if key in by_key]
    scoring = Scoring([64], 1, 0, "", [], None, None, False, "float32", False, [], False, False, {}, "test.csv")
    own = [key for key in keys if key != MEASURES[2]]
    plan = Plan("evaluate", arms, [], pairs, scoring, measure=keys[0], reason="it is made up", own_measures=own)
    tasks = [task for task in (HeldOut, Perplexity, QA) if task.name in outcomes["source"]]
    suite = Suite(Settings([64], 1, 0, "", [], None, None), tasks, [], {})
    measures = {key: OWN[key] for key in keys if key in OWN} | suite.measures
    return Results(plan, measures, seeds, outcomes, models, collapsed, of_forms, versions={"diffattn": "0"})
