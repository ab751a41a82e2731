"""What `evaluate` and `view` print."""

from typing import Any

from diffattn_cli.console import say, say_columns


def show_evaluation(result: Any) -> None:
    from diffattn.evaluation.results import comparison_rows, number

    results = result.results
    for comparison in results["comparisons"]:
        header = ["", comparison["against"], comparison["model"], "difference [interval]", "differ", ""]
        say_columns([header, *comparison_rows(results, comparison)])
    if not results["comparisons"]:
        for name, means in results["means"].items():
            rows = [["", name]]
            for key, mean in means.items():
                measure = results["measures"][key]
                rows.append([measure["label"], number(mean, measure["style"])])
            say_columns(rows)
    say()
    for line in (*result.verdicts, *results["notes"]):
        say(line)
    say(result.next_step)
    say(f"Wrote {result.report}")


def show_view(result: Any) -> None:
    say(f"Wrote {result.page}, with the attention of {len(result.queries)} of {result.tokens:,} tokens.")
