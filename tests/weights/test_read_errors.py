"""Weights that cannot be read end every command in one message, which blames the input."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import diffattn
from diffattn.weights.opening import open_model
from diffattn.weights.writing import write_tensors
from tests.support import tiny
from tests.support.processes import cli_error

COMMANDS = {
    "convert": "convert MODEL OUT",
    "retrofit": "retrofit MODEL OUT",
    "finetune": "finetune MODEL OUT",
    "evaluate": "evaluate MODEL --out OUT --tasks perplexity --lengths 32",
    "view": "view MODEL --out OUT --text Hello",
    "export": "export MODEL OUT --to stock",
    "collapse": "collapse MODEL OUT",
    "inspect": "inspect MODEL",
    "serve": "serve MODEL",
}


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize("command", COMMANDS)
def test_a_cut_file_is_named(zoo, tmp_path, out, command):
    whole = zoo.smallest() if command in ("convert", "retrofit") else zoo.smallest_converted()
    model = shutil.copytree(whole, tmp_path / "model")
    tiny.edit_json(model / "config.json", tie_word_embeddings=False)  # a tied model's file is read on opening
    cut(model / "model.safetensors")
    arguments = [{"MODEL": model, "OUT": out}.get(word, word) for word in COMMANDS[command].split()]
    assert "model.safetensors is damaged" in cli_error(*arguments)
    assert not out.exists()


def test_loading_a_cut_file_is_refused(source):
    tiny.edit_json(source / "config.json", tie_word_embeddings=False)
    cut(source / "model.safetensors")
    with pytest.raises(diffattn.CheckpointError, match="damaged"):
        open_model(source).from_pretrained()


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("damage", [cut, Path.unlink])
def test_a_file_that_is_damaged_after_opening(source, tmp_path, file, damage):
    if file.endswith(".bin"):
        torch.save(load_file(source / "model.safetensors"), source / file)
        (source / "model.safetensors").unlink()
    model = open_model(source)
    write_tensors(model.tensors, tmp_path)
    damage(source / file)
    uses = [
        lambda: [tensor.load() for tensor in model.tensors.values()],
        lambda: model.digest,
        lambda: write_tensors(model.tensors, tmp_path),
    ]
    for use in uses:
        with pytest.raises(diffattn.CheckpointError, match=f"Cannot read .*{file}"):
            use()


@pytest.mark.parametrize("file", ["model.safetensors", "generation_config.json"])
def test_a_disk_that_fails_while_the_output_is_written_is_not_blamed_on_the_output(source, out, monkeypatch, file):
    def open_until_writing(path, *args, usual=Path.open, **options):
        if path == source / file and len(list(out.parent.iterdir())) > 1:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return usual(path, *args, **options)

    monkeypatch.setattr(Path, "open", open_until_writing)
    assert f"Cannot read {source / file}: Input/output error" in cli_error("convert", source, out)
