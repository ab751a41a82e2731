"""Finds the run that a command goes on with, and resolves the command in the light of that run's plan."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from diffattn.core.activity import doing
from diffattn.core.typed_json import from_json, to_json
from diffattn.devices.ranks import Ranks
from diffattn.errors import OutputError
from diffattn.planning.migration.plans import adopt_steps, migrated_plan
from diffattn.planning.resolved import Resolved, Situation
from diffattn.runs.output import Output
from diffattn.runs.plan import Plan
from diffattn.runs.state import RUN_FILE, has_work, precious_work, read_state, steps_of
from diffattn.runs.store import Run

logger = logging.getLogger(__name__)

Resolve = Callable[[Situation], Resolved]


@contextmanager
def planned(output: Output, ranks: Ranks, resolve: Resolve) -> Iterator[tuple[Resolved, Run]]:
    """Lock the output, and refuse to lose work unless `--overwrite` permits it."""
    with Run.locked(output, ranks) as run:
        with doing("planning"):
            resolved, run = _choose(run, resolve)
        resolved.announce()
        yield resolved, run


@contextmanager
def begun(resolved: Resolved, run: Run, trains: bool = True) -> Iterator[Resolved]:
    """Store the plan and its data. When the block has done the other steps, a replacement takes the output's place."""
    with run.doing(resolved.plan.steps(), to_json(resolved.plan), dict(resolved.sizes()) if trains else {}):
        yield resolved.with_data_kept(run)


def _choose(in_place: Run, resolve: Resolve) -> tuple[Resolved, Run]:
    beside = in_place.replacement
    has_replacement = beside.ranks.first(lambda: bool(precious_work(beside.root)))
    if has_replacement and beside.output.overwrite:
        resolved, obsolete = _resolve_in(beside, resolve)
        if not obsolete:
            return resolved, beside
    resolved, obsolete = _resolve_in(in_place, resolve)
    in_place.require_overwrite(obsolete)
    run = replace(in_place, root=in_place.ranks.first(lambda: in_place.without(obsolete, resolved.plan.steps()).root))
    if has_replacement and run.root != beside.root:
        logger.warning("%s holds another, unfinished run, which stays as it is.", beside.root)
    return resolved, run


def _resolve_in(run: Run, resolve: Resolve) -> tuple[Resolved, dict[str, list[str]]]:
    """With the work there that the plan makes obsolete. Such work must not decide the defaults of what replaces it."""
    output, ranks = run.output, run.ranks

    def earlier_plan() -> Plan:
        return ranks.first(lambda: migrated_plan(run) or stored_plan(output, run.root))

    def obsolete() -> dict[str, list[str]]:
        return ranks.first(lambda: run.obsolete(resolved.plan.steps()))

    stored = earlier_plan()
    resolved = resolve(Situation(output, run.scratch, stored, run))
    ranks.first(lambda: adopt_steps(run, resolved))
    still_right = _with_the_inputs_of(resolved.plan, earlier_plan())
    if still_right != stored and (output.overwrite or not obsolete()):
        resolved = resolve(Situation(output, run.scratch, still_right, run))
    return resolved, obsolete()


def stored_plan(output: Output, root: Path) -> Plan:
    """Without what no work depends on, so that a run which never began does not bind another machine."""
    state = read_state(root)
    if "plan" not in state or state.get("command") != output.command:
        return Plan(str(output.command), [])
    try:
        plan = from_json(Plan, state["plan"])
        if not {step.name for step in plan.steps()} <= steps_of(root).keys():
            raise ValueError("its steps are not those of its plan")
    except (AttributeError, TypeError, ValueError, LookupError, StopIteration) as error:
        raise OutputError(f"{root / RUN_FILE} is damaged. Restore it, or choose another folder.") from error
    if any(has_work(root / trial.folder) for arm in plan.trained_arms for trial in arm.trained.trials):
        return plan
    data = [data for data in plan.data if data.is_precious and has_work(root / data.folder)]
    return replace(plan, arms=[arm for arm in plan.arms if not arm.training], data=data)


def _with_the_inputs_of(plan: Plan, stored: Plan) -> Plan:
    """The part of the `stored` plan whose data and models are still those of `plan`."""
    data = [old for old in stored.data if any(old.inputs == new.inputs for new in plan.data)]
    models = {origin.fingerprint for arm in plan.arms for origin in arm.origins}
    folders = {old.folder for old in data}
    arms = [
        arm
        for arm in stored.arms
        if not arm.training or (arm.training.data in folders and arm.origins[0].fingerprint in models)
    ]
    return replace(stored, arms=arms, data=data)
