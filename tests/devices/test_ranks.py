"""Two ranks on CPUs."""

import sys

import pytest
import torch

from tests.support.processes import run_python

needs_cpus = pytest.mark.skipif(torch.accelerator.is_available(), reason="it needs CPU ranks")
pytestmark = [pytest.mark.slow, pytest.mark.distributed, pytest.mark.sweep, needs_cpus]


def test_long_waits_outlast_the_devices_group_and_a_disk_that_is_not_shared_is_named(tmp_path):
    code = """
        import os, time
        from datetime import timedelta
        from pathlib import Path
        import torch
        from diffattn import OutputError
        from diffattn.devices import ranks as module

        ranks = module.Ranks.join()
        ranks.require_shared(Path.cwd())
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
        print("waited", ranks.first(lambda: time.sleep(3) or "long"))
        module._DISK_SECONDS = 0
        if ranks.index:
            os.path.isdir = lambda path: False
        try:
            ranks.require_shared(Path.cwd())
        except OutputError as error:
            print(error)
    """
    printed = run_python(code, tmp_path, package=True, ranks=2)
    assert printed.count("long") == printed.count("Rank 1 does not see") == 2


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("ending", ["pass", "torch.distributed.destroy_process_group()"])
def test_the_threads_for_long_waits_end_before_python_does(tmp_path, ending):
    code = f"""
        import atexit
        from pathlib import Path
        import torch
        from diffattn.devices.ranks import Ranks

        def threads():
            return {{path for path in Path("/proc/self/task").glob("*/comm") if "runloop" in path.read_text()}}

        ranks = Ranks.join()
        torch.distributed.barrier()
        others = threads()
        atexit.register(lambda: print(f"had {{bool(own)}}, has {{bool(own & threads())}}"))
        ranks.first(lambda: None)
        own = threads() - others
        {ending}
    """
    assert run_python(code, tmp_path, package=True, ranks=2).count("had True, has False") == 2
