"""The fixtures and hooks of all tests. `conftest.py` loads this in each process that runs tests."""

import gc
import os
import shutil

import pytest
import torch
from transformers.utils import logging

from benchmarks.browser import CHROMIUM, chromium
from tests.support.hub import Hub, serving
from tests.support.tiny import ALL, SOME, Zoo

torch.set_num_threads(1)  # tiny models gain nothing from more, and the workers run side by side
logging.disable_progress_bar()
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # for a tiny model, the loader's threads cost more than they save
if torch.backends.mps.is_available():  # the tests' tolerances are those of a CPU
    torch.accelerator.is_available = torch.backends.mps.is_available = lambda: False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of all pairs of a family and a variant, the quick run takes a few that cover each family and each variant."""
    for item in items:
        case = item.callspec.params if hasattr(item, "callspec") else {}
        if (case.get("family"), case.get("variant")) in set(ALL) - set(SOME) and item.path.name != "test_contract.py":
            item.add_marker(pytest.mark.slow)
    # Files that use the fork server go first, so that one worker gets them all and the other need not start one.
    items.sort(key=lambda item: not {"cli_killed", "cli_watched", "free_port", "on_two_ranks"} & set(vars(item.module)))


def pytest_collection_finish():
    gc.freeze()  # the product collects garbage after each model, and would walk through every imported library
    gc.set_threshold(50_000)
    gc.enable()


def pytest_runtest_logfinish():
    gc.collect()
    gc.freeze()  # tests import more


def pytest_runtest_setup(item):
    if (wanted := item.get_closest_marker("card")) and item.config.getoption("--card") not in wanted.args:
        pytest.skip("test_cards.py runs it on a simulated card")
    rehearsed = item.config.getoption("--rehearse-gpu") and "device" in item.fixturenames
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or rehearsed):
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture
def source(zoo, tmp_path):
    """A tiny Llama that the test may damage."""
    return shutil.copytree(zoo.source("llama"), tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    with serving(Hub(), monkeypatch, tmp_path_factory.mktemp("hub-cache")) as running:
        yield running


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("needs Chromium on PATH")
    with chromium() as context:
        yield context
