"""The measures that can decide a verdict, and which of them suits some rows."""

import math
import pkgutil
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffattn.data.answer_forms import AnswerForms
from diffattn.errors import SettingsError
from diffattn.evaluation.settings import Measure

MEASURES = {
    "loss": Measure("loss on the test", -1, ".4f", "has a loss of {}"),
    "exact_match": Measure("exact match", 1, says="answers {} rightly", unit="rows"),
    "f1": Measure("F1", 1, says="has an F1 of {}", unit="rows"),
    "choice": Measure("accuracy", 1, says="answers {} rightly", unit="rows"),
    "preference": Measure("pairs ranked rightly", 1, says="ranks {} of the pairs rightly", unit="pairs"),
}
LM_EVAL = "lm_eval"
_ASKED_FOR = "--metric names it"


@dataclass(frozen=True)
class Metric:
    name: str  # one of `MEASURES`, or that of a function or of a task of lm-eval
    reason: str  # for which it decides
    function: Callable[[str, Any], Any] | None = None
    is_lm_eval: bool = False

    @property
    def built_in(self) -> str | None:
        return None if self.function or self.is_lm_eval else self.name

    def score(self, reply: str, row: Any, where: str) -> float:
        assert self.function is not None
        try:
            value = self.function(reply, row)
        except Exception as error:  # the user's code can raise anything
            raise self._failure(where, reply, f"raised {type(error).__name__}: {error}") from error
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if not isinstance(value, str | bytes) and math.isfinite(value):
                return float(value)
        raise self._failure(where, reply, f"returned {value!r:.60}, which is no finite number")

    def _failure(self, where: str, reply: str, fault: str) -> SettingsError:
        return SettingsError(
            f"{where}: for the reply {reply!r:.80}, the metric {self.name} {fault.removesuffix('.')}. "
            "Mend it and run the same command again. Any trained models and their replies are kept."
        )


def read_metric(given: Any) -> Metric | None:
    if given is None:
        return None
    if callable(given):
        return Metric(getattr(given, "__name__", "metric").strip("<>"), _ASKED_FOR, given)
    name = str(given).strip()
    if (usual := name.lower().replace("-", "_")) in MEASURES:
        return Metric(usual, _ASKED_FOR)
    if usual.startswith(f"{LM_EVAL}:"):
        return Metric(name.partition(":")[2], _ASKED_FOR, is_lm_eval=True)
    module, _, function = name.rpartition(":")
    if not (module and function):
        raise SettingsError(f"--metric takes {', '.join(MEASURES)}, MODULE:FUNCTION or {LM_EVAL}:TASK; not {given!r}.")
    return Metric(function, _ASKED_FOR, _imported(module, function))


def _imported(module: str, name: str) -> Callable[..., Any]:
    sys.path.insert(0, str(Path.cwd()))  # as `python` itself would, and an installed command does not
    try:
        found = runpy.run_path(module)[name] if module.endswith(".py") else pkgutil.resolve_name(f"{module}:{name}")
    except Exception as error:
        raise SettingsError(f"--metric: cannot import {name} from {module}. {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(Path.cwd()))
    if not callable(found):
        raise SettingsError(f"--metric: {name} in {module} is not a function of a reply and a row.")
    return found


def metric_for(forms: AnswerForms) -> Metric:
    """No score has a part in this."""
    if forms.is_most(forms.pairs):
        return Metric("preference", "the rows are pairs of a chosen and a rejected answer")
    if forms.is_most(forms.with_choices):
        return Metric("choice", "the rows have choices")
    if forms.has_labels:
        return Metric("choice", f"the answers are {len(forms.distinct)} short labels")
    if forms.is_most(forms.short):
        return Metric("f1", "the rows are questions" if forms.is_most(forms.questions) else "the answers are short")
    return Metric("loss", "the rows are texts, or their answers are too long to have one right wording")
