"""Tells the supervisor how a job is getting on: at each change of stage, and a few times a second between."""

import time
from collections.abc import Callable

import structlog
import torch

from farm.spec.job import Metrics, Stage
from farm.spec.plan import Plan
from farm_worker.calls.device import peak_bytes, wait_for_stream
from farm_worker.calls.loop import Loop
from farm_worker.calls.steps import Steps
from farm_worker.calls.task import Task
from farm_worker.engine.render.progress import ProgressTracker
from farm_worker.protocol import Report, Start, Stepped
from farm_worker.speed.recipe import Recipe

REPORT_SECONDS = 0.1
log = structlog.get_logger()


class Reporter:
    def __init__(
        self,
        start: Start,
        plan: Plan,
        task: Task[Recipe],
        loop: Loop[Recipe],
        device: torch.device,
        send: Callable[[Report], None],
    ) -> None:
        self._attempt_id = start.attempt_id
        self._task = task
        self._loop = loop
        self._device = device
        self._send = send
        self._tracker = ProgressTracker(plan, start.part, start.finished)
        self._cached_calls = 0
        self._replayed_calls = 0
        self._gpus = 1
        self._peak_mb = 0
        self._reported_at = 0.0
        self._reported_batch_size = 0

    def begin(self) -> None:
        self._tracker.begin()

    def enter(self, stage: Stage | None) -> None:
        self._tracker.enter(stage)
        self.report()

    def finish_window(self) -> None:
        self._tracker.finish_window()

    def new_steps(self) -> Steps:
        return Steps(self._begin_pass, self._advance)

    def count_cached_call(self) -> None:
        self._cached_calls += 1

    def report(self) -> None:
        self._peak_mb = max(self._peak_mb, peak_bytes(self._device) // 2**20)
        self._send_progress(self._batch_size())

    def _begin_pass(self, steps: int) -> None:
        self._tracker.begin_pass(steps)
        self.enter("denoising")
        if not self._task.workloads:
            log.info("denoising", job=self._attempt_id.rpartition("-")[0])

    def _advance(self, steps: int) -> None:
        if self._task.help.gpus != self._gpus:
            self._gpus = self._task.help.gpus
            self._tracker.forget_step_times()
        self._tracker.advance(steps, replayed=self._task.replayed > self._replayed_calls)
        self._replayed_calls = self._task.replayed
        if self._tracker.has_denoised_window:
            # A job that has the GPU to itself loses nothing by waiting for it, and its stages are
            # timed truly.
            if len(self._loop.tasks) == 1:
                wait_for_stream(self._device)
            self.enter("decoding")
            return
        batch_size = self._batch_size()
        if batch_size != self._reported_batch_size or time.monotonic() - self._reported_at >= REPORT_SECONDS:
            self._send_progress(batch_size)

    def _batch_size(self) -> int:
        sizer = self._loop.sizer
        timed = [workload for workload in self._task.workloads if sizer.has_timed(workload)]
        return min(map(sizer.batch_size, timed), default=0)

    def _send_progress(self, batch_size: int) -> None:
        task = self._task
        metrics = Metrics(
            stage_seconds={stage: round(seconds, 3) for stage, seconds in self._tracker.stage_seconds.items()},
            peak_memory_mb=self._peak_mb,
            computed_calls=task.computed,
            replayed_calls=task.replayed,
            cached_calls=self._cached_calls,
            max_batch=task.max_batch,
            max_gpus=task.help.max_gpus,
            helpers=list(task.help.helpers),
            helper_seconds=round(task.help.seconds, 4),
            saved_seconds=round(task.help.saved_seconds, 4),
            compiled=task.compiled,
            approximation=task.approximation.report() if task.recipe.approximates else None,
        )
        self._send(Stepped(self._attempt_id, self._tracker.progress(), metrics, batch_size, task.recipe.sharing))
        self._reported_at = time.monotonic()
        self._reported_batch_size = batch_size
