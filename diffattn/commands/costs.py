"""What the runs of each arm cost."""

from diffattn.devices.hardware import Hardware
from diffattn.evaluation.results import Cost
from diffattn.finetuning.job import paced
from diffattn.finetuning.memory import estimate_memory
from diffattn.finetuning.sizing import count_trained, disk_needed, flops_per_token, parameter_sizes
from diffattn.planning.resolved import Resolved
from diffattn.runs.plan import Arm


def costs_of(resolved: Resolved) -> dict[str, Cost]:
    return {arm.name: _cost(arm, resolved) for arm in resolved.plan.trained_arms}


def _cost(arm: Arm, resolved: Resolved) -> Cost:
    """The dry run of a pretraining reads no data, and takes every sequence to be full."""
    model, match, hardware = resolved.models[arm.name][0], arm.trained.match, Hardware.detect()
    recipe, _ = paced(arm, arm.trained.trials[0], model, hardware)
    data = resolved.data.get(arm.trained.data)
    has_length = data or arm.changes.get("tokens") or "max_steps" in arm.trained.given
    tokens = recipe.max_steps * recipe.batch_size * (data.tokens_per_sequence if data else recipe.seq_len)
    return Cost(
        parameters=sum(parameter_sizes(model).values()),
        trained_parameters=count_trained(model, recipe, match),
        flops_per_token=flops_per_token(model, data.tokens_per_example if data else recipe.seq_len),
        tokens=round(tokens) if has_length else None,
        memory=estimate_memory(model, recipe, hardware, match).peak,
        disk=disk_needed(model, recipe, hardware, match),
    )
