"""The keeper's rounds: lapsed leases, deadlines, jobs that no worker can run, stages, batches, and tidying."""

import time

import structlog

from farm.server.db.statistics import analyze_grown_tables
from farm.server.fleet import commands, invites, usage, workers
from farm.server.jobs import batches, budgets, endings, erasure, outbox, removal, transitions
from farm.server.queue import queue_counts, timings
from farm.server.services import Services
from farm.server.storage import files, ledger

log = structlog.get_logger()


class Sweeps:
    """Each method is one round. It returns True if more may be waiting, and is then called again at once."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._last_contact = time.monotonic()
        self._grace_until = 0.0

    def leases(self) -> bool:
        lease = self._services.settings.lease_seconds
        with self._services.db.begin() as tx:
            now = time.monotonic()
            # If this keeper couldn't reach Postgres, perhaps the workers couldn't either: give them a period to renew.
            if now - self._last_contact > max(1.5, lease / 2):
                self._grace_until = now + lease
            self._last_contact = now
            expired = transitions.expire_leases(tx, lease) if now >= self._grace_until else []
        self._services.show_alive()
        for job in expired:
            log.warning("lease_expired", job=job.id, attempt=job.attempt, request_id=job.request_id)
            self._services.bus.job_queued(job.model, job.id)
        return len(expired) == transitions.SWEEP_ROWS

    def hopeless_jobs(self) -> bool:
        with self._services.db.begin() as tx:
            failed = transitions.fail_overdue(tx)
            for unservable in workers.unservable(tx):
                failed += transitions.fail_unservable(tx, unservable.model, unservable.cause)
        for job in failed:
            log.warning("job_given_up", job=job.id, request_id=job.request_id)
        if failed:
            self._services.bus.recheck_leases()
            self._services.bus.webhooks_due()
        return len(failed) >= transitions.SWEEP_ROWS

    def budgets(self) -> bool:
        with self._services.db.begin() as tx:
            stopped = budgets.stop_overruns(tx)
        for job in stopped:
            log.warning("job_over_budget", job=job.id, request_id=job.request_id)
        if stopped:
            self._services.bus.recheck_leases()
            self._services.bus.webhooks_due()
        return bool(stopped)

    def erasures(self) -> None:
        with self._services.db.read() as tx:
            account_ids = erasure.pending(tx)
        for account_id in account_ids:
            erasure.work_on(self._services.db, account_id)

    def stages(self) -> bool:
        with self._services.db.begin() as tx:
            moved = transitions.advance_stages(tx)
        self._services.bus.jobs_queued((job.model, job.id) for job in moved)
        return bool(moved)

    def batches(self) -> bool:
        with self._services.db.begin() as tx:
            announced = batches.announce_finished(tx)
        if announced:
            self._services.bus.webhooks_due()
        return bool(announced)

    def counters(self) -> None:
        with self._services.db.begin() as tx:
            queue_counts.fold(tx)
            usage.fold(tx)
            endings.fold(tx)

    def retention(self) -> bool:
        with self._services.db.begin() as tx:
            more_files = files.delete_expired(tx)
            outbox.tidy(tx)
            commands.tidy(tx)
            workers.forget_departed(tx)
            more_jobs = removal.delete_expired(tx)
        return more_files or more_jobs

    def timings(self) -> None:
        with self._services.db.begin() as tx:
            timings.forget_unused(tx)

    def statistics(self) -> None:
        analyze_grown_tables(self._services.db)

    def invites(self) -> None:
        invites.maintain(self._services)

    def objects(self) -> bool:
        return ledger.sweep(self._services.db, self._services.bucket)
