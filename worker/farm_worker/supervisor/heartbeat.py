"""Renews leases, writes progress and reads commands, on a thread that the engine, Redis and S3 can't hold up."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from farm.server.fleet import commands, workers
from farm.server.fleet.commands import Answer, Order
from farm.server.jobs.renewals import Renewal, renew
from farm.server.services import Services, repeat
from farm_worker.protocol import Stepped
from farm_worker.supervisor.attempt import phases
from farm_worker.supervisor.attempt.attempt import Attempt
from farm_worker.supervisor.status import Status

BEAT_SECONDS = 0.2
"""The most often that progress is written."""


@dataclass(frozen=True)
class Orders:
    """The admins' commands to this worker that have no answer yet."""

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
        self._services = services
        self._attempts = attempts
        self._status = status
        self._deliver = deliver
        self._period = min(1.0, services.settings.lease_seconds / 5)
        self._full_beat_at = 0.0
        self._written_reports: dict[str, Stepped | None] = {}
        self._written_status: Status | None = None
        self._answers: deque[Answer] = deque()
        self._beating = threading.Lock()
        self._wake = threading.Event()
        repeat(self.beat, BEAT_SECONDS, self._wake)

    def recheck(self) -> None:
        """A lease may have been taken away, or a command given."""
        self._full_beat_at = 0
        self._wake.set()

    def answer(self, answer: Answer) -> None:
        self._answers.append(answer)
        self.recheck()

    def beat(self) -> None:
        """A full beat writes everything. Those between write only what has changed."""
        with self._beating:
            is_full = time.monotonic() >= self._full_beat_at
            if is_full:
                self._full_beat_at = time.monotonic() + self._period
            answers = list(self._answers)  # before the status, which must show what they say is done
            status = self._status()
            reports = {attempt: attempt.latest for attempt in self._attempts()}
            to_renew = {
                attempt: report
                for attempt, report in reports.items()
                if is_full or report is not self._written_reports.get(attempt.attempt_id)
            }
            if is_full or status != self._written_status:
                self._write(to_renew, status, answers)
            elif to_renew:
                self._write(to_renew, status=None, answers=answers)
            self._written_reports = {attempt.attempt_id: report for attempt, report in reports.items()}
            self._written_status = status

    def _write(self, reports: Mapping[Attempt, Stepped | None], status: Status | None, answers: list[Answer]) -> None:
        lease_seconds = self._services.settings.lease_seconds
        renewals = [_renewal(attempt, report) for attempt, report in reports.items()]
        pending = []
        with self._services.db.begin() as tx:
            if not answers:
                tx.run("SET LOCAL synchronous_commit = off")  # a beat that a crash loses is soon made again
            lost = renew(tx, renewals, lease_seconds) if renewals else []
            phases.write_changes(tx, (attempt.phases for attempt in reports))
            for answer in answers:
                commands.answer(tx, answer)
            if status:
                worker = status.worker
                workers.report(tx, worker, status.hopeless_versions, lease_seconds, status.busy_seconds, status.turn)
                pending = commands.pending(tx, worker.id)
        for _ in answers:
            self._answers.popleft()
        if pending:
            self._deliver(Orders(pending))
        for attempt in reports:
            if attempt.claim.lease in lost:
                attempt.lose()
        self._services.show_alive()


def _renewal(attempt: Attempt, report: Stepped | None) -> Renewal:
    if report is None:
        return Renewal(attempt.claim.lease)
    return Renewal(attempt.claim.lease, report.progress, report.metrics)
