"""Trains a few rows of a frozen embedding and head.

PEFT's own way wraps both modules, which FSDP2 and ZeRO-3 cannot shard. Here the rows are a module beside them. They are
saved as PEFT saves its own, so the adapter loads as any other.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from diffattn.weights.json_files import read_object, write_object
from diffattn.weights.location import ADAPTER_CONFIG_FILE
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe
from diffattn.weights.trained import rows_name, trained_file, trained_tensors

ROWS_MODULE = "token_rows"


def tables_of(model: Checkpoint) -> list[str]:
    """The embedding's weight, and the head's unless that is the same."""
    layout = model.layout
    return [layout.embedding] if layout.tied else [layout.embedding, layout.head]


class TokenRows(nn.Module):
    def __init__(self, start: Checkpoint, recipe: Recipe, saved: Path | None) -> None:
        """The rows begin as they are in the training checkpoint `saved`, or else in the model."""
        super().__init__()
        self.recipe = recipe
        self.tables = tables_of(start)
        self.is_on = True
        if saved:
            trained = trained_tensors(saved, recipe)
            values = [trained[rows_name(table, recipe)].load() for table in self.tables]
        else:
            tensors = start.layout.with_tied_head(start.tensors)
            values = [tensors[table].load()[recipe.token_rows] for table in self.tables]
        self.embedding = nn.Parameter(values[0].float())
        self.head = nn.Parameter(values[1].float()) if len(values) == 2 else None

    def attach(self, model: Any) -> None:
        model.add_module(ROWS_MODULE, self)
        model.get_input_embeddings().register_forward_hook(self._embed)

    def forward(self, of_head: bool) -> Tensor:
        """Sharded weights are whole only during their module's call, so this returns a copy."""
        return (self.head if of_head and self.head is not None else self.embedding).clone()

    def _embed(self, embedding: Any, args: tuple[Tensor], embedded: Tensor) -> Tensor:
        if not self.is_on:
            return embedded
        rows = self(of_head=False).to(embedded.dtype) * getattr(embedding, "embed_scale", 1)
        for token, row in zip(self.recipe.token_rows, rows, strict=True):
            embedded = torch.where(args[0][..., None] == token, row.to(embedded.dtype), embedded)
        return embedded

    def in_head(self, weight: Tensor) -> Tensor:
        tokens = torch.tensor(self.recipe.token_rows, device=weight.device)
        return weight.index_copy(0, tokens, self(of_head=True).to(weight.dtype))

    @contextmanager
    def off(self) -> Iterator[None]:
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True

    def save(self, values: list[Tensor], folder: Path) -> None:
        """Add the rows to the checkpoint in `folder`. `values` are this module's parameters, gathered."""
        rows = {rows_name(table, self.recipe): value for table, value in zip(self.tables, values, strict=True)}
        file = folder / trained_file(self.recipe)
        others = {name: tensor.clone() for name, tensor in load_file(file).items()}
        save_file(others | rows, file, metadata={"format": "pt"})
        if self.recipe.method.is_lora:
            indices = {table.removesuffix(".weight"): self.recipe.token_rows for table in self.tables}
            config = read_object(folder / ADAPTER_CONFIG_FILE)
            write_object(folder / ADAPTER_CONFIG_FILE, config | {"trainable_token_indices": indices})
