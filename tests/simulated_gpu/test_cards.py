"""Runs the tests for each simulated card in a process of their own, since a card cannot be unplugged."""

import subprocess
import sys

import pytest

from tests.simulated_gpu.simulate import can_simulate
from tests.support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not can_simulate(), reason="needs g++ and the CPU build of torch")]

ON_CARD = "tests/simulated_gpu/test_on_card.py"


@pytest.mark.parametrize(
    ("cards", "tests", "passed"),
    [("H100", [ON_CARD, "tests/test_manual.py::test_the_readme_runs_from_top_to_bottom"], 7), ("T4x2", [ON_CARD], 5)],
    ids=["H100", "T4x2"],
)
def test_on(cards, tests, passed, tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--card", cards, "--basetemp", tmp_path / "tests", *tests]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and f"{passed} passed" in done.stdout, done.stdout[-6000:] + done.stderr[-2000:]
