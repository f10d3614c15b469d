"""Runs each attempt exactly once: in a Celery task, or without one when Redis is too slow to bring it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from farm.server.bus.sender import Bus

TASK_WAIT_SECONDS = 0.1
"""The longest that an attempt waits for its task. The trip through Redis usually takes a few milliseconds."""
RESEND_SECONDS = 3
NOT_RUNNING = "ignored: this worker has no such attempt waiting for a task"


class _Run:
    """One attempt's work, which the first to call `result` does."""

    def __init__(self, body: Callable[[], str]) -> None:
        self._body = body
        self._first_caller = threading.Lock()
        self.outcome: Future[str] = Future()
        self.has_task = threading.Event()

    def result(self) -> str:
        if self._first_caller.acquire(blocking=False):
            try:
                self.outcome.set_result(self._body())
            except Exception as error:  # noqa: BLE001 - the task boundary: it is raised again below
                self.outcome.set_exception(error)
        return self.outcome.result()


class AttemptTasks:
    """Pairs the attempts that this worker has claimed with the tasks that it sends itself for them."""

    def __init__(self, bus: Bus, worker: str) -> None:
        self._bus = bus
        self._worker = worker
        self._without_task: dict[tuple[str, int], _Run] = {}
        self.redis_is_quick = False
        """Whether a task is worth waiting for. It isn't before Celery has connected, or after one has been late."""

    def start(self, job_id: str, attempt: int, body: Callable[[], str]) -> None:
        run = _Run(body)
        self._without_task[job_id, attempt] = run
        run.outcome.add_done_callback(lambda _: self._without_task.pop((job_id, attempt), None))
        self._bus.attempt_claimed(self._worker, job_id, attempt)
        threading.Thread(target=self._await_task, args=(job_id, attempt, run), daemon=True).start()

    def on_task(self, job_id: str, attempt: int) -> str:
        """Run the attempt, or stay with it until it ends if it has begun already. Any other message runs nothing."""
        self.redis_is_quick = True
        run = self._without_task.pop((job_id, attempt), None)
        if run is None:
            return NOT_RUNNING
        run.has_task.set()
        return run.result()

    def _await_task(self, job_id: str, attempt: int, run: _Run) -> None:
        if self.redis_is_quick:
            if run.has_task.wait(TASK_WAIT_SECONDS):
                return
            self.redis_is_quick = False
        threading.Thread(target=run.result, name=f"{job_id}.{attempt}", daemon=True).start()
        # Celery's tools show the attempt from the moment that a message gets through.
        while not run.has_task.wait(RESEND_SECONDS) and not run.outcome.done():
            self._bus.attempt_claimed(self._worker, job_id, attempt)
