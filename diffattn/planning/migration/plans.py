"""Gives a plan to the runs of earlier releases, which stored only the inputs and defaults of their steps.

Such a run has the layout of format 4 (93e83dc) by now; `runs/migration.py` sees to that. Its plan is read from its
steps. Once a command has been resolved, the steps that are shown to have its inputs get them in today's form, and the
command stores its own plan. Each file is replaced in one step, so after a kill all of this can be done again.
"""

import hashlib
import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from diffattn.core.families import DIFFLLAMA
from diffattn.data.forms.questions import BLANK_ANSWER
from diffattn.data.forms.tools import KEPT_NULL
from diffattn.data.prepared import DataSettings, Prepared
from diffattn.data.sources import Sources
from diffattn.errors import OutputError
from diffattn.planning.arms import CONTROL, RETROFIT, SOURCE
from diffattn.planning.finetune import MODEL
from diffattn.planning.pretrain.models import shape_of
from diffattn.planning.pretrain.recipes import DEFAULTS
from diffattn.planning.resolved import Resolved
from diffattn.runs.disk import replace_object
from diffattn.runs.fingerprints import Inputs, changes, digest_of
from diffattn.runs.migration import INHERITED
from diffattn.runs.plan import Arm, Data, Match, Origin, Plan, TrainingPlan, Trial
from diffattn.runs.state import (
    ITSELF,
    RUN_FILE,
    checkpoint_folders,
    has_work,
    is_finished,
    read_state,
    saved_step,
    steps_of,
    write_state,
)
from diffattn.runs.store import Run
from diffattn.weights.json_files import read_object
from diffattn.weights.location import CONFIG_FILE
from diffattn.weights.model import Checkpoint
from diffattn.weights.recipe import Recipe
from diffattn.weights.record import RECORD_FILE, history_in, read_record

logger = logging.getLogger(__name__)

_PREPARED = "data"
_REREAD = "data as first read"
_TRIAL_NAME = re.compile(r"(.*?)(-lr[\d.e+-]+?)?(-seed\d+)?")
_OUTCOME = Recipe().outcome_settings()


def migrated_plan(run: Run) -> Plan | None:
    """`None` unless an earlier release began the run."""
    old = _Old.at(run)
    try:
        if old:
            old.complete_inputs()
        return old.plan() if old else None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise OutputError(f"{run.root / RUN_FILE} is damaged. Delete it, or choose another folder.") from error


def adopt_steps(run: Run, resolved: Resolved) -> None:
    if old := _Old.at(run):
        old.adopt(resolved)


def is_read_differently(data: Prepared) -> bool:
    """Whether it has rows that 93e83dc misread."""
    notes = [what for report in data.reports for what in report.account.notes]
    return any(BLANK_ANSWER in what or what == KEPT_NULL for what in notes)


def warn_of_other_tokens(run: Path) -> None:
    logger.warning(
        "The data of %s gives other tokens than when the run began, because an earlier release misread it or because "
        "it was edited. The run keeps its training so far. To start again, choose another folder.",
        run,
    )


@dataclass(frozen=True)
class _Old:
    run: Run
    state: dict[str, Any]

    @classmethod
    def at(cls, run: Run) -> "_Old | None":
        state = read_state(run.root)
        return cls(run, state) if "plan" not in state and state.get("command") == run.output.command else None

    @property
    def _inherited(self) -> dict[str, Any]:
        """What a run of format 1 or 2 knew of its models and its data."""
        return self.state.get(INHERITED, {})

    @property
    def _asked(self) -> dict[str, Any]:
        """The recipe as it was given, with `None` for a default. Format 1 does not say."""
        return self.state.get("call", {}).get("settings", {})

    def _inputs(self) -> Iterator[tuple[str, Inputs]]:
        for name in steps_of(self.run.root):
            if has_work(self.run.root / name) and "inputs" in (saved := saved_step(self.run.root / name)):
                yield name, saved["inputs"]

    def _trials(self) -> Iterator[tuple[str, Inputs]]:
        precious = steps_of(self.run.root)
        return ((name, inputs) for name, inputs in self._inputs() if precious[name] and "lr" in inputs["settings"])

    def _rewrite(self, name: str, inputs: Inputs) -> None:
        folder, scratch = self.run.root / name, self.run.scratch
        if "inputs" in read_state(folder):
            write_state(folder, read_state(folder) | {"inputs": inputs}, scratch)
        if is_finished(folder):
            replace_object(folder / RECORD_FILE, read_record(folder) | {"inputs": inputs}, scratch)

    # Before the command is resolved

    def complete_inputs(self) -> None:
        """The store compares only the inputs that a step has, so each must have all that is known of it."""
        command, first_rows = self.state["command"], self._inherited.get("first_rows")
        trials = dict(self._trials())
        for name, inputs in list(self._inputs()):
            if command == "pretrain" and name == _PREPARED and "data weights" not in inputs:
                self._rewrite(name, self._of_prepared_data(inputs))
            elif command == "pretrain" and name in trials and "config" in inputs:
                for step in (f"{name}.start", name):
                    self._rewrite(step, self._of_pretraining(name, inputs))
            elif command != "pretrain" and self._inherited and name != "report":
                known = {"models": first_rows, "model": first_rows[0]} if first_rows else {}
                if name in trials:
                    known["data"] = self._inherited.get("todays_data") or self._inherited["data"]
                self._rewrite(name, known | inputs)

    def _tokens(self) -> Inputs:
        folder = self.run.root / _PREPARED
        if not is_finished(folder):
            return {}
        index = read_object(folder / "data.json")
        return {"data": [report["fingerprint"] for report in index["reports"]], "data weights": index["weights"]}

    def _of_prepared_data(self, inputs: Inputs) -> Inputs:
        """Its `data` was a glance at each source: a hash of the first rows, and the size."""
        old = {"pack_len": inputs["settings"]["seq_len"]} | inputs["settings"]
        settings = {setting.name: old.get(setting.name) for setting in fields(DataSettings)}
        settings["seed"] = self._asked.get("seed", 0) if old["distractors"] else 0
        if old["max_steps"]:
            settings["tokens"] = old["max_steps"] * old["batch_size"] * old["seq_len"]
        glance = inputs.get("data") or self._inherited["data"]
        made = {"tokenizer": None} if inputs["tokenizer"] is None else {}  # a given one was hashed in another way
        return {"settings": settings, "sizes": [size for _, size in glance[0]], **made, **self._tokens()}

    def _of_pretraining(self, name: str, inputs: Inputs) -> Inputs:
        """Its inputs were those of the whole command, without what followed from the data."""
        folder = self.run.root / name
        if is_finished(folder):
            recipe, config = history_in(read_record(folder))[-1]["recipe"], folder / CONFIG_FILE
        else:
            recipe = next(filter(None, map(read_record, checkpoint_folders(folder))))["recipe"]
            config = self.run.root / f"{name}.start" / CONFIG_FILE
        shape = shape_of(read_object(config)) if config.is_file() else {}
        settings = {key: recipe.get(key, value) for key, value in inputs["settings"].items() if key in _OUTCOME}
        trials = [step for step, is_precious in steps_of(self.run.root).items() if is_precious and step != _PREPARED]
        sizes = list(dict.fromkeys(_stem(trial).rpartition("-")[0] for trial in trials))
        model = inputs["config"][sizes.index(_stem(name).rpartition("-")[0])]
        tokens = self._tokens() or dict(zip(("data", "data weights"), inputs.get("tokens", ()), strict=False))
        return {"settings": settings | shape | {"tokens": inputs["settings"]["tokens"]}, "model": model, **tokens}

    def plan(self) -> Plan:
        """As much of it as a command that goes on needs."""
        command = self.state["command"]
        report = saved_step(self.run.root / (ITSELF if command == "evaluate" else "report"))
        by_arm: dict[tuple[str, str], dict[str, Inputs]] = {}
        for name, inputs in self._trials():
            by_arm.setdefault(self._name_and_kind(name, inputs["settings"]), {})[name] = inputs
        arms = [self._arm(*key, trials) for key, trials in by_arm.items()]
        if command == "evaluate" and not self._inherited.get("first_rows"):
            models = report.get("inputs", {}).get("models", [])
            arms = [Arm(name, "other", [Origin(name, fingerprint)]) for name, fingerprint in models]
        return Plan(command, arms, self._data(), scoring_defaults=report.get("defaults", {}))

    def _name_and_kind(self, folder: str, settings: dict[str, Any]) -> tuple[str, str]:
        if self.state["command"] == "finetune":
            return MODEL, ""
        if self.state["command"] == "pretrain":
            kind = _stem(folder).rpartition("-")[2]
            return _stem(folder), kind if kind in (CONTROL, DIFFLLAMA) else settings.get("variant", kind)
        kind = CONTROL if _stem(folder) == CONTROL else settings.get("variant", RETROFIT)
        return kind, kind

    def _arm(self, name: str, kind: str, trials: dict[str, Inputs]) -> Arm:
        folder, inputs = min(trials.items(), key=lambda pair: pair[1]["settings"]["seed"])
        settings, saved = inputs["settings"], saved_step(self.run.root / folder)
        later_settings = {"token_rows": [], "pack_len": settings["seq_len"]}
        recipe = Recipe(**later_settings | {key: settings[key] for key in _OUTCOME if settings.get(key) is not None})
        usual = _OUTCOME
        if self.state["command"] == "pretrain":
            rates: dict[str, Any] = {"lr": None, "lambda_lr": self._asked.get("lambda_lr")}  # they go by the trial
            recipe, usual = replace(recipe, **rates), usual | DEFAULTS
        asked = self._asked or {key: value for key, value in settings.items() if usual.get(key) is not None}
        was_reread = self._inherited.get("todays_data", self._inherited.get("data")) != self._inherited.get("data")
        training = TrainingPlan(
            recipe,
            given=frozenset(key for key in usual if asked.get(key) not in (None, usual[key])),
            data=_PREPARED,
            trials=[Trial(own["settings"]["lr"], own["settings"]["seed"], step) for step, own in trials.items()],
            match=Match(inputs["--match"]) if inputs.get("--match") else None,
            keeps_checkpoints=saved.get("defaults", {}).get("keep_checkpoints") != 0,
            saw_held_out=self.state["command"] != "pretrain" and (was_reread or _REREAD in inputs),
        )
        is_comparable = inputs.get("model") not in self._inherited.get("first_rows", ())
        origin = Origin(name, inputs.get("model") if is_comparable else None, inputs.get("tokenizer"))
        own = {key: value for key, value in settings.items() if key not in _OUTCOME}
        conversions = (
            step for step, made in self._inputs() if step.startswith("converted") and made["settings"] == own
        )
        role: Any = CONTROL if kind == CONTROL else RETROFIT
        return Arm(name, role, [origin], kind, own, next(conversions, None), training=training)

    def _data(self) -> list[Data]:
        prepared = dict(self._inputs()).get(_PREPARED) if self.state["command"] == "pretrain" else None
        inputs = prepared or next((inputs for _, inputs in self._trials()), None)
        if inputs is None:
            return []
        defaults = saved_step(self.run.root / _PREPARED).get("defaults", {}) if prepared else {}
        defaults = {key: value for key, value in defaults.items() if value is not None}
        tokens = inputs.get("data", []), inputs.get("data weights")
        return [Data(_PREPARED, inputs["settings"], None, *tokens, bool(prepared), defaults)]

    # After the command is resolved

    def adopt(self, resolved: Resolved) -> None:
        steps, first_rows = {step.name: step for step in resolved.plan.steps()}, self._inherited.get("first_rows")
        models = resolved.models.get(SOURCE) if self.state["command"] == "retrofit" else None
        models = models or [model for own in resolved.models.values() for model in own]
        has_its_models = bool(first_rows) and first_rows == list(map(_first_rows_hash, models))
        was_reread = False
        for name, old in list(self._inputs()):
            if name not in steps or not steps[name].inputs:
                continue
            new = steps[name].inputs
            known = {key: value for key, value in old.items() if not (has_its_models and key in ("model", "models"))}
            is_reread = "data" in new and old.get("data", new["data"]) != new["data"]
            if is_reread and _REREAD not in old and self._may_be_misread(resolved, models[0]):
                known[_REREAD] = known.pop("data")
            if not changes(known, new):
                self._rewrite(name, known | new)
                was_reread |= is_reread
        if was_reread:
            warn_of_other_tokens(self.run.root)

    def _may_be_misread(self, resolved: Resolved, model: Checkpoint) -> bool:
        """Then the files that the run named may give other tokens, once. That cannot be told from an edit."""
        if self.state["command"] == "pretrain":  # it has its tokens
            return False
        sources: Sources | None = resolved.sources
        names = self._inherited.get("names") or self.state.get("call", {}).get("inputs")
        if names and sources and names != digest_of([model.name, *sources.names]):
            return False
        if self._inherited and "todays_data" not in self._inherited:
            return bool(names) or not self.run.output.overwrite
        return any(map(is_read_differently, resolved.data.values()))


def _stem(trial: str) -> str:
    found = _TRIAL_NAME.fullmatch(trial)
    return found[1] if found else trial


def _first_rows_hash(model: Checkpoint) -> str:
    """By which format 1 knew a model."""
    digest = hashlib.sha256(json.dumps(model.raw_config, sort_keys=True).encode())
    for _, tensor in sorted(model.stored_tensors().items()):
        sample = tensor.rows(0, 1) if len(tensor.shape) > 1 else tensor
        digest.update(sample.load().float().numpy().tobytes())
    return digest.hexdigest()
