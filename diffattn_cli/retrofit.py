"""What `retrofit` prints."""

from typing import Any

from diffattn_cli.console import say_pushed
from diffattn_cli.evaluate import show_evaluation
from diffattn_cli.finetune import show_training


def show_retrofit(result: Any) -> None:
    for run in filter(None, (result.model, result.control)):
        show_training(run)
    show_evaluation(result.evaluation)
    say_pushed(result.commit_url)
