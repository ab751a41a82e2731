"""A tuned model must end its turn, so the token that ends one must stop generation."""

from pathlib import Path

from diffattn.data.templates import plain_template
from diffattn.weights.json_files import write_object
from diffattn.weights.model import Checkpoint
from diffattn.weights.side_files import (
    GENERATION_FILE,
    TEMPLATE_FILE,
    copy_side_files,
    vocabulary_files,
    with_stop_token,
)


def save_turn_files(folder: Path, model: Checkpoint, end: int | None) -> None:
    """Write what `model` lacks to be asked as it was taught: a chat template, and `end` among its stop tokens.

    `folder` holds the tuned model, its adapter or a training checkpoint. `end` is `None` if no turns were taught.
    """
    if end is None or model.tokenizer is None:
        return
    paths = model.side_paths
    if not model.tokenizer.chat_template:
        copy_side_files({name: paths[name] for name in vocabulary_files(paths)}, model.tokenizer, folder)
        (folder / TEMPLATE_FILE).write_text(plain_template(model.tokenizer), encoding="utf-8")
    if settings := with_stop_token(paths, model.config, end):
        write_object(folder / GENERATION_FILE, settings)
