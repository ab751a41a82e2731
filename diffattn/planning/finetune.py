"""The plan of `finetune`, which has one arm and no comparison."""

from dataclasses import replace

from diffattn.data.sources import Sources
from diffattn.planning.arms import AskedArm, earlier_arm, standing
from diffattn.planning.requests import Request
from diffattn.planning.resolved import Resolved, Situation
from diffattn.planning.tuning import Wanted, checked_recipes, plan_tuning
from diffattn.runs.plan import Arm, Match, Plan, Role, Trial
from diffattn.runs.state import ITSELF
from diffattn.weights.model import Checkpoint

MODEL = "model"


def resolve_finetune(
    start: Checkpoint, request: Request, match: Match | None, sources: Sources, situation: Situation
) -> Resolved:
    asked = AskedArm(MODEL, request, [request.recipe.lr] if request.recipe.lr else [])
    earlier = earlier_arm(situation.stored, MODEL, "")
    begun = standing(earlier, asked, situation.origin(start), {}) if earlier else None
    wanted = [Wanted(asked, start, begun, match)]
    tuning = plan_tuning(wanted, checked_recipes(wanted, sources), sources, situation, asks_questions=False)
    (training,) = tuning.trainings
    trials = [Trial(training.recipe.lr, training.recipe.seed, ITSELF)]
    role: Role = "control" if match else "retrofit" if start.is_differential else "other"
    arm = Arm(MODEL, role, [situation.origin(start)], training=replace(training, trials=trials))
    plan = Plan("finetune", [arm], tuning.data, data_names=sources.short_names)
    return Resolved(plan, {MODEL: [start]}, tuning.prepared, tuning.held_out([start], situation), sources=sources)
