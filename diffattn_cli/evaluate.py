"""What `evaluate` and `view` print."""

from typing import Any

from diffattn_cli.console import say, say_columns


def show_evaluation(result: Any) -> None:
    for line in result.verdicts:
        say(line)
    say_verdict(result)


def say_verdict(result: Any) -> None:
    from diffattn.evaluation.plain_words import judged_by
    from diffattn.evaluation.scaling import scaling_of
    from diffattn.evaluation.tables import score_table

    say(f"\n{result.next_step}")
    for scaling in scaling_of(result.scores):
        say(scaling.verdict)
    say_columns(score_table(result.scores))
    if result.scores.plan.measure:
        say(f"\nJudged by {judged_by(result.scores)}.")
    say(f"\nWrote {result.report}")


def show_view(result: Any) -> None:
    say(f"Wrote {result.page}, with the attention of {len(result.queries)} of {result.tokens:,} tokens.")
