"""What the fork server imports once, so that the processes of `cli_watched` start at once."""

import gc

import torch

import diffattn.stages.finetune.training  # noqa: F401
import tests.support.processes  # noqa: F401

torch.set_num_threads(1)
gc.freeze()
