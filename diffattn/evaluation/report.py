"""`report.html`: one page with no script and no outside resource. The template escapes every value."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from diffattn.evaluation.advice import Advice
from diffattn.evaluation.pages import line_chart, template
from diffattn.evaluation.plain_words import judged_by
from diffattn.evaluation.results import Facts, Results, mean_of
from diffattn.evaluation.results_file import experiment_of
from diffattn.evaluation.scaling import scaling_of, series_of
from diffattn.evaluation.settings import HELD_OUT
from diffattn.evaluation.tables import (
    comparison_table,
    confusion_table,
    distractor_table,
    lambda_table,
    own_settings,
    score_table,
)

_FIRST_SHOWN = 0.15  # of a pretraining. The fall of the loss before that would flatten the rest of its curve.


def render_report(results: Results, advice: Advice, has_answers: bool) -> str:
    plan = results.plan
    return template(Path(__file__).with_name("report.html.jinja")).render(
        results=results,
        plan=plan,
        advice=advice,
        experiment=experiment_of(plan) if plan.trained_arms else None,
        differences=own_settings(plan),
        scaling=scaling_of(results),
        scores=score_table(results),
        charts=_charts(results),
        details=partial(_details, results),
        judged_by=judged_by(results),
        has_answers=has_answers,
        comparison_table=comparison_table,
        confused=confusion_table(results),
        by_distractors=distractor_table(results),
        lambdas=lambda_table(results),
        shade=_shade,
    )


def _details(results: Results, task: str) -> dict[str, Any]:
    """Of the first seed, by arm, for the arms on which the task was measured."""
    outcomes = {arm: results.outcomes[arm].get(task) for arm in results.seeds}
    return {arm: outcome.details for arm, outcome in outcomes.items() if outcome and outcome.details}


def _charts(results: Results) -> dict[str, Any]:
    """By name. One with nothing to show is `None`."""
    names, plan = results.arms, results.plan
    is_pretraining = any(arm.size for arm in plan.arms)
    first = _FIRST_SHOWN * plan.arms[0].trained.recipe.max_steps if is_pretraining else 0

    def chart(points_of: Callable[[str, str], Iterable[Any]], **options: Any) -> Any:
        """`points_of` gets the name of an arm, and that of the model of one of its seeds."""
        series = {arm: [p for model in results.seeds[arm].values() for p in points_of(arm, model)] for arm in names}
        return line_chart(series, names, **options)

    def of_facts(points_of: Callable[[Facts], Iterable[Any]], **options: Any) -> Any:
        return chart(lambda _, model: points_of(results.models[model]), **options)

    def of_task(task: str, points_of: Callable[[dict[str, Any]], Iterable[Any]], **options: Any) -> Any:
        outcomes = {model: own[task].details for model, own in results.outcomes.items() if task in own}
        return chart(lambda _, model: points_of(outcomes.get(model, {})), **options)

    def curve(key: str, since: float = 0, **options: Any) -> Any:
        return of_facts(lambda facts: (point for point in facts.curves.get(key, []) if point[0] >= since), **options)

    def entries(task: str, key: str, x: str, y: str) -> Any:
        return of_task(task, lambda details: ((row[x], row[y]) for row in details.get(key, [])), log_x=True)

    def by_layer(key: str, details: dict[str, Any]) -> Iterable[Any]:
        layers = details.get("by_layer_and_head", {}).get(key, [])
        return ((layer, sum(filter(None, heads)) / len(heads)) for layer, heads in enumerate(layers))

    def by_flops(arm: str, model: str) -> Iterable[Any]:
        cost = results.costs[arm]
        per_update = cost.flops_per_token * (cost.tokens or 0) / plan.arm(arm).trained.recipe.max_steps
        return (
            (at * per_update, loss) for at, loss in results.models[model].curves.get("eval_loss", []) if at >= first
        )

    collapses = {name: model.error_by_layer for name, model in results.collapsed.items()}
    return {
        "distractors": of_task("qa", _by_distractors, showing=[0]),
        "sizes": _by_size(results) if scaling_of(results) else None,
        "loss": curve("loss", first),
        "held_out": curve("eval_loss", first),
        "flops": chart(by_flops) if is_pretraining else None,
        "gradients": curve("grad_norm", showing=[0]),
        "lambda_by_step": curve("lambda", showing=[0, 1]),
        "lambda_by_layer": of_facts(lambda facts: facts.lambda_by_layer, showing=[0, 1]),
        "position": entries("perplexity", "by_position", "to", "perplexity"),
        "shots": entries("icl", "by_shots", "shots", "accuracy"),
        "on_answer": of_task("attention", partial(by_layer, "answer_absolute"), showing=[0]),
        "on_rest": of_task("attention", partial(by_layer, "rest_absolute"), showing=[0]),
        "two_maps": line_chart(collapses, ["", *collapses], showing=[0]),
    }


def _by_distractors(details: dict[str, Any]) -> Iterable[tuple[int, float]]:
    cells = sorted(details.get("cells", []), key=lambda cell: cell["distractors"])
    for count, group in groupby(cells, key=lambda cell: cell["distractors"]):
        scores = [cell["f1"] for cell in group for _ in range(cell.get("questions", 1))]
        yield count, 100 * sum(scores) / len(scores)


def _by_size(results: Results) -> Any:
    series: dict[str, list[Any]] = {}
    for arm in results.plan.arms:
        losses = map(mean_of, results.scores(arm.name, HELD_OUT).values())
        series.setdefault(series_of(arm), []).extend((results.costs[arm.name].parameters, loss) for loss in losses)
    return line_chart(series, ["", *series], log_x=True)


def _shade(value: float | None, full: float = 1.0) -> str:
    """Blue for positive values and orange for negative ones, faint enough for text in either scheme."""
    value = value or 0
    colour = "213,94,0" if value < 0 else "10,132,198"
    strength = min(abs(value) / (full or 1), 1) * 0.7
    return f"background:rgba({colour},{strength:.2f})"
