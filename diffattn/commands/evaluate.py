"""`evaluate`: a plan whose arms need no training."""

from functools import partial

from diffattn.core.interface import takes
from diffattn.devices.ranks import Ranks
from diffattn.errors import OutputError
from diffattn.evaluation.measuring import Scores
from diffattn.evaluation.publishing import EvaluationResult, publish
from diffattn.evaluation.scoring import evaluate_plan
from diffattn.planning.continuing import begun, planned
from diffattn.planning.evaluate import open_arms, resolve_evaluate
from diffattn.runs.output import Output
from diffattn.runs.state import checkpoint_folders
from diffattn.weights.location import CONFIG_FILE
from diffattn_settings.commands import Evaluate


@takes(Evaluate)
def evaluate(options: Evaluate) -> EvaluationResult:
    """Measure causal models on identical examples, and write `results.json` and `report.html`.

    The same call again goes on after an interruption.
    """
    given = open_arms(options)
    output = Output.at(options.out, options.overwrite, command="evaluate")
    holds_model = (output.path / CONFIG_FILE).exists() or checkpoint_folders(output.path)
    if holds_model or output.holds not in (None, "evaluate"):
        raise OutputError(f"{output.path} holds a model or its training run. Give the report a folder of its own.")
    ranks = Ranks.join() if options.all_ranks else Ranks()
    with planned(output, ranks, partial(resolve_evaluate, options, given)) as (resolved, run), begun(resolved, run):
        plan = resolved.plan
        scores = Scores(run, plan.report_step, plan.scored, resolved.tasks)
        return publish(evaluate_plan(plan, resolved.models, scores), scores)
