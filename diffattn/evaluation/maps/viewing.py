"""Reads the maps of some models on one text, and writes them as a page."""

import html
import os
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch

from diffattn.core.interface import read_ranges, takes
from diffattn.data.encoding import Encoder
from diffattn.data.files import check_encoding, format_of, open_text, require_text
from diffattn.errors import CheckpointError, DataError, OutputError, SettingsError
from diffattn.evaluation.maps.page import BYTES_FOR_A_WEIGHT, PAGE_FILE, packed_model, render_page
from diffattn.evaluation.maps.reading import Maps, attention_maps, places
from diffattn.runs.output import Output
from diffattn.runs.state import RUN_FILE
from diffattn.weights.inference import load_for_scoring, scoring_dtype
from diffattn.weights.loaded import Loaded
from diffattn.weights.loading import free_memory
from diffattn.weights.model import Checkpoint
from diffattn.weights.opening import listed, open_several, short_names
from diffattn.weights.record import read_record
from diffattn.weights.soundness import require_finite
from diffattn.weights.tensors import dtype_name
from diffattn_settings.commands import View

_USUAL_BYTES = 16e6
_MOST_BYTES = 250e6
_MOST_CHARS = 1_000_000


@dataclass(frozen=True)
class ViewResult:
    page: Path
    tokens: int
    queries: list[int]  # the tokens whose attention the page holds

    def _repr_html_(self) -> str:
        """How a notebook shows it."""
        content = html.escape(self.page.read_text("utf-8"))
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:44rem;border:0" srcdoc="{content}"></iframe>'


@takes(View)
def view(options: View) -> ViewResult:
    """Write `view.html`, a page that needs no network. The result also shows in a notebook."""
    models = open_several(listed(options.models), options.tokenizer, options.base)
    ids, tokens = _tokens(models, _text(options.text, options.encoding), options.chat)
    queries = _queries(options.queries, len(ids), sum(map(_maps_in, models)))
    output = Output.at(options.out, options.overwrite)
    if (output.path / RUN_FILE).exists() or set(read_record(output.path).get("files", [])) - {PAGE_FILE}:
        raise OutputError(f"{output.path} holds a model or a report. Give the page a folder of its own.")
    dtype = scoring_dtype(models)
    with output.locked(), output.writing({}) as folder:
        packed = []
        for name, model in zip(short_names(models), models, strict=True):
            packed.append(packed_model(name, _maps(model, ids, queries, dtype, output.scratch), queries))
            free_memory()
        (folder / PAGE_FILE).write_text(render_page(tokens, queries, packed), encoding="utf-8")
    return ViewResult(output.path / PAGE_FILE, len(ids), queries)


def _maps(model: Checkpoint, ids: list[int], queries: list[int], dtype: torch.dtype, scratch: Path) -> dict[int, Maps]:
    require_finite(model)
    loaded = model.model if isinstance(model, Loaded) else load_for_scoring(model, dtype, scratch=scratch)
    by_layer = attention_maps(loaded, ids, queries=queries)
    for layer, maps in by_layer.items():
        if not maps.signed.isfinite().all():
            raise CheckpointError(
                f"The attention of {model.name} overflows in layer {layer}, in {dtype_name(dtype)}. "
                "Load it in a wider dtype, and give `diffattn.view` the loaded model."
            )
    return by_layer


def _text(given: Any, encoding: str | None) -> str:
    check_encoding(encoding)
    path = os.path.expanduser(given)
    if os.path.isfile(path):
        with open_text(Path(path), encoding) as stream:
            given = require_text(stream.read(_MOST_CHARS + 1), Path(path), 1)
    elif not isinstance(given, str) or (len(given.split()) == 1 and format_of(Path(given[-99:]))):
        raise DataError(f"There is no file {given}. Check the path.")
    if not 0 < len(given.strip()) <= _MOST_CHARS:
        raise DataError(f"--text must have from 1 to {_MOST_CHARS:,} characters.")
    return given.rstrip("\n").encode(errors="replace").decode()


def _tokens(models: list[Checkpoint], text: str, chat: bool) -> tuple[list[int], list[str]]:
    """The ids, and the piece of the text that each stands for."""
    encoders = [Encoder(model.tokenizer, rows=model.vocabulary) for model in models]

    def spelled(encoder: Encoder) -> tuple[list[int], str]:
        try:
            return ([], encoder.template.prompt([{"role": "user", "content": text}])) if chat else (encoder.bos, text)
        except ValueError as error:
            raise DataError(f"--chat: {error}") from error

    first, *others = [spelled(encoder)[0] + encoder.tokens(spelled(encoder)[1]) for encoder in encoders]
    for model, ids in zip(models, [first, *others], strict=True):
        if ids != first:
            raise SettingsError(
                f"{model.name} and {models[0].name} make other tokens of this text. View each by itself."
            )
        if len(ids) > model.context:
            raise SettingsError(
                f"The text has {len(ids):,} tokens, and the context of {model.name} is {model.context:,}."
            )
    lead, whole = spelled(encoders[0])
    tokenizer = encoders[0].tokenizer
    spans = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False).offset_mapping
    pieces = [whole[start:end] for start, end in pairwise([0, *(end for _, end in spans)])]
    return first, [*tokenizer.convert_ids_to_tokens(lead), *pieces]


def _maps_in(model: Checkpoint) -> int:
    config = model.text_config
    twice = len(model.layout.differential) if model.is_differential else 0
    return (config.num_hidden_layers + twice) * getattr(config, "num_attention_heads", 1)


def _queries(given: Any, length: int, maps: int) -> list[int]:
    def size(query: int) -> float:
        return maps * (query + 5) * BYTES_FOR_A_WEIGHT

    if given is None:
        totals = accumulate(map(size, reversed(range(length))))
        fitting = sum(total <= _USUAL_BYTES for total in totals)
        return list(range(length - max(fitting, 1), length))
    if isinstance(given, str):
        given = read_ranges(given, "--queries", length, lowest=-length)
    chosen = sorted(set(places(given, length, "queries")))
    total = sum(map(size, chosen))
    if total > _MOST_BYTES:
        raise SettingsError(f"The page would take {total / 1e6:,.0f} MB, and the limit is 250. Give fewer --queries.")
    return chosen
