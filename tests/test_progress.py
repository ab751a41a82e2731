"""A long silence is broken by a line that says what is being done."""

import logging
import time

from diffattn.core import activity
from diffattn_cli import console


def test_the_line_names_the_run_the_work_and_the_time_left(monkeypatch, caplog):
    monkeypatch.setattr(console, "_LONGEST_SILENCE", 0)
    with (
        caplog.at_level(logging.INFO, "diffattn"),
        activity.doing("run 3 of 6"),
        activity.doing("training", 100) as own,
    ):
        own.skip(50)
        own.advance(10)
        own._since = time.monotonic() - 120, 50
        with console.signs_of_life("retrofit"):
            while not caplog.messages:
                time.sleep(0.05)
    assert caplog.messages[0] == "After 0 min: run 3 of 6, training (60% done, about 8 minutes left)."
    assert activity.current_activity() == ""
