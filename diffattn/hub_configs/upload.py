"""Chooses what goes to the Hub: by a list of what a model needs, so that nothing else can slip in."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

from diffattn.errors import CheckpointError, HubError
from diffattn.hub_configs.card import adapter_card, for_repo, model_card
from diffattn.hub_configs.destination import Destination, Lineage
from diffattn.hub_configs.remote_code import modeling_files, remote_code
from diffattn.weights.json_files import read_object
from diffattn.weights.location import ADAPTER_CONFIG_FILE, ADAPTER_FOLDER, ADAPTER_WEIGHTS, CONFIG_FILE, is_repo_id
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import open_model
from diffattn.weights.reading import weight_layout
from diffattn.weights.record import CARD_FILE, RECORD_FILE
from diffattn.weights.side_files import GENERATION_FILE, side_files
from diffattn.weights.training_log import LOG_FILE
from diffattn_settings.commands import WritesModel


def upload_model(checkpoint: Checkpoint, destination: Destination) -> str:
    location = checkpoint.location
    entry, shards, _ = weight_layout(location, checkpoint.raw_config.get("transformers_weights"))
    names = {CONFIG_FILE, entry, *shards, *side_files(location)} | ({RECORD_FILE, LOG_FILE} & location.files)
    if checkpoint.is_differential:
        names |= modeling_files(location.files)
    location.fetch(sorted(names))
    files: dict[str, Path | bytes] = {name: location.folder / name for name in names}
    # A model goes up with its own modeling files. Ours fill the gaps only if its config names the same classes.
    if checkpoint.raw_config.get("auto_map") == getattr(checkpoint.config, "auto_map", None):
        for path in remote_code(checkpoint.config):
            files.setdefault(path.name, path)
    files[CARD_FILE] = card_to_upload(checkpoint, destination.repo_id).encode()
    return destination.commit(_without_local_paths(files))


def card_to_upload(checkpoint: Checkpoint, repo_id: str) -> str:
    folder = checkpoint.location.folder
    if CARD_FILE in checkpoint.location.files:
        checkpoint.location.fetch([CARD_FILE])
        card = (folder / CARD_FILE).read_text(encoding="utf-8-sig", errors="replace")
    else:
        card = model_card(folder, checkpoint.config, checkpoint.record)
    try:
        return for_repo(card, repo_id)
    except Exception as error:  # any YAML fault
        raise CheckpointError(f"The metadata of {folder / CARD_FILE} is invalid: {error}") from error


def _without_local_paths(files: dict[str, Any]) -> dict[str, Path | bytes]:
    """Some versions of Transformers note where a file was loaded from."""
    cleaned = dict(files)
    for name in {CONFIG_FILE, "tokenizer_config.json", GENERATION_FILE} & files.keys():
        content = read_object(files[name])
        paths = {key for key in content if key.endswith(("name_or_path", "_file")) and isinstance(content[key], str)}
        if paths:
            cleaned[name] = json.dumps({key: content[key] for key in content if key not in paths}, indent=2).encode()
    return cleaned


def base_of_adapter(checkpoint: Checkpoint, base: str | None) -> Checkpoint:
    path = checkpoint.origin.folder / ADAPTER_FOLDER / ADAPTER_CONFIG_FILE
    if not path.is_file():
        raise CheckpointError(f"{checkpoint.name} has no {ADAPTER_FOLDER}/. Only the lora and qlora recipes write one.")
    config = read_object(path)
    name = base or config.get("base_model_name_or_path")
    revision = None if base else config.get("revision")
    if not is_repo_id(name) or os.path.exists(str(name)):
        raise HubError("An adapter must name its base on the Hub. Push the converted model, and give its id as --base.")
    found = open_model(str(name), revision, download=False)
    same_history = found.history == checkpoint.history[:-1]
    same_source = found.record.get("source", {}).items() <= checkpoint.record.get("source", {}).items()
    if not (same_history and same_source and found.config.model_type == checkpoint.config.model_type):
        raise HubError(
            f"{name} is not the model that this adapter was trained on. Push that one, and give it as --base."
        )
    return found


def upload_adapter(checkpoint: Checkpoint, base: Checkpoint, destination: Destination) -> str:
    folder = checkpoint.location.folder
    config = read_object(folder / ADAPTER_FOLDER / ADAPTER_CONFIG_FILE)
    config |= {"base_model_name_or_path": base.name, "revision": base.location.commit}
    card = for_repo(adapter_card(folder, checkpoint.variant, checkpoint.record, base.name), destination.repo_id)
    # The tokenizer and the generation config go too, since tuning may have added a chat template and a stop token.
    files: dict[str, Path | bytes] = {name: folder / name for name in side_files(checkpoint.location)}
    files[ADAPTER_CONFIG_FILE] = json.dumps(config, indent=2).encode()
    files[ADAPTER_WEIGHTS] = folder / ADAPTER_FOLDER / ADAPTER_WEIGHTS
    files[CARD_FILE] = card.encode()
    return destination.commit(_without_local_paths(files))


def prepare_push(options: WritesModel, parent: Checkpoint) -> Destination | None:
    """Check `--push-to-hub` before the work on `parent` begins."""
    repo = options.push_to_hub
    if repo is None and (options.public or options.private):
        raise HubError("--public and --private apply to --push-to-hub, which was not given.")
    if repo is None:
        return None
    if CARD_FILE in parent.location.files:
        parent.location.fetch([CARD_FILE])
    card = ModelCard(model_card(parent.location.folder, parent.config, parent.record))
    return Destination.prepare(repo, options, Lineage.of(parent), card)


def finish_push(folder: Path, destination: Destination | None) -> str | None:
    if destination is None:
        return None
    with destination.reassuring(folder):
        return upload_model(open_model(folder, any_family=True), destination)
