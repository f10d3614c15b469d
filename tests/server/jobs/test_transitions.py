"""Any order of events, on real Postgres, against a model of what each job's state must be."""

from collections import Counter
from contextlib import suppress

import psycopg
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, multiple, rule, run_state_machine_as_test

from farm.server.db.schema import READY
from farm.server.jobs import checkpoints, renewals, retry, submit, transitions
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.submit import Intake
from farm.server.outbound.policy import Policy
from farm.server.queue import queue_counts
from farm.server.storage import ledger
from farm.spec.errors import Conflict, InvalidRequest, LeaseLost
from farm.spec.job import FINAL, Failure, Metrics, Progress
from tests.support.fake_worker import FACTS, FakeWorker

CAUSE = Failure(code="test", message="Something went wrong.")
WEBHOOK = {"url": "http://127.0.0.1:9/"}


def machine_for(site):
    fake_worker = FakeWorker(site)

    class Jobs(RuleBasedStateMachine):
        jobs = Bundle("jobs")
        leases = Bundle("leases")

        def __init__(self):
            super().__init__()
            fake_worker.do(lambda tx: tx.run("DELETE FROM deliveries; DELETE FROM jobs"))
            self.status = {}
            self.holder = {}
            self.priority = {}
            self.fraction = {}
            self.objects = 0
            self.source = {}
            self.successor = {}

        def actual(self):
            return {row["id"]: row for row in site.sql("SELECT * FROM jobs")}

        def move(self, job, *allowed):
            self.holder.pop(job, None)
            self.status[job] = self.actual()[job]["status"]
            assert self.status[job] in allowed
            for stage, source in self.source.items():
                if source == job and self.status[job] in ("failed", "canceled") and self.status[stage] == "queued":
                    self.move(stage, "failed")

        def is_blocked(self, job):
            return job in self.source and self.status[self.source[job]] != "succeeded"

        def add(self, job, priority, source):
            self.status[job] = "queued"
            self.priority[job] = priority
            if source:
                self.source[job] = source
            return job

        def fenced(self, change, lease, *args, **kwargs):
            """Returns whether it went through, which it must do exactly when the lease is the live one."""
            before = self.actual()
            try:
                fake_worker.do(change, lease, *args, **kwargs)
            except LeaseLost:
                assert self.holder.get(lease.job_id) != lease
                assert self.actual() == before
                return False
            assert self.holder[lease.job_id] == lease
            return True

        def artifact(self, lease, role, part=0):
            self.objects += 1
            key = f"{lease.job_id}/{self.objects}"
            fake_worker.do(ledger.record, key, lease.job_id, lease.attempt)
            return Artifact(role, part, key, FACTS)

        @rule(target=jobs, priority=st.integers(-1, 1))
        def submit(self, priority):
            return self.add(fake_worker.submit(priority=priority, webhook=WEBHOOK), priority, None)

        @rule(target=jobs, source=jobs)
        def submit_a_stage(self, source):
            with suppress(InvalidRequest):
                return self.add(fake_worker.submit(inputs={"video": source}, webhook=WEBHOOK), 0, source)
            assert self.status[source] in ("failed", "canceled")
            return multiple()

        @rule(job=jobs, priority=st.integers(-1, 1))
        def reprioritise(self, job, priority):
            with suppress(Conflict):
                fake_worker.do(submit.reprioritise, fake_worker.caller, job, priority)
                self.priority[job] = priority
            assert self.priority[job] == priority or self.status[job] != "queued"

        @rule()
        def fold(self):
            fake_worker.do(queue_counts.fold)

        @rule(target=leases)
        def claim(self):
            site.sql(f"UPDATE jobs SET not_before = now() WHERE {READY} RETURNING id")
            queued = [job for job, status in self.status.items() if status == "queued" and not self.is_blocked(job)]
            lease = fake_worker.claim()
            assert (lease and lease.job_id) == max(queued, key=self.priority.get, default=None)
            if lease is None:
                return multiple()
            self.status[lease.job_id] = "running"
            self.holder[lease.job_id] = lease
            return lease

        @rule(lease=leases, fraction=st.floats(0, 0.99))
        def renew(self, lease, fraction):
            before = self.actual()
            lost = fake_worker.do(renewals.renew, [renewals.Renewal(lease, Progress(fraction=fraction))], 60)
            is_live = self.holder.get(lease.job_id) == lease
            assert lost == ([] if is_live else [lease])
            assert (self.actual() == before) == bool(lost)

        @rule(lease=leases, calls=st.integers(1, 5))
        def journal(self, lease, calls):
            self.fenced(checkpoints.commit_chunk, lease, self.artifact(lease, "journal"), calls)

        @rule(lease=leases, part=st.integers(0, 1))
        def segment(self, lease, part):
            self.fenced(checkpoints.commit_segment, lease, [self.artifact(lease, "stream", part)])

        @rule(lease=leases)
        def succeed(self, lease):
            if self.fenced(transitions.succeed, lease, [self.artifact(lease, "output")], Metrics()):
                self.move(lease.job_id, "succeeded")

        @rule(lease=leases)
        def fail(self, lease):
            if self.fenced(transitions.fail, lease, CAUSE):
                self.move(lease.job_id, "failed")

        @rule(
            lease=leases, how=st.sampled_from(["crashed", "errored", "out_of_memory", "released"]), shared=st.booleans()
        )
        def set_back(self, lease, how, shared):
            if self.fenced(transitions.set_back, lease, how, CAUSE, shared=shared):
                self.move(lease.job_id, "queued", "queued" if how == "released" else "failed")

        @rule(job=jobs)
        def expire(self, job):
            site.sql(
                "UPDATE jobs SET lease_until = '2000-01-01' WHERE id = %(id)s AND status = 'running' RETURNING id",
                id=job,
            )
            expired = [row.id for row in fake_worker.do(transitions.expire_leases, 0)]
            assert expired == ([job] if job in self.holder else [])
            if job in self.holder:
                self.move(job, "queued")

        @rule(job=jobs)
        def cancel(self, job):
            fake_worker.do(transitions.cancel, fake_worker.caller.account_id, job)
            self.move(job, self.status[job] if self.status[job] in FINAL else "canceled")

        @rule(job=jobs)
        def run_out_of_time(self, job):
            site.sql("UPDATE jobs SET deadline_at = '2000-01-01' WHERE id = %(id)s RETURNING id", id=job)
            fake_worker.do(transitions.fail_overdue)
            self.move(job, self.status[job] if self.status[job] in FINAL else "failed")

        @rule(target=jobs, job=jobs)
        def retry(self, job):
            source = self.source.get(job)
            while self.is_blocked(job) and source in self.successor:
                source = self.successor[source]
            with suppress(Conflict, InvalidRequest):
                intake = Intake(Policy(["127.0.0.1"]), None, None)
                new = fake_worker.do(retry.job, intake, fake_worker.caller, job)[0].id
                assert self.status[job] in ("failed", "canceled")
                self.successor[job] = new
                return self.add(new, self.priority[job], source)
            assert self.status[job] not in ("failed", "canceled") or self.status[source] in ("failed", "canceled")
            return multiple()

        @invariant()
        def each_job_has_one_state_one_result_and_one_final_event(self):
            rows = site.sql(
                """SELECT id, status, coalesce((progress->>'fraction')::float, 0) AS fraction,
                   ARRAY(SELECT type FROM deliveries WHERE job_id = j.id) AS events,
                   ARRAY(SELECT role FROM artifacts WHERE job_id = j.id) AS roles,
                   (SELECT count(*) FROM attempts WHERE job_id = j.id AND outcome IS NULL) AS open FROM jobs j"""
            )
            assert {row["id"]: row["status"] for row in rows} == self.status
            for row in rows:
                final = row["status"] in FINAL
                assert row["events"] == ([f"job.{row['status']}"] if final else [])
                assert row["roles"].count("output") == (row["status"] == "succeeded")
                assert not (final and "journal" in row["roles"])
                assert row["open"] == (row["status"] == "running")
                assert row["fraction"] >= self.fraction.get(row["id"], 0)
                self.fraction[row["id"]] = row["fraction"]
                if row["id"] in self.source and not final:
                    assert ("input" in row["roles"]) != self.is_blocked(row["id"])

        @invariant()
        def the_tallies_are_the_queue(self):
            rows = site.sql("SELECT priority, sum(queued) AS queued, sum(blocked) AS blocked FROM tallies GROUP BY 1")
            counted = {
                (row["priority"], kind == "blocked"): row[kind] for row in rows for kind in ("queued", "blocked")
            }
            queued = [job for job, status in self.status.items() if status == "queued"]
            assert Counter(counted) == Counter((self.priority[job], self.is_blocked(job)) for job in queued)

    return Jobs


def test_every_order_of_events_keeps_the_promises(site):
    run_state_machine_as_test(machine_for(site), settings=settings(max_examples=100, stateful_step_count=40))


def test_the_database_itself_refuses_to_reopen_a_job(api_only):
    fake_worker = FakeWorker(api_only)
    fake_worker.submit()
    fake_worker.finish()
    with pytest.raises(psycopg.errors.RaiseException, match="final"):
        api_only.sql("UPDATE jobs SET status = 'queued', finished_at = NULL RETURNING id")


def test_leases_get_a_period_to_renew_after_postgres_starts(api_only):
    fake_worker = FakeWorker(api_only)
    fake_worker.submit()
    fake_worker.claim(lease_seconds=0)
    assert fake_worker.do(transitions.expire_leases, 86400) == []
    assert len(fake_worker.do(transitions.expire_leases, 0)) == 1
