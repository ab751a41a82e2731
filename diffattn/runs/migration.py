"""Brings the folders of formats 1 to 3 into the layout of steps, when they are locked. Their plan comes later, from
`planning/migration.py`.

In format 1 (272e5f3), a model's hash covers only the first row of each tensor, and a training checkpoint has no list of
its files. In format 2 (0f2df7d), one `run.json` describes a whole run, and a replacement lies inside `checkpoints/`.
Format 3 has the layout of format 2.
"""

import logging
import os
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from diffattn.errors import OutputError
from diffattn.runs.disk import replace_object
from diffattn.runs.fingerprints import Inputs, changes, digest_of
from diffattn.runs.locking import replacement_of
from diffattn.runs.state import (
    FOLDER_NAME,
    ITSELF,
    PROGRESS_FOLDER,
    RUN_FILE,
    SCORES_FOLDER,
    checkpoint_folders,
    has_work,
    is_finished,
    read_state,
    write_state,
)
from diffattn.weights.json_files import read_object
from diffattn.weights.record import RECORD_FILE, RECORD_FORMAT, files_under, history_in, read_record

logger = logging.getLogger(__name__)

INHERITED = "inherited"  # the hashes of a run that today's cannot be compared with as they stand
_FIRST_WITH_STEPS = 4
_CONVERSION = ("variant", "layers", "lambda_init")
_TRAINERS_FILES = re.compile(
    r"README\.md|adapter_config\.json|(adapter_)?model\.safetensors|trainer_state\.json|training_args\.bin"
    r"|(optimizer|scheduler)\.(pt|bin)|rng_state(_\d+)?\.pth|latest|zero_to_fp32\.py"
    r"|(pytorch_model_fsdp_\d+|optimizer_\d+|global_step\d+)/.*"
)


def migrate(output: Path, scratch: Path) -> None:
    """Each file is replaced in one step, and the run's own goes last. So after a kill this can be done again."""
    _move_replacement_out(output)
    for run in (output, replacement_of(output)):
        old = _old_state(run)
        try:
            if old:
                _Migration(run, old, scratch).migrate()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise OutputError(f"{run / RUN_FILE} is damaged. Delete it, or choose another folder.") from error


def _move_replacement_out(output: Path) -> None:
    """Format 2 built it in `checkpoints/replacement`. Format 1 trained it in `checkpoints/` of the earlier result."""
    replacement = replacement_of(output)
    progress = output / PROGRESS_FOLDER
    if os.path.exists(replacement / RUN_FILE):
        return
    if (progress / "replacement" / RUN_FILE).is_file():
        (progress / "replacement").rename(replacement)
    old = _old_state(output)
    if old.get("command") == "finetune" and is_finished(output) and not _made_its_result(old, output):
        replacement.mkdir(exist_ok=True)
        progress.rename(replacement / PROGRESS_FOLDER)


def _made_its_result(old: dict[str, Any], folder: Path) -> bool:
    last = _last_entry(folder)
    if last.get("command") != "finetune" or last["start"] != old.get("model"):
        return False
    data = [source["fingerprint"] for source in last["data"]]
    same_data = data in (old.get("data"), old.get("data as first read"))
    return same_data and not changes({"settings": last["recipe"]}, {"settings": old.get("settings", {})})


def _old_state(folder: Path) -> dict[str, Any]:
    state = read_state(folder)
    return state if state.get("format", _FIRST_WITH_STEPS) < _FIRST_WITH_STEPS else {}


@dataclass
class _Migration:
    run: Path
    old: dict[str, Any]
    scratch: Path

    @property
    def is_format_1(self) -> bool:
        return self.old["format"] == 1

    def migrate(self) -> None:
        old = self.old
        command = self.old["command"]
        by_command = {
            "finetune": self._finetune,
            "evaluate": self._evaluation,
            "retrofit": self._retrofit,
            "pretrain": self._pretrain,
        }
        steps, own, models, data = by_command[command]()
        state = own | {"command": command, "steps": steps, "call": old.get("asked", {"settings": {}})}
        if any(is_precious and has_work(self.run / name) for name, is_precious in steps.items()):
            state[INHERITED] = {
                "first_rows": models if self.is_format_1 else [],
                "names": old.get("asked", {}).get("inputs"),
                "data": data,
            }
            if command == "finetune" and is_finished(self.run):  # nothing is left to do with other tokens
                state[INHERITED]["todays_data"] = data
        write_state(self.run, state, self.scratch)

    # Each of these migrates the steps. It returns them, the state of a step in the run's own folder, and the hashes of
    # the run's models and data.

    def _finetune(self) -> tuple[dict[str, bool], dict[str, Any], list[str], Any]:
        inputs = {key: self.old[key] for key in ("settings", "data weights", "--match")} | self._model("model")
        own = self._training(self.run, inputs, self._defaults(self.old["settings"]))
        return {ITSELF: True}, own, [self.old["model"]], self.old["data"]

    def _evaluation(self) -> tuple[dict[str, bool], dict[str, Any], list[str], Any]:
        settings = self.old["settings"]
        inputs = {"settings": settings} | self._model("models")
        own = self._step(self.run, inputs, {"dtype": settings["dtype"]})
        self._scores(self.run)
        return {ITSELF: True}, own, [fingerprint for _, fingerprint in self.old["models"]], None

    def _retrofit(self) -> tuple[dict[str, bool], dict[str, Any], list[str], Any]:
        settings = self.old["settings"]
        data, weights = self.old["data"]
        source = {} if self.is_format_1 else {"model": self.old["source"]}
        conversion = {key: settings[key] for key in _CONVERSION}
        self._set_aside_an_unfair_control()
        names = ["model", "control"] if settings["control"] else ["model"]
        for name in names:
            own = _settings_in(self.run / name)
            inputs = {"settings": own | conversion, "data weights": weights} | source
            self._rewrite(name, self._training(self.run / name, inputs, self._defaults(own)))
        if not has_work(self.run / "model"):  # nothing will check the hash of format 1, and this never matches it
            source = {"model": self.old["source"]}
        self._step(self.run / "converted", {"settings": conversion} | source, {})
        self._report("report")
        steps = {"converted": False, **dict.fromkeys(names, True), "report": False}
        return steps, {}, [self.old["source"]], data

    def _pretrain(self) -> tuple[dict[str, bool], dict[str, Any], list[str], Any]:
        settings = self.old["settings"]
        shared = {key: value for key, value in settings.items() if key not in ("lr", "seed")}
        steps = {}
        for name in self.old["stages"]:
            if not re.fullmatch(FOLDER_NAME, name):
                raise ValueError(name)
            is_report = name == "report" or name.endswith("evaluation")
            steps[name] = not (is_report or name.endswith(".start"))
            if is_report:
                self._report(name)
            elif name == "data":
                inputs = {"settings": settings, "tokenizer": self.old["tokenizer"]}
                self._step(self.run / name, inputs, {"seq_len": settings["seq_len"]})
            else:
                own = {key: value for key, value in _settings_in(self.run / name).items() if key in ("lr", "seed")}
                inputs = {"settings": shared | own, "config": self.old["config"]}
                self._rewrite(name, self._training(self.run / name, inputs, self._defaults(shared)))
        return steps, {}, [], self.old["data"]

    def _model(self, key: str) -> Inputs:
        return {} if self.is_format_1 else {key: self.old[key]}

    def _defaults(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Format 1 does not say which settings were given. `max_steps` stays, though the data may now be longer."""
        asked = self.old.get("asked", {"settings": {}})["settings"]
        later_settings = {"token_rows": [], "equal_steps": False}
        return later_settings | {key: value for key, value in settings.items() if asked.get(key) is None}

    def _step(self, folder: Path, inputs: Inputs, defaults: dict[str, Any]) -> dict[str, Any]:
        step = {"inputs": inputs, "defaults": defaults}
        record = read_record(folder)
        if record:
            replace_object(folder / RECORD_FILE, step | record, self.scratch)
        return step

    def _rewrite(self, name: str, state: dict[str, Any]) -> None:
        if _old_state(self.run / name):
            write_state(self.run / name, state, self.scratch)

    def _training(self, folder: Path, inputs: Inputs, defaults: dict[str, Any]) -> dict[str, Any]:
        old = _old_state(folder)
        inputs = inputs | {"settings": inputs["settings"] | {"equal_steps": False}}
        conditions = {"sharding": old.get("sharding")}
        if old.get("format") == 1:
            for checkpoint in checkpoint_folders(folder):
                self._list_files(checkpoint)
        elif old:
            conditions["model"] = old["model"]
        if _last_entry(folder).get("command") not in (None, "finetune", "initialize"):
            return {}  # another command wrote this model
        return self._step(folder, inputs, defaults) | {"conditions": conditions}

    def _list_files(self, checkpoint: Path) -> None:
        files = list(filter(_TRAINERS_FILES.fullmatch, files_under(checkpoint)))
        if files and not read_record(checkpoint):
            record = {"format": RECORD_FORMAT, "files": files}
            replace_object(checkpoint / RECORD_FILE, record, self.scratch)

    def _set_aside_an_unfair_control(self) -> None:
        """Format 1 trained every control with LoRA, whatever the recipe."""
        control = self.run / "control"
        trains = self.old["settings"]["trains"]
        if self.is_format_1 and _settings_in(control).get("trains", trains) != trains:
            moved = control.rename(self.run / "control-lora")
            logger.warning("The control had another recipe, so it is trained again. The first one is in %s.", moved)

    def _report(self, name: str) -> None:
        old = _old_state(self.run / name)
        inputs = {"models": old.get("models")}
        step = self._step(self.run / name, inputs, {"dtype": old["settings"]["dtype"]} if old else {})
        if old:
            self._scores(self.run / name)
            self._rewrite(name, step)

    def _scores(self, folder: Path) -> None:
        """Give each score the name of its inputs, or delete it if it has to be measured again.

        Those are the scores of format 1, whose models cannot be recognised, and those of a collapse, whose fit is not
        on record. A model that may think was prompted differently, so its scores are never asked for.
        """
        old = _old_state(folder)
        settings = old["settings"]
        progress = folder / PROGRESS_FOLDER
        shared = {key: settings[key] for key in ("dtype", "load_in_4bit", "prompt")} | {"may_think": False}
        examples = old["examples"] | {"costs": min(settings["lengths"])}
        for (index, (_, model)), task, form in product(enumerate(old["models"]), examples, ("", "off", "collapsed")):
            path = progress / ("-".join(filter(None, [str(index), task, form])) + ".json")
            if path.exists() and old["format"] > 1 and form != "collapsed":
                inputs = shared | {"model": model, "task": task, "form": form, "examples": examples[task]}
                score = {"finite": True} | read_object(path) if task == "costs" else read_object(path)
                replace_object(folder / SCORES_FOLDER / f"{digest_of(inputs)}.json", score, self.scratch)
            path.unlink(missing_ok=True)
            path.with_suffix(".partial").unlink(missing_ok=True)


def _settings_in(step: Path) -> dict[str, Any]:
    """Those of a finished or unfinished training, or the seed of a random start."""
    last = _last_entry(step)
    return last.get("recipe") or _old_state(step).get("settings") or last


def _last_entry(folder: Path) -> dict[str, Any]:
    return (history_in(read_record(folder)) or [{}])[-1]
