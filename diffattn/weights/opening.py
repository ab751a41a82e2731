"""Opens whatever a command is given as a model: a checkpoint, an adapter, or a checkpoint of a training run."""

import copy
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from diffattn.core.families import is_head
from diffattn.errors import CheckpointError, SettingsError
from diffattn.modeling_diff.diff_families import FAMILIES
from diffattn.weights.adapters import merge_adapter
from diffattn.weights.computed import Computed
from diffattn.weights.digests import weights_digest
from diffattn.weights.json_files import read_object
from diffattn.weights.loaded import Loaded
from diffattn.weights.location import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FOLDER,
    CONFIG_FILE,
    TRAINER_STATE,
    Location,
    locate,
    require_config,
)
from diffattn.weights.model import QUANTIZED, Checkpoint, config_from_dict, is_quantized, require_supported, untied
from diffattn.weights.reading import weight_layout
from diffattn.weights.record import RECORD_FILE, read_record
from diffattn.weights.side_files import GENERATION_FILE, has_vocabulary, load_tokenizer, vocabulary_files
from diffattn.weights.trained import merge_checkpoint
from diffattn_settings.recipe import RecipeSettings

logger = logging.getLogger(__name__)


@dataclass(kw_only=True)
class Merged(Computed):
    """A base model with an adapter or a training checkpoint in it."""

    trained: Location

    @property
    def origin(self) -> Location:
        return self.trained

    @property
    def folders(self) -> list[Path]:
        return [self.trained.folder, *self.base.folders]

    @cached_property
    def tokenizer(self) -> Any | None:
        """An adapter that was saved with a tokenizer may have added tokens or changed the chat template."""
        inherited = self.base.tokenizer  # this also fetches the base's other files
        if not has_vocabulary(self.trained):
            return inherited
        self.trained.fetch(sorted(vocabulary_files(self.trained.files)))
        return load_tokenizer(self.trained, self.config)

    @property
    def side_paths(self) -> dict[str, Path]:
        paths = self.base.side_paths
        if GENERATION_FILE in self.trained.files:  # it may have a new stop token
            self.trained.fetch([GENERATION_FILE])
            paths[GENERATION_FILE] = self.trained.folder / GENERATION_FILE
        if not has_vocabulary(self.trained):
            return paths
        kept = {name: paths[name] for name in paths.keys() - vocabulary_files(paths)}
        return kept | {name: self.trained.folder / name for name in vocabulary_files(self.trained.files)}


@dataclass(kw_only=True)
class _Untied(Checkpoint):
    """Its config says that the head is tied, but its files hold a head of its own, which Transformers then keeps."""

    stated_config: dict[str, Any]

    def _load(self, **options: Any) -> Any:
        return super()._load(config=copy.deepcopy(self.config), **options)

    @cached_property
    def digest(self) -> str:
        return weights_digest(self.stated_config, self.stored_tensors())


def open_model(
    model: Any, revision: str | None = None, *, download: bool = True, any_family: bool = False
) -> Checkpoint:
    """Open a Hub id or a folder. An adapter or a training checkpoint is merged into its base.

    None of the model's code is run. `any_family` admits all that Transformers can load.
    """
    if not isinstance(model, str | os.PathLike):
        raise CheckpointError(
            f"This command takes a folder or a Hub id, not a {type(model).__name__}. Save the model with "
            "`save_pretrained`. Only `convert_model`, `inspect`, `evaluate` and `view` take a loaded one."
        )
    return _open(locate(model, revision), download, any_family, [])


def listed(models: Any) -> list[Any]:
    return [models] if isinstance(models, str | os.PathLike | torch.nn.Module) else list(models)


def open_several(given: Sequence[Any], tokenizer: Any = None) -> list[Checkpoint]:
    """Open causal models of any family, loaded ones too. One that is named twice is opened once."""
    distinct: dict[Any, Any] = {}
    for model in given:
        if model is not None:
            distinct.setdefault(_identity(model), model)
    if not distinct:
        raise SettingsError("Give at least one model.")
    models = [
        open_model(model, any_family=True) if isinstance(model, str | os.PathLike) else Loaded.of(model).with_files()
        for model in distinct.values()
    ]
    for model in models:
        if tokenizer is not None and (isinstance(model, Loaded) or model.tokenizer is None):
            is_path = isinstance(tokenizer, str | os.PathLike)
            model.tokenizer = load_tokenizer(locate(tokenizer), model.config) if is_path else tokenizer
        if not (model.family in FAMILIES or type(model.config) in MODEL_FOR_CAUSAL_LM_MAPPING):
            raise CheckpointError(f"{model.name} must be a causal language model.")
        if model.tokenizer is None:
            raise CheckpointError(f"{model.name} has no tokenizer files. Give a tokenizer with --tokenizer.")
    return models


def _identity(model: Any) -> str | int:
    if not isinstance(model, str | os.PathLike):
        return id(model)
    return os.path.realpath(model) if os.path.exists(model) else os.fspath(model)


def short_names(checkpoints: Sequence[Checkpoint]) -> list[str]:
    """Name each folder by the shortest end of its path that is unique, since results get shared."""

    def path_of(model: Checkpoint, number: int) -> tuple[str, ...]:
        if isinstance(model, Loaded):
            return (f"model {number}", type(model.model).__name__)
        return (model.name,) if model.origin.repo_id else model.origin.folder.absolute().parts

    parts = [path_of(model, number) for number, model in enumerate(checkpoints, 1)]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["/".join(path[-depth:]) for path in parts]
        if len(set(names)) == len(names):
            return names
    raise SettingsError("One model is named twice, as a folder and as its adapter/. Leave one out.")


def _open(location: Location, download: bool, any_family: bool, above: list[Path]) -> Checkpoint:
    """`above` are the folders of the adapters whose base is being opened."""
    folder = location.folder.resolve()
    if CONFIG_FILE in location.files or not {ADAPTER_CONFIG_FILE, TRAINER_STATE} & location.files:
        return _open_whole(location, download, any_family)
    if folder.name == ADAPTER_FOLDER and _is_merged_into_parent(folder):
        return _open_whole(locate(folder.parent), download, any_family)
    return _open_merged(location, above)


def _open_whole(location: Location, download: bool, any_family: bool) -> Checkpoint:
    require_config(location.name, location.files)
    raw = read_object(location.folder / CONFIG_FILE)
    if ADAPTER_CONFIG_FILE in location.files:
        raise CheckpointError(
            f"{location.name} holds an adapter beside a model, and it may or may not be merged into it already. "
            "Move one of them to a folder of its own."
        )
    if not any_family and is_quantized(raw):
        raise CheckpointError(QUANTIZED.format(location.name, "its config says so"))

    config = require_supported(raw, location.name, any_family)
    for name in config.architectures or []:
        if not name.endswith(("ForCausalLM", "Model", "ForConditionalGeneration")):
            raise CheckpointError(f"{location.name} is a {name}. Give a causal language model.")
    model = Checkpoint(location, raw, config, download)
    if _has_own_head(model):
        return _Untied(location, untied(raw), config_from_dict(untied(raw)), download, stated_config=raw)
    return model


def _has_own_head(model: Checkpoint) -> bool:
    is_tied = any(getattr(config, "tie_word_embeddings", False) for config in (model.config, model.text_config))
    if not (is_tied and model.has_known_layout):
        return False
    _, _, index = weight_layout(model.location, model.raw_config.get("transformers_weights"))
    if not any(map(is_head, index or model.in_files)):  # with an index, no shard is fetched for this
        return False
    if model.location.commit and not model.download:
        return False  # only the sizes are wanted
    layout = model.layout
    if not layout.tied:  # a wrapper can overrule its language model's config
        return False
    tensors = layout.with_tied_head(model.tensors)
    embedding = tensors[layout.embedding].to(model.dtype)
    head = tensors[layout.head].to(model.dtype)
    return not torch.equal(embedding.load(), head.load())


def _open_merged(location: Location, above: list[Path]) -> Merged:
    folder = location.folder.resolve()
    if folder in above:
        raise CheckpointError(f"{location.name} names itself as its base.")
    note = read_record(folder)
    name, revision, place = _base_of(location, note)
    try:
        base = _open(locate(name, None if os.path.isdir(name) else revision), True, False, [*above, folder])
    except CheckpointError as error:
        raise CheckpointError(f"Cannot open the base of {location.name}, which is named by {place}. {error}") from error
    if note.get("start") and note["start"] != base.fingerprint:
        raise CheckpointError(f"{base.name} is not the model that {location.name} was trained on. Correct {place}.")

    if ADAPTER_CONFIG_FILE in location.files:
        raw, tensors = merge_adapter(base, location)
    else:
        recipe = RecipeSettings(**{key: note["recipe"].get(key) for key in ("trains", "precision", "token_rows")})
        raw = base.raw_config
        tensors = merge_checkpoint(base, folder, recipe)
    merged = Merged(base.location, raw, config_from_dict(raw), base=base, trained=location)
    merged.tensors = tensors
    step = {"command": "merge", "repo_id": location.repo_id}
    if "recipe" in note:
        step["recipe"] = note["recipe"]
    merged.record = {"source": base.source, "steps": [*base.record.get("steps", []), step]}
    logger.info("%s is merged into its base, %s.", location.name, base.name)
    return merged


def _is_merged_into_parent(folder: Path) -> bool:
    """`finetune` writes its adapter inside the merged model, which also has the record of the run."""
    listed = read_record(folder.parent).get("files", [])
    return f"{ADAPTER_FOLDER}/{ADAPTER_CONFIG_FILE}" in listed and (folder.parent / CONFIG_FILE).is_file()


def _base_of(location: Location, note: dict[str, Any]) -> tuple[str, str | None, str]:
    """The base's name and revision, and where the user can correct them."""
    if ADAPTER_CONFIG_FILE in location.files:
        file = ADAPTER_CONFIG_FILE
        key = "base_model_name_or_path"
        settings = read_object(location.folder / file)
    elif {"trains", "precision"} <= set(note.get("recipe") or ()):
        file = RECORD_FILE
        key = "base"
        settings = note
    else:
        raise CheckpointError(
            f"{location.name} does not say which model it was trained on. Finish its run, and give the result."
        )
    name = settings.get(key)
    if not (isinstance(name, str) and name):
        raise CheckpointError(f"{location.name} does not name its base. Set `{key}` in its {file}.")
    return name, settings.get("revision"), f"`{key}` in its {file}"
