"""Reads what `pretrain` is given as CONFIG: named sizes, config files, or the configs of existing models."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from diffattn.core.families import DIFFLLAMA
from diffattn.errors import CheckpointError, SettingsError
from diffattn.modeling_diff.diff_families import FAMILIES, source_type
from diffattn.runs.fingerprints import digest_of
from diffattn.weights.json_files import read_object
from diffattn.weights.location import CONFIG_FILE, Location, locate, require_config
from diffattn.weights.model import require_supported

# A Llama's width, layers, heads and MLP width. The last four are the paper's, and its vocabulary of 100,288 is part of
# their names. The names of the others count a vocabulary of 8,192.
SIZES = {
    "3m": (192, 4, 6, 512),
    "10m": (256, 10, 4, 704),
    "30m": (512, 8, 8, 1408),
    "100m": (768, 13, 12, 2048),
    "300m": (1024, 24, 16, 2752),
    "830m": (1536, 24, 16, 4096),
    "1.4b": (2048, 24, 16, 5504),
    "2.8b": (2560, 32, 20, 6848),
    "3b": (3072, 28, 24, 8192),
}
_OF_THE_FILES = ("architectures", "auto_map", "_name_or_path", "quantization_config", "transformers_weights")
_READ_IF_GIVEN = ("model_type", "head_dim", "partial_rotary_factor", "original_max_position_embeddings")
_OTHER_NAMES = {
    "num_hidden_layers": ("num_layers", "n_layer", "n_layers", "layers", "depth"),
    "hidden_size": ("d_model", "n_embd", "dim", "hidden_dim", "width"),
    "num_attention_heads": ("num_heads", "n_head", "n_heads", "heads"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_head", "n_kv_heads", "kv_heads"),
    "intermediate_size": ("d_ff", "n_inner", "ffn_dim", "mlp_dim"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "context_length", "block_size"),
}


@dataclass(frozen=True)
class Size:
    name: str
    plain: dict[str, Any]  # the config with plain attention
    digest: str  # of the config as it was given
    variant: str | None = None  # the one that the config itself has
    layers: list[int] | None = None
    lambda_init: float | str | None = None
    location: Location | None = None  # which may hold a tokenizer


def initial_spread(width: int) -> float:
    """The standard deviation of Nguyen and Salazar (2019). The usual 0.02 is far too small for a narrow model."""
    return round((2 / (5 * width)) ** 0.5, 4)


def read_sizes(given: Any, revision: str | None) -> list[Size]:
    if isinstance(given, str) and not os.path.exists(given):
        given = [part.strip() for part in given.split(",") if part.strip()]
    elif not isinstance(given, list | tuple):
        given = [given]
    sizes = [_read(os.fspath(one), revision) for one in given]
    if not sizes:
        raise SettingsError(f"Give a config, or one of the sizes {', '.join(SIZES)}.")
    if revision and not any(size.location and size.location.commit for size in sizes):
        raise SettingsError("--revision applies to a config on the Hub. Leave it out.")
    _require_one_series(sizes)
    return sizes


def _named(name: str) -> Size:
    width, layers, heads, mlp_width = SIZES[name]
    plain = {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-5,
        "initializer_range": initial_spread(width),
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "intermediate_size": mlp_width,
        "max_position_embeddings": 1 << 20,
    }
    return Size(name, plain, digest=name)


def _find(name: str, revision: str | None) -> tuple[Path, Location, str]:
    """The config's file, the place of its tokenizer if it has one, and what to call it."""
    path = Path(name).expanduser()
    if re.fullmatch(r"[\d.]+[kmb]", name.lower()) and not path.exists():
        raise SettingsError(f"There is no size {name}. The sizes are {', '.join(SIZES)}; for another, give a config.")
    if path.is_file() and path.name != CONFIG_FILE:  # a tokenizer beside it is no part of it
        return path, Location(name, path.parent, frozenset()), path.stem
    if path.is_file():
        return path, locate(path.parent), path.resolve().parent.name
    location = locate(name, None if path.is_dir() else revision)
    require_config(name, location.files)
    return location.folder / CONFIG_FILE, location, path.resolve().name if path.is_dir() else path.name


def _read(name: str, revision: str | None) -> Size:
    if name.lower() in SIZES:
        return _named(name.lower())
    path, location, label = _find(name, revision)
    raw = read_object(path)
    config = require_supported(raw, name)
    _refuse_idle_keys(raw, config, name)
    text = config.get_text_config()
    family = "llama" if config.model_type == DIFFLLAMA else source_type(text)
    if family not in FAMILIES:
        raise CheckpointError(f"The language model of {name} is a {family}, which is not supported for pretraining.")
    kept = {k: v for k, v in text.to_dict().items() if k not in _OF_THE_FILES and not k.startswith("diff_")}
    variant = DIFFLLAMA if config.model_type == DIFFLLAMA else getattr(config, "diff_variant", None)
    layers = getattr(config, "diff_layers", None)
    lambda_init = getattr(config, "diff_lambda_init", None)
    label = re.sub(r"[^\w.]+", "-", label).strip(".-") or "model"
    return Size(label, kept | {"model_type": family}, digest_of(raw), variant, layers, lambda_init, location)


def _refuse_idle_keys(raw: dict[str, Any], config: Any, name: str) -> None:
    """Transformers keeps a key that it does not know, and builds the model with the default in its place.

    A config that it saved often has keys for other programs, so there only a misnamed size is refused.
    """
    known = {field.name for field in fields(config)} | {*config.attribute_map, *_OF_THE_FILES, *_READ_IF_GIVEN}
    for key in sorted(raw.keys() & config.to_dict().keys() - known):
        meant = _size_meant_by(key, raw)
        if meant and getattr(config, meant, raw[key]) != raw[key]:
            cure = f"Name it `{meant}`."
        elif meant or "transformers_version" in raw:
            continue
        else:
            near = difflib.get_close_matches(key, known, n=1)
            cure = f"Did you mean `{near[0]}`?" if near else "Remove it."
        raise SettingsError(f"{name} has `{key}`, which a {config.model_type} model ignores. {cure}")


def _size_meant_by(key: str, raw: dict[str, Any]) -> str | None:
    for size, others in _OTHER_NAMES.items():
        if key in others:
            return size
    near = difflib.get_close_matches(key, _OTHER_NAMES.keys() - raw.keys(), n=1, cutoff=0.9)
    return near[0] if near else None


def _require_one_series(sizes: Sequence[Size]) -> None:
    names = [size.name.lower() for size in sizes]
    for name in names:
        if names.count(name) > 1:
            raise SettingsError(f"Two configs are both called {name}. Leave one out, or rename its file.")
    if len({(size.plain["model_type"], size.variant) for size in sizes}) > 1:
        raise SettingsError("The configs are of different architectures, so they make no series. Run each by itself.")
