"""Notes the phases that an attempt goes through, for its job's timeline."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import Concatenate, ParamSpec, TypeVar

from farm.server.db import Tx
from farm.server.jobs import marks
from farm.server.jobs.lease import Lease
from farm.server.jobs.marks import Mark
from farm.spec.timeline import Phase

Result = TypeVar("Result")
Rest = ParamSpec("Rest")


class PhaseLog:
    """Any thread may use it."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.marks: tuple[Mark, ...] = (Mark(0, "preparing"),)
        self.written: tuple[Mark, ...] = ()
        self._began_at = time.monotonic()
        self._changing = threading.Lock()

    def enter(self, phase: Phase) -> None:
        """Begin a phase now. Nothing follows publishing."""
        with self._changing:
            if self.marks[-1].phase not in (phase, "publishing"):
                self.marks += (Mark(self._since_start(time.monotonic()), phase),)

    def add_load(self, began_at: float, ended_at: float) -> None:
        """Note a load of its model that came before the attempt, and before any load noted so far."""
        began = self._since_start(began_at)
        ended = min(self._since_start(ended_at), 0)
        if began < ended:
            with self._changing:
                self.marks = (Mark(began, "loading"), Mark(ended, "queued"), *self.marks)

    def written_with(
        self, ending: Callable[Concatenate[Tx, Lease, Rest], Result]
    ) -> Callable[Concatenate[Tx, Lease, Rest], Result]:
        """Extend a change that may end the attempt, so that its transaction writes the marks too."""

        def end(tx: Tx, lease: Lease, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Result:
            result = ending(tx, lease, *args, **kwargs)  # first, since the job's row is always locked first
            marks.write(tx, {lease: self.marks})
            return result

        return end

    def _since_start(self, moment: float) -> float:
        return round(moment - self._began_at, 3)


def write_changes(tx: Tx, logs: Iterable[PhaseLog]) -> None:
    """Write the logs that have changed, in one statement."""
    changed = {log.lease: log for log in logs if log.marks is not log.written}
    if not changed:
        return
    latest = {lease: log.marks for lease, log in changed.items()}
    for lease in marks.write(tx, latest):
        changed[lease].written = latest[lease]
