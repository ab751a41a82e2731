"""What `pretrain` prints."""

from typing import Any

from diffattn_cli.console import say, say_columns, say_pushed


def show_pretraining(result: Any, dry_run: bool = False, prepare_only: bool = False) -> None:
    from diffattn.evaluation.results import short_number
    from diffattn.experiments.pretrain.results import in_words

    if prepare_only and not dry_run:
        say(f"The data is ready in {result.output}. To train, run the command again without --prepare-only.")
        return
    arms = result.results["arms"]
    last_columns = ["runs"] if dry_run else ["rate", "test loss"]
    rows = [["", "parameters", "MLP width", "FLOPs a token", *last_columns]]
    for arm in arms:
        sizes = [f"{arm['parameters']:,}", str(arm["mlp_width"] or ""), short_number(arm["flops_per_token"])]
        rest = [str(arm["planned_runs"])] if dry_run else [str(arm["lr"]), in_words(arm["test_loss"], ".4f")]
        rows.append([f"{arm['size']} {arm['arm']}", *sizes, *rest])
    say_columns(rows)
    say()
    if not dry_run:
        for line in (*result.verdicts, *result.results["notes"], f"Wrote {result.report}"):
            say(line)
        say_pushed(result.commit_url)
    elif arms[0]["tokens"]:
        tokens = arms[0]["tokens"]
        total = tokens * sum(arm["planned_runs"] * arm["flops_per_token"] for arm in arms)
        say(f"Each run would take {short_number(tokens)} tokens, and all together {total:.2g} FLOPs.")
