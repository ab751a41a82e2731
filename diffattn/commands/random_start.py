"""Writes the random weights from which a pretraining starts."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from diffattn.core.compat import unsharded
from diffattn.core.families import Layout
from diffattn.runs.store import Run, Step
from diffattn.weights.loading import free_memory, library_versions
from diffattn.weights.location import locate
from diffattn.weights.model import Checkpoint
from diffattn.weights.side_files import copy_side_files, vocabulary_files
from diffattn.weights.skeleton import no_progress_bars


@torch.no_grad()
def initialized(config: Any, seed: int) -> Any:
    """The groups are independent, and λ starts as the authors publish it. The rest starts as in its family."""
    with unsharded(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)
    if getattr(config, "diff_variant", None) == "v2":  # our heads are twice the authors', for the sake of conversion
        layout = Layout(model)
        for layer in layout.differential:
            model.get_submodule(layout.output(layer)).weight /= 2
    return model


def write_start(model: Checkpoint, seed: int, data: Path, run: Run, step: Step) -> None:
    history = [{"command": "initialize", "seed": seed, "versions": library_versions()}]
    with run.writing(step, {"source": model.source, "steps": history}) as folder:
        with unsharded(), no_progress_bars():
            initialized(model.config, seed).save_pretrained(folder)
        copy_side_files({name: data / name for name in vocabulary_files(locate(data).files)}, model.tokenizer, folder)
    free_memory()
