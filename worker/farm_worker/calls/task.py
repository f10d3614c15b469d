"""A job as the engine's loop sees it, and which jobs may have the next turn."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Generic, TypeVar

from farm_worker.calls.approximation import ApproximationTally
from farm_worker.calls.batch_sizer import Workload
from farm_worker.calls.call import Call
from farm_worker.calls.executor import Executor, Launched, RecipeKey
from farm_worker.calls.job_thread import Answer, Finished, JobThread, Pause
from farm_worker.calls.journal import Journal
from farm_worker.sharing import Sharing

R = TypeVar("R", bound=RecipeKey)
_arrivals = itertools.count()


@dataclass
class HelpTally:
    """What other GPUs have done for a job."""

    seconds: float = 0
    saved_seconds: float = 0
    """How much longer its calls would have taken its own GPU alone."""
    helpers: tuple[str, ...] = ()
    """The workers that helped with its latest step."""
    max_gpus: int = 1

    @property
    def gpus(self) -> int:
        return 1 + len(self.helpers)

    def add(self, helpers: Sequence[str], saved_seconds: float) -> None:
        """Count shared work of the present step."""
        self.saved_seconds += saved_seconds
        self.helpers = tuple(sorted({*self.helpers, *helpers}))
        self.max_gpus = max(self.max_gpus, self.gpus)


@dataclass(eq=False)
class Task(Generic[R]):
    thread: JobThread
    journal: Journal
    recipe: R
    precedence: int = 0
    state: Answer | Call | Pause | Finished = field(default_factory=Answer)
    arrival: int = field(default_factory=lambda: next(_arrivals))
    begun: bool = False
    in_window: bool = False
    failed_in_batch: bool = False
    """A call of its own worked alone but not stacked, so the rest of them run alone."""
    workloads: set[Workload] = field(default_factory=set)
    """Of the calls that it has made."""
    computed: int = 0
    replayed: int = 0
    max_batch: int = 0
    compiled: bool = False
    """Whether its latest call ran on compiled code."""
    approximation: ApproximationTally = field(default_factory=ApproximationTally)
    executor: Executor[R] | None = None
    """Runs those of its calls that aren't stacked, and may share them with other GPUs."""
    help: HelpTally = field(default_factory=HelpTally)

    @property
    def rank(self) -> tuple[int, int]:
        return self.precedence, -self.arrival

    @cached_property
    def alone(self) -> bool:
        return self.recipe.sharing is Sharing.ALONE

    @property
    def holds_model(self) -> bool:
        """It has changed the shared model, so no other job may use that until its window ends."""
        return self.alone and self.in_window

    @property
    def stacks(self) -> bool:
        return self.recipe.sharing is Sharing.STACKS_CALLS and not self.failed_in_batch

    @property
    def has_own_work(self) -> bool:
        """Its next turn is heavy work of its own: encoding its prompt, or decoding."""
        return not self.begun or isinstance(self.state, Pause)

    @property
    def ready(self) -> bool:
        return not isinstance(self.state, Pause) or self.state.until()

    def workload_of(self, call: Call) -> Workload:
        return Workload(size=(self.recipe.without_loras, call.size), shapes=call.shapes)

    def count_computed(self, launched: Launched, batch_size: int) -> None:
        self.computed += 1
        self.max_batch = max(self.max_batch, batch_size)
        self.compiled = launched.compiled
        if launched.attention:
            self.approximation.attention.add(launched.attention)
        if batch_size > 1:
            self.help.helpers = ()


def next_up(tasks: Sequence[Task[R]]) -> list[Task[R]]:
    """The job of highest precedence, or the oldest of those, and all that can take turns with it."""
    holders = [task for task in tasks if task.holds_model]
    ready = [task for task in holders or tasks if task.ready]
    if not ready:
        return []
    front = max(ready, key=lambda task: task.rank)
    if front.alone:
        return [front]
    key = (front.precedence, front.recipe)
    return [task for task in ready if (task.precedence, task.recipe) == key]
