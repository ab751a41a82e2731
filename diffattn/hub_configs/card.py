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

from diffattn.core.families import auto_class
from diffattn.core.limits import check_yaml
from diffattn.hub_configs.licences import Terms, terms_of
from diffattn.weights.location import is_repo_id
from diffattn.weights.record import CARD_FILE
from diffattn.weights.side_files import GENERATION_FILE

logger = logging.getLogger(__name__)

_CARRIED = ("license", "license_name", "license_link", "language")
_RESULTS, _RECIPE = "## Measured results", "## Recipe"
_LOCAL_NAME = 'name = "."  # this folder, or its Hub id'


def model_card(parent_folder: Path, config: Any, record: dict[str, Any]) -> str:
    """Write a model's card. The licence is taken from the card in `parent_folder`."""
    variant, auto = getattr(config, "diff_variant", None), auto_class(config).__name__
    trust = ", trust_remote_code=True" if variant else ""
    snippet = [
        f"from transformers import {auto}, AutoTokenizer\n",
        _LOCAL_NAME,
        f"tokenizer = AutoTokenizer.from_pretrained(name{trust})",
        f"model = {auto}.from_pretrained(name{trust})",
    ]
    snippet += _asking(record)
    data = {"base_model": _source(record), "library_name": "transformers"}
    data |= {"pipeline_tag": "image-text-to-text"} if "Image" in auto else {}
    return _card(parent_folder, variant, record, data, "This model", snippet)


def _asking(record: dict[str, Any]) -> list[str]:
    """Code that asks the model as it was asked in its latest training."""
    step: Any = next((step for step in reversed(record.get("steps", [])) if step.get("command") == "finetune"), {})
    match step:
        case {"asked": "questions", "recipe": {"prompt": str(prompt)}}:
            lines = [
                f"prompt = {prompt!r}",
                'content = prompt.replace("{context}", "YOUR PASSAGES").replace("{question}", "YOUR QUESTION")',
            ]
        case {"asked": "chats"}:
            lines = ['content = "YOUR MESSAGE"']
        case _:
            return []
    if step.get("own_template", True):  # it is false for a model that was saved without the template of its training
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
    snippet += _asking(record)
    data = {"base_model": base, "library_name": "peft"}
    return _card(model_folder, variant, record, data, f"This adapter for {_link(base)}", snippet)


def for_repo(card: str, repo_id: str) -> str:
    """The card as it is uploaded: the snippet names the repo, and `base_model` is no local path."""
    parsed = _parse(card.replace(_LOCAL_NAME, f"name = {json.dumps(repo_id)}"))
    bases = parsed.data.get("base_model")
    if not all(
        is_repo_id(base) and not Path(base).exists() for base in (bases if isinstance(bases, list) else [bases])
    ):
        parsed.data["base_model"] = None
    return parsed.content


def with_verdicts(card: str, old: list[str], new: list[str]) -> str:
    """`card` with the `new` verdicts in place of the `old`. Every other line stays as the user left it."""
    lines, ours = card.splitlines(keepends=True), {*_bullets(old), *_bullets(new)}
    bare, end = [line.strip() for line in lines], "\r\n" if "\r\n" in card else "\n"
    added = _bullets(new)
    if places := [index for index, line in enumerate(bare) if line in ours]:
        at = places[0]
    elif _RESULTS in bare:
        at, added = bare.index(_RESULTS) + 1, ["", *added]
    elif _RECIPE in bare:
        at, added = bare.index(_RECIPE), [_RESULTS, "", *added, ""]
    else:
        at, added = len(lines), ["", _RESULTS, "", *added]
    if not set(_bullets(old)) <= set(bare) and not set(_bullets(new)) <= set(bare):
        logger.warning("The results in the model card were edited, so check that no outdated ones remain there.")
    before = "".join(lines[:at])
    before += end if before and not before.endswith("\n") else ""
    return before + "".join(
        [*(line + end for line in added), *(line for line in lines[at:] if line.strip() not in ours)]
    )


def _bullets(verdicts: list[str]) -> list[str]:
    return [f"- {_text(verdict)}" for verdict in verdicts]


def _parse(card: str) -> ModelCard:
    if metadata := REGEX_YAML_BLOCK.search(card):
        check_yaml(metadata[2])
    parsed = ModelCard(card, ignore_metadata_errors=True)
    # YAML reads `no`, the code of Norwegian, as false.
    if isinstance(languages := parsed.data.get("language"), list):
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
    tags = ["diffattn", *(["differential-attention"] if variant else [])]
    data = {"pipeline_tag": "text-generation", **data}
    metadata = ModelCardData(**_inherited(folder), **data, tags=tags)
    terms = terms_of(metadata)
    source, steps = _source(record), record.get("steps", [])
    origin = f"{_link(source) if source else 'a local checkpoint'}, whose licence applies"
    parts = [
        *([f"**{terms.credit}**"] if terms and terms.credit else []),
        f"{subject} was made with diffattn from {'random weights' if _is_pretraining(steps[:1]) else origin}."
        + (f" {terms.notice}" if terms else ""),
        *([f"It has differential attention (arXiv 2410.05258), variant {_text(variant)}."] if variant else []),
        _fenced("python", "\n".join(snippet)),
    ]
    if steps:
        history = (f"{n + 1}. {_describe(step, _is_pretraining(steps[:n]))}" for n, step in enumerate(steps))
        parts += ["## History", "\n".join(history)]
    if record.get("evaluation"):
        parts += [_RESULTS, "\n".join(_bullets(record["evaluation"]))]
    if recipes := [step["recipe"] for step in steps if "recipe" in step]:
        parts += [_RECIPE, _fenced("yaml", yaml.safe_dump(recipes[-1], sort_keys=False, width=math.inf).strip())]
    return ModelCard(f"---\n{metadata.to_yaml()}\n---\n\n" + "\n\n".join(parts) + "\n").content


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
    return [step.get("command") for step in earlier] == ["initialize"]


def _describe(step: dict[str, Any], is_pretraining: bool) -> str:
    match step:
        case {"command": "initialize", "seed": int(seed)}:
            return f"Given random weights, with seed {seed}."
        case {"command": "convert", "variant": variant}:
            return f"Converted to the {_text(variant)} variant."
        case {"command": "export", "model_type": model_type}:
            return f"Exported as a {_text(model_type)} model, which needs no custom code."
        case {"command": "finetune", "steps": int(steps)}:
            data = "generated retrieval examples" if step.get("generated_data") else "its author's data"
            return f"{'Pretrained' if is_pretraining else 'Fine-tuned'} for {steps} steps on {data}.{_held_out(step)}"
        case {"command": "collapse", "kept": list(kept), "kl": float(kl), "agreement": float(same)}:
            layers = f"Layers {_text(', '.join(map(str, kept)))} stay" if kept else "No layer stays"
            costs = {"parameters": "parameters", "cache_bytes_per_token": "bytes of cache a token"}
            return (
                f"Collapsed to one attention map, which is an approximation. {layers} differential. On "
                f"{_text(step.get('tokens'))} tokens, the KL from the model before is {kl:.2g} nats a token, and the "
                f"top token agrees at {same:.1%}."
            ) + "".join(
                f" From {pair[0]:,} to {pair[1]:,} {words}."
                for key, words in costs.items()
                if isinstance(pair := step.get(key), list) and [type(number) for number in pair] == [int, int]
            )
        case {"command": "merge"}:
            repo_id: Any = step.get("repo_id")
            return f"Merged with {_link(repo_id) if is_repo_id(repo_id) else 'a local adapter or training checkpoint'}."
        case _:
            return f"Processed with diffattn {_text(step.get('command'))}."


def _held_out(step: dict[str, Any]) -> str:
    words = ""
    match step:
        case {"loss_before": float(before), "loss_after": float(after)}:
            words = f" Held-out loss went from {before:.3f} to {after:.3f}"
            if "loss_precision" in step:
                words += f", on {_text(step.get('held_out'))} examples, as saved and in {_text(step['loss_precision'])}"
            words += "."
    if step.get("overlap"):
        words += f" {_text(step['overlap'])} held-out examples overlap the training data, and were not scored."
    return words


def _source(record: dict[str, Any]) -> str | None:
    repo_id = record.get("source", {}).get("repo_id")
    return repo_id if is_repo_id(repo_id) else None


def _link(repo_id: str) -> str:
    return f"[{_text(repo_id)}](https://huggingface.co/{repo_id})"


def _text(value: Any) -> str:
    return re.sub(r"([\\`*_\[\]<>&#|~$!])", r"\\\1", " ".join(str(value).split()))


def _fenced(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
