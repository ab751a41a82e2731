"""Runs the command under a packaged preset on two CPU ranks, with the real FSDP2 and DeepSpeed.

Accelerate starts those only on GPUs, so each rank poses as having one. Nothing else is replaced.
"""

import multiprocessing
import os
import socket
import sys
import time
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
import transformers.training_args
from accelerate import DistributedType, PartialState
from accelerate.commands import launch
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env

from diffattn.devices.hardware import Hardware
from diffattn_cli.app import app
from tests.support.processes import cli, kill_on_opening


def pose_as_gpu():
    def barrier(*args, real=torch.distributed.barrier, device_ids=None, **options):
        return real(*args, **options)

    os.environ |= {"DS_ACCELERATOR": "cpu", "ACCELERATE_TORCH_DEVICE": "cpu"}
    PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_GPU)
    torch.distributed.barrier = barrier
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    Hardware.detect = partial(lambda real: replace(real(), type="posing", bf16=True), Hardware.detect)
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        # A shortcut between CPUs, which takes a minute to compile. As an attribute, `comm.torch` is torch itself.
        import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    elif os.environ.get("ACCELERATE_USE_FSDP") != "true":
        ddp = torch.nn.parallel.DistributedDataParallel
        ddp.__init__ = lambda self, module, real=ddp.__init__, device_ids=None, output_device=None, **options: real(
            self, module, **options
        )


def launch_arguments(preset, port):
    file = cli("preset", preset).strip()
    place = ["--main_process_ip", "127.0.0.1", "--main_process_port", str(port)]
    return ["--config_file", file, "--num_processes", "2", *place]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def rank_environment(preset, port):
    """What `accelerate launch` gives to each rank."""
    arguments = launch.launch_command_parser().parse_args([*launch_arguments(preset, port), "unused.py"])
    arguments, from_file, _ = launch._validate_launch_command(arguments)
    arguments.deepspeed_fields_from_accelerate_config = ",".join(from_file.deepspeed_config or ())
    return prepare_deepspeed_cmd_env(arguments)[1] if arguments.use_deepspeed else prepare_multi_gpu_env(arguments)


def killing_at(name):
    """As `before`, it kills a rank when that opens a file whose path contains `name`."""
    return partial(sys.addaudithook, partial(kill_on_opening, name))


def _rank(environment, log, commands, before):
    os.environ.update(environment)
    with log.open("a") as stream:
        os.dup2(stream.fileno(), 1), os.dup2(stream.fileno(), 2)
    pose_as_gpu()
    if before:
        before()
    for command in commands:
        if app(list(map(str, command)), standalone_mode=False):
            sys.exit(1)


def on_two_ranks(preset, tmp_path, *commands, before=None):
    """Call `before` on each rank, then run the commands. Returns whether both ranks ended well, and what they printed.

    The ranks are forked, since importing the libraries would take most of the time.
    """
    context, port, log = multiprocessing.get_context("forkserver"), free_port(), tmp_path / "ranks.log"
    context.set_forkserver_preload(["tests.support.preloaded"])
    log.write_text("")
    shared = rank_environment(preset, port) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    work = partial(_rank, log=log, commands=commands, before=before)
    ranks = [context.Process(target=work, args=[shared | {"RANK": rank, "LOCAL_RANK": rank}]) for rank in "01"]
    for rank in ranks:
        rank.start()
    deadline = time.monotonic() + 280
    while time.monotonic() < deadline and (codes := {rank.exitcode for rank in ranks}) <= {None, 0} and None in codes:
        time.sleep(0.05)
    for rank in ranks:  # as a launcher does when one rank has failed
        rank.kill(), rank.join()
    return codes == {0}, log.read_text()


if __name__ == "__main__":
    pose_as_gpu()
    app()
