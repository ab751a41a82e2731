"""Writes a whole model folder from tensors and a config, carrying the rest over from the model it came from."""

import hashlib
import logging
import shutil
from pathlib import Path
from typing import Any

from diffattn.data.overlap import TrainedOn
from diffattn.hub_configs.card import licence_terms, model_card, with_verdicts
from diffattn.hub_configs.remote_code import remote_code
from diffattn.modeling_diff.diff_config import DiffConfig
from diffattn.runs.disk import replace_object, sync
from diffattn.weights.json_files import write_object
from diffattn.weights.licence_files import is_licence, may_be_licence
from diffattn.weights.loading import library_versions
from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.model import Checkpoint, config_from_dict
from diffattn.weights.opening import open_model
from diffattn.weights.record import CARD_FILE, RECORD_FILE, card_digest
from diffattn.weights.side_files import TRAINED_ON_FILE, copy_side_files, pin_response_template
from diffattn.weights.tensors import Tensors
from diffattn.weights.writing import write_tensors

logger = logging.getLogger(__name__)

# Fields that describe the folder which a config was read from.
_NOT_CARRIED = ("auto_map", "_name_or_path", "transformers_weights")


def new_record(parent: Checkpoint, command: str, details: dict[str, Any]) -> dict[str, Any]:
    """The history for `diffattn.json`. It is uploaded with the model, so it names Hub repos and never paths."""
    entry = {"command": command, **details, "versions": library_versions()}
    if parent.location.repo_id not in (None, parent.source.get("repo_id")):
        entry["parent"] = parent.location.repo_id
    return {"source": parent.source, "steps": [*parent.history, entry]}


def note_evaluation(folder: Path, verdicts: list[str], scratch: Path) -> None:
    """Put measured results into a finished model's card and record, in place of earlier ones."""
    model = open_model(folder)
    record = model.record | {"evaluation": verdicts}
    if record == model.record:
        return
    if (folder / CARD_FILE).is_file():
        card = (folder / CARD_FILE).read_bytes().decode(errors="surrogateescape")
        card = with_verdicts(card, model.record.get("evaluation", []), verdicts)
    else:
        card = model_card(folder, model.config, record)
    _replace_card(folder, card, record, scratch)


def renew_card(folder: Path, parent: Checkpoint, record: dict[str, Any], scratch: Path) -> None:
    """Give a finished model another record, and the card that follows from it unless the user has edited theirs."""
    card = model_card(parent.location.folder, parent.config, record)
    if card_digest(folder) in (record.get("card"), hashlib.sha256(card.encode()).hexdigest()):
        _replace_card(folder, card, record | {"card": card_digest(folder)}, scratch)
    else:
        replace_object(folder / RECORD_FILE, record, scratch)


def _replace_card(folder: Path, card: str, record: dict[str, Any], scratch: Path) -> None:
    (scratch / CARD_FILE).write_bytes(card.encode(errors="surrogateescape"))
    if card_digest(folder) in (None, record.get("card")):  # an edited card must still look edited afterwards
        record["card"] = card_digest(scratch)
    sync(scratch / CARD_FILE)
    (scratch / CARD_FILE).replace(folder / CARD_FILE)
    replace_object(folder / RECORD_FILE, record, scratch)


def write_card(folder: Path, parent: Checkpoint, config: Any, record: dict[str, Any]) -> None:
    (folder / CARD_FILE).write_text(model_card(parent.location.folder, config, record), encoding="utf-8")


def write_model(
    folder: Path,
    parent: Checkpoint,
    raw_config: dict[str, Any],
    tensors: Tensors,
    record: dict[str, Any],
    trained_on: TrainedOn | None = None,
) -> None:
    """`trained_on` is all that the model was trained on. By default that is what its parent was."""
    raw_config = {key: value for key, value in raw_config.items() if key not in _NOT_CARRIED}
    config = config_from_dict(raw_config)
    copy_side_files(parent.side_paths, parent.tokenizer, folder)
    for name in sorted(filter(may_be_licence, parent.location.files - parent.side_paths.keys())):
        logger.warning("%s is not copied. If it is the model's licence, name it LICENSE.", name)
    if parent.location.is_partial and not (
        CARD_FILE in parent.location.files and any(map(is_licence, parent.side_paths))
    ):
        logger.warning(
            "The Hub cannot be reached, and its cache may lack the licence of %s. Check that the result has it before "
            "you share it, or run this again online.",
            parent.location.name,
        )
    if isinstance(config, DiffConfig):
        raw_config["auto_map"] = config.remote_auto_map()
        pin_response_template(parent.tokenizer, parent.family, folder)
    for path in remote_code(config):
        shutil.copyfile(path, folder / path.name)
    write_card(folder, parent, config, record)
    terms = licence_terms(folder)
    if terms and not any(path.stem.lower() == "notice" for path in folder.iterdir()):
        (folder / "NOTICE").write_text(terms.notice + "\n", encoding="utf-8")
    hashes = trained_on or TrainedOn.by([parent])
    if hashes.files:
        hashes.save(folder / TRAINED_ON_FILE)
    write_tensors(parent.as_in_files(tensors), folder)
    parent.require_unchanged()
    write_object(folder / CONFIG_FILE, dict(sorted(raw_config.items())))  # last: without it, nothing loads the folder
