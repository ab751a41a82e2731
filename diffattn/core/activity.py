"""What the process is doing, for progress bars and for the line that breaks a long silence."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tqdm.auto import tqdm


@dataclass
class Activity:
    what: str
    total: int | None
    bar: tqdm
    done: int = 0
    _since: tuple[float, int] = field(default_factory=lambda: (time.monotonic(), 0))

    def advance(self, count: int = 1) -> None:
        self.done += count
        self.bar.update(count)

    def skip(self, count: int) -> None:
        """Count what an earlier run has done, which says nothing of the pace."""
        self.advance(count)
        self._since = time.monotonic(), self.done

    def __str__(self) -> str:
        started, before = self._since
        if self.done == before:
            return self.what
        if not self.total:
            return f"{self.what} ({self.done:,} so far)"
        left = (time.monotonic() - started) * (self.total - self.done) / (self.done - before)
        return f"{self.what} ({self.done / self.total:.0%} done, {duration(left)} left)"


_current: list[Activity] = []  # from the whole to its parts


@contextmanager
def doing(what: str, total: int | None = None, unit: str | None = None) -> Iterator[Activity]:
    """With a `unit`, the first rank's terminal shows a bar."""
    is_shown = unit and os.environ.get("RANK", "0") == "0"
    looks = {"desc": what[:1].upper() + what[1:], "unit": unit or "", "unit_scale": unit == "B", "leave": False}
    with tqdm(total=total, disable=None if is_shown else True, **looks) as bar:
        _current.append(activity := Activity(what, total, bar))
        try:
            yield activity
        finally:
            _current[:] = [other for other in _current if other is not activity]


def current_activity() -> str:
    return ", ".join(map(str, _current))


def duration(seconds: float) -> str:
    if seconds < 90:
        return "about a minute"
    return f"about {seconds / 60:.0f} minutes" if seconds < 7200 else f"about {seconds / 3600:.0f} hours"
