"""The model card. It states what was done and what was measured, and nothing else.

A record may come from anyone's repo, so every value in it is escaped.
"""

import json
import logging
import math
import re
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from diffattn.core.families import auto_class, is_classifier
from diffattn.core.limits import check_yaml
from diffattn.hub_configs.licences import Terms, terms_of
from diffattn.weights.location import is_repo_id
from diffattn.weights.record import CARD_FILE, history_in
from diffattn.weights.side_files import GENERATION_FILE

logger = logging.getLogger(__name__)

_CARRIED = ("license", "license_name", "license_link", "language")
_RESULTS = "## Measured results"
_RECIPE = "## Recipe"
_LOCAL_NAME = 'name = "."  # this folder, or its Hub id'


def model_card(parent_folder: Path, config: Any, record: dict[str, Any]) -> str:
    """Write a model's card. The licence is taken from the card in `parent_folder`."""
    variant = getattr(config, "diff_variant", None)
    auto = auto_class(config).__name__
    trust = ", trust_remote_code=True" if variant else ""
    snippet = [
        f"from transformers import {auto}, AutoTokenizer\n",
        _LOCAL_NAME,
        f"tokenizer = AutoTokenizer.from_pretrained(name{trust})",
        f"model = {auto}.from_pretrained(name{trust})",
    ]
    task = "image-text-to-text" if "Image" in auto else "text-generation"
    task = "text-classification" if is_classifier(config) else task
    data = {"base_model": _source(record), "library_name": "transformers", "pipeline_tag": task}
    return _card(parent_folder, variant, record, data, "This model", snippet)


def _asking(record: dict[str, Any]) -> list[str]:
    """Code that asks the model as it was asked in its latest training."""
    trainings = [entry for entry in history_in(record) if entry.get("command") == "finetune"]
    entry = trainings[-1] if trainings else {}
    match entry:
        case {"asked": "questions", "recipe": {"prompt": str(prompt)}}:
            lines = [
                f"prompt = {prompt!r}",
                'content = prompt.replace("{context}", "YOUR PASSAGES").replace("{question}", "YOUR QUESTION")',
            ]
        case {"asked": "chats"}:
            lines = ['content = "YOUR MESSAGE"']
        case _:
            return []
    if entry.get("own_template", True):  # it is false for a model that was saved without the template of its training
        lines += [
            'chat = [{"role": "user", "content": content}]',
            'inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")',
        ]
    else:
        lines.append('inputs = tokenizer(f"User: {content}\\nAssistant:", return_tensors="pt")')
    return [
        "\n# Ask it as it was asked in training.",
        *lines,
        'reply = model.generate(**inputs, max_new_tokens=64)[0, inputs["input_ids"].shape[1] :]',
        "print(tokenizer.decode(reply, skip_special_tokens=True))",
    ]


def adapter_card(model_folder: Path, variant: str | None, record: dict[str, Any], base: str) -> str:
    snippet = [
        "from peft import AutoPeftModelForCausalLM",
        "from transformers import AutoTokenizer, GenerationConfig\n",
        _LOCAL_NAME,
        "tokenizer = AutoTokenizer.from_pretrained(name)",
        f"model = AutoPeftModelForCausalLM.from_pretrained(name{', trust_remote_code=True' if variant else ''})",
    ]
    if (model_folder / GENERATION_FILE).is_file():  # PEFT takes the base's, which may lack the stop token
        snippet.append("model.generation_config = GenerationConfig.from_pretrained(name)")
    data = {"base_model": base, "library_name": "peft", "pipeline_tag": "text-generation"}
    return _card(model_folder, variant, record, data, f"This adapter for {_link(base)}", snippet)


def for_repo(card: str, repo_id: str) -> str:
    """The card as it is uploaded: the snippet names the repo, and `base_model` is no local path."""
    parsed = _parse(card.replace(_LOCAL_NAME, f"name = {json.dumps(repo_id)}"))
    bases = parsed.data.get("base_model")
    if not isinstance(bases, list):
        bases = [bases]
    if not all(is_repo_id(base) and not Path(base).exists() for base in bases):
        parsed.data["base_model"] = None
    return parsed.content


def with_verdicts(card: str, old: list[str], new: list[str]) -> str:
    """`card` with the `new` verdicts in place of the `old`. Every other line stays as the user left it."""
    lines = card.splitlines(keepends=True)
    bare = [line.strip() for line in lines]
    ours = set(_bullets(old + new))
    if not set(_bullets(old)) <= set(bare) and not set(_bullets(new)) <= set(bare):
        logger.warning("The results in the model card were edited, so check that no outdated ones remain there.")
    at, added = _place_for_verdicts(bare, ours, _bullets(new))
    line_end = "\r\n" if "\r\n" in card else "\n"
    before = "".join(lines[:at])
    if before and not before.endswith("\n"):
        before += line_end
    after = "".join(line for line in lines[at:] if line.strip() not in ours)
    return before + "".join(line + line_end for line in added) + after


def _place_for_verdicts(lines: list[str], ours: set[str], bullets: list[str]) -> tuple[int, list[str]]:
    """The index of the line before which they go, and the lines to add there."""
    for index, line in enumerate(lines):
        if line in ours:
            return index, bullets
    if _RESULTS in lines:
        return lines.index(_RESULTS) + 1, ["", *bullets]
    if _RECIPE in lines:
        return lines.index(_RECIPE), [_RESULTS, "", *bullets, ""]
    return len(lines), ["", _RESULTS, "", *bullets]


def _bullets(verdicts: list[str]) -> list[str]:
    return [f"- {_text(verdict)}" for verdict in verdicts]


def _parse(card: str) -> ModelCard:
    metadata = REGEX_YAML_BLOCK.search(card)
    if metadata:
        check_yaml(metadata[2])
    parsed = ModelCard(card, ignore_metadata_errors=True)
    # YAML reads `no`, the code of Norwegian, as false.
    languages = parsed.data.get("language")
    if isinstance(languages, list):
        parsed.data["language"] = ["no" if language is False else language for language in languages]
    elif languages is False:
        parsed.data["language"] = "no"
    return parsed


def licence_terms(folder: Path) -> Terms | None:
    """What the licence in this folder's card asks of a derived model, as far as diffattn knows."""
    return terms_of(_inherited(folder))


def _card(
    folder: Path, variant: str | None, record: dict[str, Any], data: dict[str, Any], subject: str, snippet: list[str]
) -> str:
    tags = ["diffattn", "differential-attention"] if variant else ["diffattn"]
    metadata = ModelCardData(**_inherited(folder), **data, tags=tags)
    terms = terms_of(metadata)
    history = history_in(record)
    parts = [f"---\n{metadata.to_yaml()}\n---"]
    if terms and terms.credit:
        parts.append(f"**{terms.credit}**")
    opening = f"{subject} was made with diffattn from {_origin(record)}."
    parts.append(f"{opening} {terms.notice}" if terms else opening)
    if variant:
        parts.append(f"It has differential attention (arXiv 2410.05258), variant {_text(variant)}.")
    parts.append(_fenced("python", "\n".join(snippet + _asking(record))))
    if history:
        lines = [f"{n + 1}. {_describe(entry, _is_pretraining(history[:n]))}" for n, entry in enumerate(history)]
        parts += ["## History", "\n".join(lines)]
    if record.get("evaluation"):
        parts += [_RESULTS, "\n".join(_bullets(record["evaluation"]))]
    recipes = [entry["recipe"] for entry in history if "recipe" in entry]
    if recipes:
        parts += [_RECIPE, _fenced("yaml", yaml.safe_dump(recipes[-1], sort_keys=False, width=math.inf).strip())]
    return "\n\n".join(parts) + "\n"


def _origin(record: dict[str, Any]) -> str:
    if _is_pretraining(history_in(record)[:1]):
        return "random weights"
    source = _source(record)
    return f"{_link(source) if source else 'a local checkpoint'}, whose licence applies"


def _inherited(folder: Path) -> dict[str, Any]:
    """The metadata to carry over from the parent's card, where many repos keep their only mention of a licence."""
    if not (folder / CARD_FILE).is_file():
        return {}
    try:
        content = (folder / CARD_FILE).read_text(encoding="utf-8-sig", errors="replace")
        data: Any = _parse(content).data if content.lstrip().startswith("---") else {}
    except Exception as error:  # any YAML fault
        logger.warning("%s is unreadable, so add its licence to the new card yourself: %s", folder / CARD_FILE, error)
        return {}
    return {key: data.get(key) for key in _CARRIED if data.get(key)}


def _is_pretraining(earlier: list[dict[str, Any]]) -> bool:
    return [entry.get("command") for entry in earlier] == ["initialize"]


def _describe(entry: dict[str, Any], is_pretraining: bool) -> str:
    match entry:
        case {"command": "initialize", "seed": int(seed)}:
            return f"Given random weights, with seed {seed}."
        case {"command": "convert", "variant": variant}:
            return f"Converted to the {_text(variant)} variant."
        case {"command": "export", "model_type": model_type}:
            return f"Exported as a {_text(model_type)} model, which needs no custom code."
        case {"command": "finetune", "steps": int(steps)}:
            data = "generated retrieval examples" if entry.get("generated_data") else "its author's data"
            return f"{'Pretrained' if is_pretraining else 'Fine-tuned'} for {steps} steps on {data}.{_held_out(entry)}"
        case {"command": "collapse", "kept": list(kept), "kl": float(kl), "agreement": float(same)}:
            layers = f"Layers {_text(', '.join(map(str, kept)))} stay" if kept else "No layer stays"
            return (
                f"Collapsed to one attention map, which is an approximation. {layers} differential. On "
                f"{_text(entry.get('tokens'))} tokens, the KL from the model before is {kl:.2g} nats a token, and the "
                f"top token agrees at {same:.1%}.{_change(entry.get('parameters'), 'parameters')}"
                f"{_change(entry.get('cache_bytes_per_token'), 'bytes of cache a token')}"
            )
        case {"command": "merge"}:
            repo_id: Any = entry.get("repo_id")
            return f"Merged with {_link(repo_id) if is_repo_id(repo_id) else 'a local adapter or training checkpoint'}."
        case _:
            return f"Processed with diffattn {_text(entry.get('command'))}."


def _change(counts: Any, unit: str) -> str:
    match counts:
        case [int(before), int(after)]:
            return f" From {before:,} to {after:,} {unit}."
    return ""


def _held_out(entry: dict[str, Any]) -> str:
    words = ""
    match entry:
        case {"loss_before": float(before), "loss_after": float(after)}:
            words = f" Held-out loss went from {before:.3f} to {after:.3f}"
            if "loss_precision" in entry:
                words += (
                    f", on {_text(entry.get('held_out'))} examples, as saved and in {_text(entry['loss_precision'])}"
                )
            words += "."
    if entry.get("overlap"):
        words += f" {_text(entry['overlap'])} held-out examples overlap the training data, and were not scored."
    return words


def _source(record: dict[str, Any]) -> str | None:
    repo_id = record.get("source", {}).get("repo_id")
    return repo_id if is_repo_id(repo_id) else None


def _link(repo_id: str) -> str:
    return f"[{_text(repo_id)}](https://huggingface.co/{repo_id})"


def _text(value: Any) -> str:
    return re.sub(r"([\\`*_\[\]<>&#|~$!])", r"\\\1", " ".join(str(value).split()))


def _fenced(language: str, code: str) -> str:
    longest_run = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{code}\n{fence}"
