"""`report.html`: one page with no script and no outside resource. The template escapes every value."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from diffattn.evaluation.pages import line_chart, template
from diffattn.evaluation.results import HELD_OUT, Results, scores_of
from diffattn.evaluation.tables import difference_in_words, score_table
from diffattn.runs.old_results import upgraded_results

_FIRST_SHOWN = 0.15  # of a pretraining. The fall of the loss before that would flatten the rest of its curve.


def render_report(results: Results) -> str:
    results = {"experiment": None, "arms": [], "scaling": []} | upgraded_results(results)
    return template(Path(__file__).with_name("report.html.jinja")).render(
        results=results,
        scores=score_table(results),
        charts=_charts(results),
        details=partial(_details, results),
        difference=difference_in_words,
        shade=_shade,
    )


def _details(results: Results, task: str) -> dict[str, Any]:
    """Of the first seed, by arm, for the arms on which the task was measured."""
    outcomes = {arm: results["outcomes"][arm].get(task) for arm in results["seeds"]}
    return {arm: outcome["details"] for arm, outcome in outcomes.items() if outcome and outcome["details"]}


def _charts(results: Results) -> dict[str, Any]:
    """By name. One with nothing to show is `None`."""
    names = [name for name in results["seeds"] if name in results["models"]]
    arms = {arm["name"]: arm for arm in results["arms"]}
    is_pretraining = any("size" in arm for arm in arms.values())
    first = _FIRST_SHOWN * results["experiment"]["steps"] if is_pretraining else 0

    def chart(points_of: Callable[[str, dict[str, Any]], Iterable[Any]], **options: Any) -> Any:
        """`points_of` gets an arm's name, and one seed's description with the details of its tasks."""
        series: dict[str, list[Any]] = {name: [] for name in names}
        for name, points in series.items():
            for model in results["seeds"][name].values():
                details = {task: outcome["details"] for task, outcome in results["outcomes"][model].items()}
                points.extend(points_of(name, results["models"][model] | details))
        return line_chart(series, names, **options)

    def curve(key: str, since: float = 0, **options: Any) -> Any:
        return chart(lambda _, seed: (point for point in seed["curves"].get(key, []) if point[0] >= since), **options)

    def entries(task: str, key: str, x: str, y: str) -> Any:
        return chart(lambda _, seed: ((row[x], row[y]) for row in seed.get(task, {}).get(key, [])), log_x=True)

    def by_layer(key: str, _: str, seed: dict[str, Any]) -> Iterable[Any]:
        layers = seed.get("attention", {}).get("by_layer_and_head", {}).get(key, [])
        return ((layer, sum(filter(None, heads)) / len(heads)) for layer, heads in enumerate(layers))

    def by_flops(name: str, seed: dict[str, Any]) -> Iterable[Any]:
        per_step = arms[name]["flops_per_token"] * arms[name]["tokens"] / results["experiment"]["steps"]
        return ((step * per_step, loss) for step, loss in seed["curves"].get("eval_loss", []) if step >= first)

    collapses = {name: model["error_by_layer"] for name, model in results["collapsed"].items()}
    return {
        "distractors": chart(_by_distractors, showing=[0]),
        "sizes": _by_size(results) if results["scaling"] else None,
        "loss": curve("loss", first),
        "held_out": curve("eval_loss", first),
        "flops": chart(by_flops) if is_pretraining else None,
        "gradients": curve("grad_norm", showing=[0]),
        "lambda_by_step": curve("lambda", showing=[0, 1]),
        "lambda_by_layer": chart(lambda _, seed: seed["lambda_by_layer"], showing=[0, 1]),
        "position": entries("perplexity", "by_position", "to", "perplexity"),
        "shots": entries("icl", "by_shots", "shots", "accuracy"),
        "on_answer": chart(partial(by_layer, "answer_absolute"), showing=[0]),
        "on_rest": chart(partial(by_layer, "rest_absolute"), showing=[0]),
        "two_maps": line_chart(collapses, ["", *collapses], showing=[0]),
    }


def _by_distractors(_: str, seed: dict[str, Any]) -> Iterable[tuple[int, float]]:
    cells = sorted(seed.get("qa", {}).get("cells", []), key=lambda cell: cell["distractors"])
    for count, group in groupby(cells, key=lambda cell: cell["distractors"]):
        scores = [cell["f1"] for cell in group for _ in range(cell.get("questions", 1))]
        yield count, 100 * sum(scores) / len(scores)


def _by_size(results: Results) -> Any:
    series: dict[str, list[Any]] = {}
    for arm in results["arms"]:
        losses = (scores for scores in scores_of(results, arm["name"], HELD_OUT).values() if None not in scores)
        series.setdefault(arm["arm"], []).extend((arm["parameters"], sum(scores) / len(scores)) for scores in losses)
    return line_chart(series, ["", *series], log_x=True)


def _shade(value: float | None, full: float = 1.0) -> str:
    """Blue for positive values and orange for negative ones, faint enough for text in either scheme."""
    value = value or 0
    colour = "213,94,0" if value < 0 else "10,132,198"
    strength = min(abs(value) / (full or 1), 1) * 0.7
    return f"background:rgba({colour},{strength:.2f})"
