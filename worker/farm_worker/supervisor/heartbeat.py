"""Renews leases, writes progress and reads commands, on a thread that the engine, Redis and S3 can't hold up."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from farm.server.fleet import commands, workers
from farm.server.fleet.commands import Answer, Order
from farm.server.jobs import checkpoints
from farm.server.jobs.checkpoints import Renewal
from farm.server.services import Services, repeat
from farm.spec.admin import Worker
from farm_worker.protocol import Stepped
from farm_worker.supervisor.attempt.attempt import Attempt

BEAT_SECONDS = 0.2
"""The most often that progress is written."""


@dataclass(frozen=True)
class Status:
    worker: Worker
    unfit_versions: dict[str, int]
    busy_seconds: float | None = field(compare=False)


@dataclass(frozen=True)
class Orders:
    pending: list[Order]


class Heartbeat:
    """Each beat is one transaction, however many jobs the worker holds."""

    def __init__(
        self,
        services: Services,
        attempts: Callable[[], Iterable[Attempt]],
        status: Callable[[], Status],
        deliver: Callable[[Orders], None],
    ) -> None:
        self._services, self._attempts, self._status, self._deliver = services, attempts, status, deliver
        self._period = min(1.0, services.settings.lease_seconds / 5)
        self._due = 0.0
        self._written: dict[str, Stepped | None] = {}
        self._reported: Status | None = None
        self._answers: deque[Answer] = deque()
        self._beating = threading.Lock()
        self._wake = threading.Event()
        repeat(self.beat, BEAT_SECONDS, self._wake)

    def recheck(self) -> None:
        """A lease may have been taken away, or a command given."""
        self._due = 0
        self._wake.set()

    def answer(self, answer: Answer) -> None:
        self._answers.append(answer)
        self.recheck()

    def beat(self) -> None:
        with self._beating:
            if everything := time.monotonic() >= self._due:
                self._due = time.monotonic() + self._period
            answers = list(self._answers)  # before the status, which must show what they say is done
            status, latest = self._status(), {attempt: attempt.latest for attempt in self._attempts()}
            due = {a: step for a, step in latest.items() if everything or step is not self._written.get(a.attempt_id)}
            if everything or due or status != self._reported:
                self._write(due, status if everything or status != self._reported else None, answers)
            self._written, self._reported = {attempt.attempt_id: step for attempt, step in latest.items()}, status

    def _write(self, due: dict[Attempt, Stepped | None], status: Status | None, answers: list[Answer]) -> None:
        lease_seconds = self._services.settings.lease_seconds
        renewals = [
            Renewal(a.claim.lease, s.progress, s.metrics) if s else Renewal(a.claim.lease) for a, s in due.items()
        ]
        with self._services.db.begin() as tx:
            if not answers:
                tx.run("SET LOCAL synchronous_commit = off")  # a beat that a crash loses is soon made again
            lost = checkpoints.renew(tx, renewals, lease_seconds) if renewals else []
            for answer in answers:
                commands.answer(tx, answer)
            if status:
                workers.report(tx, status.worker, status.unfit_versions, lease_seconds, status.busy_seconds)
            pending = commands.pending(tx, status.worker.id) if status else []
        for _ in answers:
            self._answers.popleft()
        if pending:
            self._deliver(Orders(pending))
        for attempt in due:
            if attempt.claim.lease in lost:
                attempt.lose()
        self._services.show_alive()
