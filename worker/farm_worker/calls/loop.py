"""The engine's loop. A turn is one job's own work, or one denoiser call: replayed, or computed and recorded."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch

from farm_worker.calls import faults, stacking
from farm_worker.calls.batch_sizer import BatchSizer
from farm_worker.calls.job_thread import Answer, Finished
from farm_worker.calls.seam import Call
from farm_worker.calls.stopwatch import Stopwatch
from farm_worker.calls.task import Setting, Task, next_up

CHORES_EACH_CALL = 2


class Model(Protocol):
    def adopt(self, setting: Setting) -> None: ...

    def launch(self, call: Call, short: bool) -> Callable[[], Any]:
        """Start a call, and return the way to get its output. A `short` one may be replayed as a CUDA graph."""


class Stopped(BaseException):
    """Raised in a job's thread to end it. Not an Exception, so that no pipeline catches it."""


class Loop:
    def __init__(self, device: torch.device, pace: BatchSizer, model: Model, note: Callable[[str], None]) -> None:
        self.tasks: list[Task] = []
        self._device, self._pace, self._model, self._note = device, pace, model, note
        self._running: list[tuple[Hashable, int, Stopwatch]] = []

    def stop(self, task: Task) -> None:
        if task in self.tasks:
            self._resume(task, Answer(error=Stopped()))

    def turn(self) -> bool:
        """Returns whether there was anything to do. A task that finishes leaves `tasks`."""
        if not (tasks := next_up(self.tasks)):
            return False
        try:
            self._model.adopt(tasks[0].setting)
        except Exception as error:  # noqa: BLE001 - the job boundary: its LoRA may be wrong in any way
            self._resume(tasks[0], Answer(error=error))
            return True
        chores = sorted((task for task in tasks if task.has_chore), key=lambda task: task.arrival)
        parked = {task: task.state for task in tasks if isinstance(task.state, Call)}
        if answered := [task for task in tasks if task not in parked and not task.has_chore]:
            self._resume(answered[0])
        elif parked:
            self._answer(self._gather(parked), chores[:CHORES_EACH_CALL])
        else:
            self._resume(chores[0])
        return True

    def _resume(self, task: Task, answer: Answer | None = None) -> None:
        task.begun = True
        task.state = task.strand.resume(answer or (task.state if isinstance(task.state, Answer) else Answer()))
        if isinstance(task.state, Finished):
            self.tasks.remove(task)
        elif isinstance(task.state, Call):
            task.sizes.add(task.size_of(task.state))
            if replayed := task.journal.replay(task.state):
                task.state = replayed
                task.replayed += 1

    def _gather(self, parked: dict[Task, Call]) -> dict[Task, Call]:
        """The call that has waited longest, and those that can ride with it."""
        (leader, call), *others = parked.items()
        most = 1 if leader.setting.quality == "exact" else self._pace.batch_size(leader.size_of(call))
        riders = [(task, other) for task, other in others if most > 1 and stacking.compatible(call, other)]
        return dict([(leader, call), *riders][: min(most, self._pace.group(1 + len(riders)))])

    def _answer(self, group: dict[Task, Call], chores: list[Task]) -> None:
        """Other jobs encode or decode while the call runs, and the group takes its next step before it ends."""
        leader, calls = next(iter(group)), list(group.values())
        size, watch = leader.size_of(calls[0]), Stopwatch(self._device)
        short = self._pace.is_short(size)
        try:
            land = self._model.launch(stacking.stack(calls), short and not leader.alone)
            for task in chores if short else []:
                self._resume(task)
            outputs = stacking.split(land(), calls)
        except Exception as error:  # noqa: BLE001 - the job boundary
            faults.raise_if_fatal(error, self._device)
            if len(group) == 1:
                leader.state = Answer(error=error)
            else:  # they stay parked, and go again in smaller groups until the fault is one job's own
                self._pace.too_many(size, len(group))
                self._note(f"Stacking fewer than {len(group)} jobs of one size, after {type(error).__name__}.")
            return
        watch.stop()
        self._running.append((size, len(group), watch))
        for (task, call), output in zip(group.items(), outputs, strict=True):
            task.journal.record(call, output)
            task.state = Answer(output)
            task.computed += 1
            task.max_batch = max(task.max_batch, len(group))
        self.tasks.sort(key=group.__contains__)
        self._wait(ahead=int(short))
        for task in [] if short else chores:
            self._resume(task)

    def _wait(self, ahead: int) -> None:
        """A cancel or an urgent job must wait for every call that is queued on the GPU, so few may be."""
        while len(self._running) > ahead:
            size, jobs, watch = self._running.pop(0)
            self._pace.observe(size, jobs, watch.seconds())
