"""The engine's loop.

A turn is one job's own work, or one denoiser call: replayed, or computed and recorded.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import structlog
import torch

from farm_worker import blame
from farm_worker.calls import stacking
from farm_worker.calls.batch_sizer import CEILING_SECONDS, BatchSizer, Workload
from farm_worker.calls.call import Call
from farm_worker.calls.device import raise_if_fatal
from farm_worker.calls.executor import Executor
from farm_worker.calls.job_thread import Answer, Finished
from farm_worker.calls.stopwatch import Stopwatch
from farm_worker.calls.task import R, Task, next_up

OWN_WORK_PER_CALL = 2
"""How many jobs may encode or decode for each denoiser call of the others."""
OWN_WORK_SHARE = 0.3
"""Once this much of a call on a GPU has passed, no more of them begin. Its jobs need the rest for their next step."""
log = structlog.get_logger()


class _InFlight(NamedTuple):
    workload: Workload
    jobs: int
    stopwatch: Stopwatch


class Loop(Generic[R]):
    """Whatever is done for one job, an error in it is raised in that job's thread, and goes no further."""

    def __init__(
        self,
        device: torch.device,
        sizer: BatchSizer,
        executor: Executor[R],
        note: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.tasks: list[Task[R]] = []
        self.sizer = sizer
        self._device = device
        self._executor = executor
        self._note = note
        self._in_flight: deque[_InFlight] = deque()

    def turn(self) -> bool:
        """Take one turn, and return whether there was anything to do.

        A task that finishes leaves `tasks`.
        """
        tasks = next_up(self.tasks)
        if not tasks:
            return False
        try:
            self._executor.prepare(tasks[0].recipe)
        except Exception as error:  # noqa: BLE001 - the job boundary: its LoRA may be wrong in any way
            self.interrupt(tasks[0], error)
            return True

        for task in tasks:
            if task.begun and isinstance(task.state, Answer):
                self._resume(task)
                return True
        calling = {task: task.state for task in tasks if isinstance(task.state, Call)}
        working = sorted((task for task in tasks if task.has_own_work), key=lambda task: task.arrival)
        if calling:
            self._answer(calling, working[:OWN_WORK_PER_CALL])
        else:
            self._resume(working[0])
        return True

    def interrupt(self, task: Task[R], error: BaseException) -> None:
        """Raise an error in a job's thread, wherever that waits."""
        if task in self.tasks:
            task.state = Answer(error=error)
            self._resume(task)

    def _resume(self, task: Task[R]) -> None:
        task.begun = True
        task.state = task.thread.resume(task.state if isinstance(task.state, Answer) else Answer())
        if isinstance(task.state, Finished):
            self.tasks.remove(task)
        elif isinstance(task.state, Call):
            self._replay(task, task.state)

    def _replay(self, task: Task[R], call: Call) -> None:
        """Answer a call from the job's journal, if it is there."""
        try:
            task.workloads.add(task.workload_of(call))
            answer = task.journal.replay(call)
        except Exception as error:  # noqa: BLE001 - the job boundary
            task.state = Answer(error=error)
            return
        if answer:
            task.state = answer
            task.replayed += 1

    def _answer(self, calling: dict[Task[R], Call], working: Sequence[Task[R]]) -> None:
        """Compute the call that has waited longest, with those that can be stacked on it."""
        leader, call = next(iter(calling.items()))
        batch = {leader: call}
        try:
            batch = self._gather(calling)
            self._compute(batch, working)
        except Exception as error:  # noqa: BLE001 - the job boundary
            raise_if_fatal(error, self._device)
            if len(batch) == 1:
                leader.state = Answer(error=error)
                return
            out_of_memory = blame.is_out_of_memory(error)
            log.info("batch_failed", jobs=len(batch), cause=blame.describe(error))
        else:
            return
        # Outside the handler, where the error no longer holds the batch's tensors.
        self._compute_one_by_one(batch, out_of_memory=out_of_memory)

    def _gather(self, calling: dict[Task[R], Call]) -> dict[Task[R], Call]:
        (leader, leading_call), *others = calling.items()
        batch = [(leader, leading_call)]
        most = self.sizer.batch_size(leader.workload_of(leading_call)) if leader.stacks else 1
        for task, call in others:
            if len(batch) < most and task.stacks and stacking.compatible(leading_call, call):
                batch.append((task, call))
        return dict(batch[: self.sizer.round_down(len(batch))])

    def _compute_one_by_one(self, batch: dict[Task[R], Call], *, out_of_memory: bool) -> None:
        """Find out why a stacked call failed.

        If one of its calls fails alone too, the fault was that job's.
        """
        for task, call in batch.items():
            self._answer({task: call}, working=[])
        if any(isinstance(task.state, Answer) and task.state.error for task in batch):
            return
        if out_of_memory:
            leader, call = next(iter(batch.items()))
            self.sizer.set_ceiling(leader.workload_of(call), len(batch) // 2)
            self._note(f"{len(batch)} stacked jobs ran out of memory. Fewer are stacked for {CEILING_SECONDS} s.")
            return
        for task in batch:
            task.failed_in_batch = True

    def _compute(self, batch: dict[Task[R], Call], working: Sequence[Task[R]]) -> None:
        """Run a batch as one call, and give the `working` jobs a turn.

        Those encode or decode while a short call runs, and its own jobs take their next step before it ends.
        """
        leader = next(iter(batch))
        calls = list(batch.values())
        workload = leader.workload_of(calls[0])
        short = self.sizer.is_short(workload)

        stopwatch = Stopwatch(self._device)
        executor = leader.executor if leader.executor and len(batch) == 1 else self._executor
        launched = executor.launch(stacking.stack(calls), replayable=short and not leader.alone)
        if short and working:
            self._work_beside_call(working, self.sizer.expected_seconds(workload, len(batch)))
        outputs = stacking.split(launched.output(), calls)
        stopwatch.stop()
        if not launched.helped:
            self._in_flight.append(_InFlight(workload, len(batch), stopwatch))

        for (task, call), output in zip(batch.items(), outputs, strict=True):
            task.state = self._record(task, call, output)
            task.count_computed(launched, len(batch))
        self.tasks.sort(key=lambda task: task in batch)  # they go to the back of the line
        self._wait_for_device(calls_ahead=1 if short else 0)
        if not short:
            self._resume_all(working)

    def _work_beside_call(self, working: Sequence[Task[R]], call_seconds: float) -> None:
        """Give the first of the jobs a turn, and the others too if the GPU wouldn't idle for them."""
        self._wait_for_device(calls_ahead=0)  # now the call begins; a job's own work would wait for that anyway
        deadline = time.monotonic() + OWN_WORK_SHARE * call_seconds
        for task in working:
            self._resume(task)
            if self._device.type == "cuda" and time.monotonic() > deadline:
                return

    def _resume_all(self, tasks: Sequence[Task[R]]) -> None:
        for task in tasks:
            self._resume(task)

    def _record(self, task: Task[R], call: Call, output: Any) -> Answer:
        try:
            task.journal.record(call, output)
        except Exception as error:  # noqa: BLE001 - the job boundary
            return Answer(error=error)
        return Answer(output)

    def _wait_for_device(self, calls_ahead: int) -> None:
        """Keep few calls queued on the GPU, since a cancel or an urgent job must wait for them all."""
        while len(self._in_flight) > calls_ahead:
            workload, jobs, stopwatch = self._in_flight.popleft()
            self.sizer.observe(workload, jobs, stopwatch.seconds())
