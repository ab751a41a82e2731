"""Everything in a model folder that is neither weights nor config: tokenizer, templates, licence."""

import copy
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from diffattn.core.compat import response_template_of
from diffattn.errors import CheckpointError
from diffattn.weights.json_files import read_object, refuse_deep_nesting, write_object
from diffattn.weights.licence_files import is_licence
from diffattn.weights.location import Location
from diffattn.weights.tensors import reading

# Hashes of a fine-tuned model's training data. They stay with its descendants, and are never uploaded.
TRAINED_ON_FILE = "trained_on.hashes"
GENERATION_FILE = "generation_config.json"
TEMPLATE_FILE = "chat_template.jinja"
_VOCABULARIES = {
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "*.tiktoken",
}
_TOKENS = {"tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"}
_TEMPLATES = {TEMPLATE_FILE, "chat_template.json", "additional_chat_templates/*.jinja"}
_PROCESSORS = {"processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"}
_OWN = _VOCABULARIES | _TOKENS | _TEMPLATES
_TOKENIZER = _OWN | _PROCESSORS | {GENERATION_FILE}


def side_files(location: Location) -> list[str]:
    """The files to copy with the weights. Only known names count, since folders also hold private files."""
    return sorted(name for name in location.files if _matches(name, _TOKENIZER) or is_licence(name))


def tokenizer_files(names: Iterable[str]) -> set[str]:
    """The tokenizer's files, along with the chat templates, the processor's settings and the generation config."""
    return {name for name in names if _matches(name, _TOKENIZER)}


def vocabulary_files(names: Iterable[str]) -> set[str]:
    """Those that a tokenizer's `save_pretrained` writes."""
    return {name for name in names if _matches(name, _OWN)}


def bare_vocabularies(names: Iterable[str]) -> set[str]:
    """Those that other tools read, and that added tokens and a new template leave as they are."""
    return {name for name in names if _matches(name, _VOCABULARIES | {"merges.txt"}) and name != "tokenizer.json"}


def has_vocabulary(location: Location) -> bool:
    return any(_matches(name, _VOCABULARIES) for name in location.files)


def _matches(name: str, patterns: set[str]) -> bool:
    return any(fnmatch(name.lower(), pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def load_tokenizer(location: Location, config: Any) -> Any | None:
    """The tokenizer that `AutoTokenizer` gives for this model, or `None` if the folder has none."""
    if not has_vocabulary(location):
        return None
    for name in {"tokenizer_config.json", GENERATION_FILE} & location.files:
        if (location.folder / name).is_file():
            refuse_deep_nesting(location.folder / name)
    config = copy.copy(config)
    config.name_or_path = location.name  # Transformers corrects the class of some repos by their id
    try:
        return AutoTokenizer.from_pretrained(
            location.folder, config=config, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # tokenizers raises bare Exceptions
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"The tokenizer of {location.name} does not load with Transformers alone: {reason}"
        ) from error


def copy_side_files(paths: dict[str, Path], tokenizer: Any | None, folder: Path) -> None:
    for name, path in paths.items():
        if not path.is_file():
            raise CheckpointError(f"{path} is a broken link. Copy or download the model again.")
        with reading(path):
            content = path.read_bytes()
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    if tokenizer is not None:
        _pin_tokenizer_class(type(tokenizer).__name__, folder / "tokenizer_config.json")


def _pin_tokenizer_class(resolved: str, path: Path) -> None:
    """Record the source's tokenizer class. `AutoTokenizer` goes by `model_type`, which conversion changes."""
    if resolved == "TokenizersBackend":
        resolved = "PreTrainedTokenizerFast"  # the same class, by the name that older tools know too
    settings = read_object(path) if path.exists() else {}
    declared = str(settings.get("tokenizer_class")).replace("TokenizersBackend", "PreTrainedTokenizerFast")
    # An `auto_map` points to code that was not used and is not copied.
    if settings.pop("auto_map", None) or declared.removesuffix("Fast") != resolved.removesuffix("Fast"):
        write_object(path, settings | {"tokenizer_class": resolved})


def pin_response_template(tokenizer: Any | None, source_type: str, folder: Path) -> None:
    """Without one, Transformers' server chooses the parser of tool calls by `model_type`, which conversion changes."""
    if tokenizer is None or getattr(tokenizer, "response_template", None):
        return
    if template := response_template_of(source_type):
        path = folder / "tokenizer_config.json"
        write_object(path, (read_object(path) if path.exists() else {}) | {"response_template": template})


def with_stop_token(paths: dict[str, Path], config: Any, token: int) -> dict[str, Any] | None:
    """A model's generation settings with one more token that ends a reply, or `None` if they have it already."""
    if GENERATION_FILE in paths:
        settings = read_object(paths[GENERATION_FILE])
    else:
        settings = GenerationConfig.from_model_config(config).to_diff_dict()
    stops = settings.get("eos_token_id")
    if not isinstance(stops, list):
        stops = [] if stops is None else [stops]
    settings.pop("_from_model_config", None)  # which tells Transformers that it may go by the config instead
    return None if token in stops else settings | {"eos_token_id": [*stops, token]}
