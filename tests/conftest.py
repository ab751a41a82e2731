import gc


def pytest_addoption(parser):
    parser.addoption("--rehearse-gpu", action="store_true", help="Run the GPU tests that take `device` on the CPU.")
    parser.addoption("--card", help="Run on simulated GPUs: H100 or T4, and perhaps a count, as in T4x2.")


def pytest_configure(config):
    if not config.getoption("numprocesses", None):  # xdist's first process runs no test, and need not wait for torch
        gc.disable()  # until the tests are collected, since imports leave little garbage and take a quarter less time
        if cards := config.getoption("--card"):
            from tests.simulated_gpu.simulate import plug_in

            plug_in(cards)
        config.pluginmanager.import_plugin("tests.support.plugin")
