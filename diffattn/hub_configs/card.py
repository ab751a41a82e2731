"""The model card. It states what was done and what was measured, and nothing else."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard, ModelCardData

from diffattn.checkpoint.model import Checkpoint
from diffattn.checkpoint.side_files import CARD_FILE
from diffattn.modeling_diff.diff_config import DiffConfig

logger = logging.getLogger(__name__)

_CARRIED = ("license", "license_name", "license_link", "language")


def write_card(folder: Path, parent: Checkpoint, config: Any, record: dict[str, Any]) -> None:
    differential = isinstance(config, DiffConfig)
    source = record["source"]["repo_id"]
    data = ModelCardData(
        **_inherited(parent),
        base_model=source,
        library_name="transformers",
        pipeline_tag="text-generation",
        tags=["diffattn", *(["differential-attention"] if differential else [])],
    )
    origin = f"[`{source}`](https://huggingface.co/{source})" if source else "a local checkpoint"
    lines = [f"This model was made from {origin} with diffattn. The licence of that model applies.", ""]
    lines += [f"{number}. {_describe(step)}" for number, step in enumerate(record["steps"], 1)]
    trust = ", trust_remote_code=True" if differential else ""
    lines += [
        "",
        "```python",
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        "",
        'name = "."  # this folder, or its Hub id',
        f"tokenizer = AutoTokenizer.from_pretrained(name{trust})",
        f"model = AutoModelForCausalLM.from_pretrained(name{trust})",
        "```",
    ]
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n" + "\n".join(lines) + "\n").save(folder / CARD_FILE)


def _inherited(parent: Checkpoint) -> dict[str, Any]:
    """Many repos state their licence only in the card's metadata."""
    path = parent.location.folder / CARD_FILE
    if not path.is_file():
        return {}
    try:
        data = ModelCard(path.read_text(encoding="utf-8-sig", errors="replace"), ignore_metadata_errors=True).data
    except Exception as error:  # any YAML fault
        logger.warning(
            "The card of %s is unreadable, so add its licence to the new card yourself: %s", parent.name, error
        )
        return {}
    return {key: data[key] for key in _CARRIED if data.get(key)}


def _describe(step: dict[str, Any]) -> str:
    match step["command"]:
        case "convert":
            return f"Converted to differential attention (arXiv 2410.05258), variant `{step['variant']}`."
        case "export":
            return f"Exported as a `{step['model_type']}` model, which needs no custom code."
        case _:
            text = f"Fine-tuned for {step['steps']} steps."
            if step["loss_after"] is not None:
                text += f" Held-out loss went from {step['loss_before']:.3f} to {step['loss_after']:.3f}."
            return text
