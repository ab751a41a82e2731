"""What the fork server imports once, so that the processes of `cli_watched` start at once."""

import gc
from contextlib import suppress

import torch

import diffattn.stages.finetune.training  # noqa: F401
import tests.support.processes  # noqa: F401

with suppress(ImportError):
    import bitsandbytes  # noqa: F401 (PEFT imports it with the first adapter, which takes a second)

torch.set_num_threads(1)
gc.freeze()
