"""Opens whatever a command is given as a model: a checkpoint, an adapter, or a checkpoint of a training run."""

import copy
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from diffattn.core.families import auto_class, is_head, is_listed
from diffattn.errors import CheckpointError, SettingsError
from diffattn.weights.adapters import merge_adapter
from diffattn.weights.computed import Computed, Dequantized
from diffattn.weights.dequantizing import can_dequantize, without_quantization
from diffattn.weights.digests import weights_digest
from diffattn.weights.json_files import read_object, write_object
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
from diffattn.weights.reading import WEIGHT_ENTRIES, weight_layout
from diffattn.weights.recipe import Recipe
from diffattn.weights.record import read_record
from diffattn.weights.side_files import (
    GENERATION_FILE,
    bare_vocabularies,
    has_vocabulary,
    load_tokenizer,
    vocabulary_files,
    with_stop_token,
)
from diffattn.weights.trained import merge_checkpoint

logger = logging.getLogger(__name__)

_HEADS = ("ForCausalLM", "Model", "ForConditionalGeneration", "ForImageTextToText", "ForSequenceClassification")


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
    def record(self) -> dict[str, Any]:
        entry = {"command": "merge", "repo_id": self.trained.repo_id}
        if recipe := read_record(self.trained.folder).get("recipe"):
            entry["recipe"] = recipe
        return {"source": self.base.source, "steps": [*self.base.history, entry]}

    def _own_tokenizer(self) -> Any | None:
        """An adapter that was saved with a tokenizer may have added tokens or changed the chat template."""
        inherited = self.base.tokenizer  # this also fetches the base's other files
        return _tokenizer_in(self.trained, self.config) or inherited

    @property
    def side_paths(self) -> dict[str, Path]:
        paths = self.base.side_paths
        if GENERATION_FILE in self.trained.files:  # it may have a new stop token
            self.trained.fetch([GENERATION_FILE])
            paths[GENERATION_FILE] = self.trained.folder / GENERATION_FILE
        if not has_vocabulary(self.trained):
            return paths
        end = self.tokenizer.eos_token_id  # type: ignore[union-attr]
        is_new = end not in (None, getattr(self.base.tokenizer, "eos_token_id", None))
        if is_new and (settings := with_stop_token(paths, self.config, end)):
            paths[GENERATION_FILE] = self._scratch / GENERATION_FILE
            write_object(paths[GENERATION_FILE], settings)
        kept = {name: paths[name] for name in paths.keys() - vocabulary_files(paths)}
        before, after = self.base.tokenizer, self.tokenizer
        if before and after and before.get_vocab().items() <= after.get_vocab().items():
            kept |= {name: paths[name] for name in bare_vocabularies(paths)}  # Transformers no longer saves these
        return kept | {name: self.trained.folder / name for name in vocabulary_files(self.trained.files)}

    @cached_property
    def _scratch(self) -> Path:
        folder = tempfile.mkdtemp(prefix="diffattn-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)


def _tokenizer_in(adapter: Location, config: Any) -> Any | None:
    adapter.fetch(sorted(vocabulary_files(adapter.files)))
    return load_tokenizer(adapter, config)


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
    model: Any, revision: str | None = None, base: Any = None, *, download: bool = True, any_family: bool = False
) -> Checkpoint:
    """Open a Hub id or a folder. An adapter or a training checkpoint is merged into its base, or into `base`.

    None of the model's code is run. `any_family` admits all that Transformers can load.
    """
    if not isinstance(model, str | os.PathLike):
        raise CheckpointError(
            f"This command takes a folder or a Hub id, not a {type(model).__name__}. Save the model with "
            "`save_pretrained`. Only `convert_model`, `inspect`, `evaluate` and `view` take a loaded one."
        )
    location = locate(model, revision)
    if base is not None and not _needs_base(location):
        raise SettingsError(f"--base names the base of an adapter, and {location.name} is a whole model. Leave it out.")
    return _open(location, download, any_family, [], base)


def listed(models: Any) -> list[Any]:
    return [models] if isinstance(models, str | os.PathLike | torch.nn.Module) else list(models)


def open_several(given: Sequence[Any], tokenizer: Any = None, base: Any = None) -> list[Checkpoint]:
    """Open causal models of any family, loaded ones too. One that is named twice is opened once."""
    distinct: dict[Any, Any] = {}
    for model in given:
        if model is not None:
            distinct.setdefault(identity_of(model), model)
    if not distinct:
        raise SettingsError("Give at least one model.")
    models = [
        _open(locate(model), True, True, [], base)
        if isinstance(model, str | os.PathLike)
        else Loaded.of(model).with_files()
        for model in distinct.values()
    ]
    if base is not None and not any(isinstance(model, Merged) for model in models):
        raise SettingsError("--base names the base of an adapter, and no adapter is given. Leave it out.")
    return [_ready_to_score(model, tokenizer) for model in models]


def _ready_to_score(model: Checkpoint, tokenizer: Any) -> Checkpoint:
    if tokenizer is not None and (isinstance(model, Loaded) or model.tokenizer is None):
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(locate(tokenizer), model.config)
        model = replace(model, given_tokenizer=tokenizer)
    if type(model.config) not in MODEL_FOR_CAUSAL_LM_MAPPING and auto_class(model.config) is AutoModelForCausalLM:
        raise CheckpointError(f"{model.name} must be a causal language model.")
    if model.tokenizer is None:
        raise CheckpointError(f"{model.name} has no tokenizer files. Give a tokenizer with --tokenizer.")
    return model


def identity_of(model: Any) -> str | int:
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


def _open(location: Location, download: bool, any_family: bool, above: list[Path], base: Any = None) -> Checkpoint:
    """`above` are the folders of the adapters whose base is being opened."""
    if not _needs_base(location):
        return _open_whole(location, download, any_family)
    folder = location.folder.resolve()
    if base is None and is_merged_into_parent(folder):
        return _open_whole(locate(folder.parent), download, any_family)
    return _open_merged(location, above, base)


def _needs_base(location: Location) -> bool:
    """Some trainers leave the base's config beside an adapter."""
    if ADAPTER_CONFIG_FILE in location.files:
        return CONFIG_FILE not in location.files or location.files.isdisjoint(WEIGHT_ENTRIES)
    return TRAINER_STATE in location.files and CONFIG_FILE not in location.files


def _open_whole(location: Location, download: bool, any_family: bool) -> Checkpoint:
    require_config(location.name, location.files)
    raw = read_object(location.folder / CONFIG_FILE)
    if ADAPTER_CONFIG_FILE in location.files:
        raise CheckpointError(
            f"{location.name} holds an adapter beside a model, and it may or may not be merged into it already. "
            "Move one of them to a folder of its own."
        )
    dequantizes = not any_family and is_quantized(raw)
    if dequantizes and not can_dequantize(raw):
        raise CheckpointError(QUANTIZED.format(location.name, "its config says so"))

    config = require_supported(raw, location.name, any_family)
    for name in config.architectures or []:
        if not name.endswith(_HEADS):
            raise CheckpointError(f"{location.name} is a {name}. Give a causal language model, or its classifier.")
    model = Checkpoint(location, raw, config, download)
    if dequantizes:
        raw = without_quantization(raw)
        model = Dequantized(location, raw, config_from_dict(raw), download, base=model)
    if not (any_family or is_listed(config)):
        _ = model.layout  # which says what does not fit, before any weight is fetched
    if dequantizes:
        logger.info("%s is quantized. It is expanded as it is read, so what is made from it is larger.", location.name)
    if not ((model.has_known_layout or not any_family) and _has_own_head(model)):
        return model
    if dequantizes:
        return replace(model, raw_config=untied(raw), config=config_from_dict(untied(raw)))
    return _Untied(location, untied(raw), config_from_dict(untied(raw)), download, stated_config=raw)


def _has_own_head(model: Checkpoint) -> bool:
    is_tied = any(getattr(config, "tie_word_embeddings", False) for config in (model.config, model.text_config))
    if not is_tied:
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


def _open_merged(location: Location, above: list[Path], given_base: Any) -> Merged:
    folder = location.folder.resolve()
    if folder in above:
        raise CheckpointError(f"{location.name} names itself as its base.")
    note = read_record(folder)
    name, revision = _base_of(location, note, given_base)
    try:
        base = _open(locate(name, None if os.path.isdir(name) else revision), True, False, [*above, folder])
    except CheckpointError as error:
        cure = "" if given_base else " To name another base, give --base."
        raise CheckpointError(f"Cannot open the base of {location.name}. {error}{cure}") from error
    base.require_language_model()
    if note.get("start") and note["start"] != base.fingerprint:
        raise CheckpointError(f"{base.name} is not the model that {location.name} was trained on. Give that as --base.")

    if ADAPTER_CONFIG_FILE in location.files:
        tokens = len(_tokenizer_in(location, base.config) or ())
        raw, tensors = merge_adapter(base, location, tokens if tokens > len(base.tokenizer or ()) else 0)
    else:
        recipe = Recipe(**{key: note["recipe"].get(key) for key in ("trains", "precision", "token_rows")})
        raw = base.raw_config
        tensors = merge_checkpoint(base, folder, recipe)
    logger.info("%s is merged into its base, %s.", location.name, base.name)
    return Merged(base.location, raw, config_from_dict(raw), base=base, compute=lambda _: tensors, trained=location)


def is_merged_into_parent(folder: Path) -> bool:
    """`finetune` writes its adapter inside the merged model, which also has the record of the run."""
    listed = read_record(folder.parent).get("files", []) if folder.name == ADAPTER_FOLDER else []
    return f"{ADAPTER_FOLDER}/{ADAPTER_CONFIG_FILE}" in listed and (folder.parent / CONFIG_FILE).is_file()


def _base_of(location: Location, note: dict[str, Any], given: Any) -> tuple[str, str | None]:
    """The base's name and revision."""
    if ADAPTER_CONFIG_FILE in location.files:
        settings = read_object(location.folder / ADAPTER_CONFIG_FILE)
        name = settings.get("base_model_name_or_path")
    elif {"trains", "precision"} <= set(note.get("recipe") or ()):
        settings, name = note, note.get("base")
    else:
        raise CheckpointError(
            f"{location.name} does not say which model it was trained on. Finish its run, and give the result."
        )
    if given is not None and os.fspath(given) != name:
        return os.fspath(given), None
    if not (isinstance(name, str) and name):
        raise CheckpointError(f"{location.name} does not name its base. Give it with --base.")
    return name, settings.get("revision")
