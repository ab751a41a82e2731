"""What `retrofit` and `pretrain` print."""

from typing import Any

from diffattn_cli.console import say, say_columns, say_pushed
from diffattn_cli.evaluate import say_verdict
from diffattn_cli.finetune import show_estimate, show_examples


def show_retrofit(result: Any) -> None:
    if result.evaluation is None:
        show_examples(result.model)
        _show_plan(result.plan)
        _show_costs(result.results["arms"])
        show_estimate(result.estimate)
        return
    say_pushed(result.commit_url)
    say_verdict(result.evaluation)


def show_pretraining(result: Any, dry_run: bool = False) -> None:
    if result.report:
        say_pushed(result.commit_url)
        say_verdict(result)
    elif dry_run:
        _show_plan(result.plan)
        _show_costs(result.results["arms"])
        show_estimate(result.estimate)
    else:
        say(f"The data is ready in {result.output}. To train, run the command again without --prepare-only.")


def _show_plan(plan: Any) -> None:
    from diffattn.evaluation.tables import own_settings

    say("\nThe plan:")
    differences = own_settings(plan)
    for arm in plan.trained_arms:
        training = arm.trained
        words = [f"{training.recipe.trains} at {', '.join(f'{lr:g}' for lr in training.rates)}"]
        words += [f"with {differences[arm.name]}"] if arm.name in differences else []
        words += [f"judged against {pair.against}" for pair in plan.deciding if pair.arm == arm.name]
        folders = ", ".join(trial.folder for trial in training.trials[:3]) + ", …" * (len(training.trials) > 3)
        say(f"  {arm.name} ({arm.role}, in {folders}): {'; '.join(words)}")
    if plan.measure:
        say(f"The verdict would go by {plan.measure}, because {plan.reason}.")


def _show_costs(arms: list[dict[str, Any]]) -> None:
    from diffattn.evaluation.tables import short_number
    from diffattn.runs.disk import format_bytes

    rows = [["", "runs", "parameters", "trained", "FLOPs a token", "memory a device", "disk a run"]]
    for arm in arms:
        counts = [f"{arm[key]:,}" for key in ("planned_runs", "parameters", "trained_parameters")]
        sizes = [format_bytes(arm[key]) for key in ("memory", "disk")]
        rows.append([arm["name"], *counts, short_number(arm["flops_per_token"]), *sizes])
    say_columns(rows)
    say(f"\nThe runs would take up to {format_bytes(sum(arm['planned_runs'] * arm['disk'] for arm in arms))} of disk.")
    if tokens := arms[0]["tokens"]:
        flops = tokens * sum(arm["planned_runs"] * arm["flops_per_token"] for arm in arms)
        say(f"Each would train on {short_number(tokens)} tokens, and all together would take {flops:.2g} FLOPs.")
