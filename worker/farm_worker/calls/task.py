"""A job as the engine's loop sees it, and which jobs may have the next turn."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from farm.spec.request import Quality
from farm_worker.calls.job_thread import Answer, Finished, JobThread
from farm_worker.calls.journal import Journal
from farm_worker.calls.seam import Call, Pause
from farm_worker.protocol import LoraFile

_arrivals = itertools.count()


@dataclass(frozen=True)
class Setting:
    """The form that a job needs its model in. Changing it takes a moment, so jobs that agree on it go together."""

    quality: Quality = "exact"
    loras: tuple[LoraFile, ...] = ()


@dataclass(eq=False)
class Task:
    strand: JobThread
    journal: Journal
    setting: Setting
    priority: int = 0
    alone: bool = False
    """It changes the shared model as it runs, so from its first turn to its last no other job may use that."""
    state: Answer | Call | Pause | Finished = field(default_factory=Answer)
    arrival: int = field(default_factory=lambda: next(_arrivals))
    begun: bool = False
    sizes: set[Hashable] = field(default_factory=set)
    computed: int = 0
    replayed: int = 0
    max_batch: int = 0

    @property
    def rank(self) -> tuple[int, int]:
        return self.priority, -self.arrival

    def size_of(self, call: Call) -> Hashable:
        """Calls that agree on this take about as long."""
        return self.setting.quality, call.size

    @property
    def has_chore(self) -> bool:
        """Its next turn is heavy work of its own: encoding its prompt, or decoding."""
        return not self.begun or isinstance(self.state, Pause)

    @property
    def ready(self) -> bool:
        return not isinstance(self.state, Pause) or self.state.until()


def next_up(tasks: Sequence[Task]) -> list[Task]:
    """The most urgent job, or the oldest of those, and all that can take turns with it."""
    ready = [task for task in [task for task in tasks if task.alone and task.begun] or tasks if task.ready]
    if not ready:
        return []
    front = max(ready, key=lambda task: task.rank)
    if front.alone:
        return [front]
    return [
        task for task in ready if (task.priority, task.setting, task.alone) == (front.priority, front.setting, False)
    ]
