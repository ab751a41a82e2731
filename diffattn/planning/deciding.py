"""Chooses the rows and the measure that the verdict rests on, before any score is known."""

from collections.abc import Collection
from dataclasses import replace

from diffattn.data.answer_forms import label_of
from diffattn.data.encoding import Encoder
from diffattn.data.readers import as_source
from diffattn.errors import SettingsError
from diffattn.evaluation.metrics import LM_EVAL, Metric, metric_for
from diffattn.evaluation.own_rows import OwnRows, read_test
from diffattn.evaluation.settings import HELD_OUT, TEXT, Settings, Suite, Task
from diffattn.evaluation.tasks.harness import Harness
from diffattn.evaluation.tasks.own_test import TEST, ByChoice, ByPreference, OwnTest, own_test
from diffattn.inference.classifying import class_numbers
from diffattn.weights.model import Checkpoint
from diffattn_settings.commands import Evaluating

_STAND_INS = ("qa.f1", "needles.hard", "icl.accuracy", TEXT)
_REASONS = {
    "qa.f1": "the rows are questions",
    HELD_OUT: "the held-out rows are texts, or their answers are too long to have one right wording",
    TEXT: "it is the only data of yours that was given",
}


def own_tasks(
    options: Evaluating,
    metric: Metric | None,
    held_out: OwnRows | None,
    asked_by: Collection[str],
    settings: Settings,
    encoder: Encoder,
    context: int,
) -> list[Task]:
    """Held-out rows get the `test` task only for a measure that no other task takes of them."""
    tasks: list[Task] = [Harness(metric.name)] if metric and metric.is_lm_eval else []
    given = None if tasks else metric
    if options.test is not None:
        rows = read_test(as_source(options.test, "test"), settings, encoder, bool(given and given.function))
        return [*tasks, own_test(rows, given or metric_for(rows.forms), settings, encoder, context)]
    if tasks or not (held_out and held_out.rows) or (options.qa and not given):
        return tasks
    chosen, forms = given or metric_for(held_out.forms), held_out.forms
    is_asked = "qa" in asked_by and (options.qa or (settings.questions and forms.is_most(forms.questions)))
    if chosen.built_in == "loss" or (is_asked and chosen.built_in in ("exact_match", "f1")):
        return []
    if options.qa:
        raise SettingsError(f"The metric {chosen.name} does not go with --qa. Give those rows as --test.")
    return [own_test(held_out, chosen, settings, encoder, context)]


def check_classifier(model: Checkpoint, tasks: list[Task]) -> None:
    """It writes no reply and has no likelihoods."""
    test = tasks[0] if len(tasks) == 1 else None
    if not isinstance(test, ByChoice | ByPreference):
        raise SettingsError(
            f"{model.name} is a classifier, so it is scored only on --test, by `choice` or `preference`. Give labels "
            "or pairs there, and leave out --tasks."
        )
    names = model.config.id2label
    if len(names) > 1 and isinstance(test, ByPreference):
        raise SettingsError(f"{model.name} has {len(names)} labels, and only a model with one score can rank pairs.")
    if len(names) > 1 and isinstance(test, ByChoice):
        for option in sorted(test.options):
            if label_of(option) not in class_numbers(names):
                raise SettingsError(f"{model.name} has no label {option!r}. It has {', '.join(names.values()):.300}.")


def own_measures(suite: Suite) -> list[str]:
    """Those on the user's data, the most telling first."""
    settings = suite.settings
    is_own = {"qa.f1": settings.qa or settings.questions, HELD_OUT: True, TEXT: settings.text}
    own = [f"{task.name}.{task.metric.name}" for task in suite.tasks if isinstance(task, OwnTest)]
    own += [key for key in is_own if is_own[key] and key in suite.measures]
    tasks = {LM_EVAL, *(key.partition(".")[0] for key in own)}
    first = [suite.measure] if suite.measure and suite.measure.partition(".")[0] in tasks else []
    return list(dict.fromkeys(first + own))


def with_measure(suite: Suite, metric: Metric | None) -> Suite:
    """It has none if no measure of quality is taken, or if the `metric` has no rows yet."""
    test = next((task for task in suite.tasks if isinstance(task, OwnTest)), None)
    suite, own = replace(suite, test=test.own.name if test else None), own_measures(suite)
    if metric:
        tasks = (
            [LM_EVAL] if metric.is_lm_eval else [TEST] if metric.function else [TEST, "qa", "held_out", "perplexity"]
        )
        keys = (key for task in tasks for key in suite.measures if key.startswith(f"{task}."))
        named = next((key for key in keys if metric.is_lm_eval or key.partition(".")[2] == metric.name), None)
        return replace(suite, measure=named, reason=metric.reason)
    if own:
        return replace(suite, measure=own[0], reason=test.metric.reason if test else _REASONS[own[0]])
    stand_in = next((key for key in _STAND_INS if key in suite.measures), None)
    return replace(suite, measure=stand_in, reason="none of your data was given")
