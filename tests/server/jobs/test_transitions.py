"""Any order of events, on real Postgres, against a model of what each job's state must be."""

from collections import Counter
from contextlib import suppress

import psycopg
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    invariant,
    multiple,
    precondition,
    rule,
    run_state_machine_as_test,
)

from farm.server.db.schema import CLAIMABLE
from farm.server.jobs import checkpoints, records, renewals, retry, split, submit, transitions
from farm.server.jobs.artifacts import Artifact
from farm.server.jobs.submit import Intake
from farm.server.outbound.policy import Policy
from farm.server.queue import queue_counts
from farm.server.storage import ledger
from farm.spec.errors import Conflict, InvalidRequest, LeaseLost
from farm.spec.job import FINAL, Failure, Metrics, Progress
from farm.spec.request import JobRequest
from tests.support.fake_worker import FACTS, FakeWorker

CAUSE = Failure(code="test", message="Something went wrong.")
WEBHOOK = {"url": "http://127.0.0.1:9/"}
LAPSE = """
WITH part AS (UPDATE parts SET lease_until = '2000-01-01' WHERE (job_id, attempt) = (%(job_id)s, %(attempt)s))
UPDATE jobs SET lease_until = '2000-01-01'
WHERE id = %(job_id)s AND status = 'running' AND (held_parts > 0 OR attempt = %(attempt)s) RETURNING id"""


def machine_for(site):
    fake_worker = FakeWorker(site)

    class Jobs(RuleBasedStateMachine):
        jobs = Bundle("jobs")
        leases = Bundle("leases")

        def __init__(self):
            super().__init__()
            fake_worker.do(lambda tx: tx.run("DELETE FROM deliveries; DELETE FROM jobs; DELETE FROM usage"))
            self.status = {}
            self.live = set()
            self.outputs = {}
            self.parts_left = {}
            """By job. A job of one part has only None."""
            self.begun = set()
            self.weights = {}
            self.cost = Counter()
            """The GPU-seconds that each lease has reported."""
            self.priority = {}
            self.fraction = {}
            self.objects = 0
            self.source = {}
            self.successor = {}

        def actual(self):
            return site.sql("SELECT *, ARRAY(SELECT p::text FROM parts p WHERE job_id = id) FROM jobs ORDER BY seq")

        def leases_of(self, job):
            return {lease for lease in self.live if lease.job_id == job}

        def waiting_parts(self, job):
            if self.status[job] in FINAL or self.is_blocked(job):
                return []
            held = {lease.part for lease in self.leases_of(job)}
            return [part for part in self.parts_left[job] if part not in held]

        def give_back(self, lease, *, may_fail=False):
            self.live.discard(lease)
            job = lease.job_id
            self.move(job, "running" if self.leases_of(job) else "queued", "failed" if may_fail else None)

        def move(self, job, *allowed):
            self.status[job] = site.sql("SELECT status FROM jobs WHERE id = %(id)s", id=job)[0]["status"]
            assert self.status[job] in allowed
            if self.status[job] != "running":
                self.live -= self.leases_of(job)
            for stage, source in self.source.items():
                if source == job and self.status[job] in ("failed", "canceled") and self.status[stage] == "queued":
                    self.move(stage, "failed")

        def is_blocked(self, job):
            return job in self.source and self.status[self.source[job]] != "succeeded"

        def add(self, job, priority, source, outputs=1):
            self.status[job] = "queued"
            self.outputs[job] = outputs
            self.parts_left[job] = list(range(outputs)) if outputs > 1 else [None]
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
                assert lease not in self.live
                assert self.actual() == before
                return False
            assert lease in self.live
            return True

        def artifact(self, lease, role, part=0):
            self.objects += 1
            key = f"{lease.job_id}/{self.objects}"
            fake_worker.do(ledger.record, key, lease.job_id, lease.attempt)
            return Artifact(role, part, key, FACTS)

        @rule(target=jobs, priority=st.integers(-1, 1), n=st.integers(1, 3))
        def submit(self, priority, n):
            return self.add(fake_worker.submit(priority=priority, n=n, webhook=WEBHOOK), priority, None, n)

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

        @rule(target=leases, workers=st.lists(st.sampled_from("ab"), min_size=1, max_size=3))
        def claim(self, workers):
            site.sql(f"UPDATE jobs SET not_before = now() WHERE {CLAIMABLE} RETURNING id")
            leases = []
            for worker in workers:
                waiting = [job for job in self.status if self.waiting_parts(job)]
                lease = fake_worker.claim(worker=worker)
                assert (lease and lease.job_id) == max(waiting, key=self.priority.get, default=None)
                if lease:
                    assert lease.part == self.waiting_parts(lease.job_id)[0]
                    self.status[lease.job_id] = "running"
                    self.live.add(lease)
                    leases.append(lease)
            return multiple(*leases)

        @rule(lease=leases, weights=st.sampled_from(["old", "new"]))
        def begin(self, lease, weights):
            job = lease.job_id
            request = JobRequest(**site.sql("SELECT request FROM jobs WHERE id = %(id)s", id=job)[0]["request"])
            if not self.fenced(checkpoints.begin, lease, request, weights, 1 / self.outputs[job]):
                return
            others_began = any((job, part) in self.begun for part in range(self.outputs[job]) if part != lease.part)
            if lease.part is not None and others_began and self.weights[job] != weights:
                self.parts_left[job] = [None]
                self.move(job, "queued")
            self.weights[job] = weights
            self.begun.add((job, lease.part))

        @rule(lease=leases, fraction=st.floats(0, 0.99))
        def renew(self, lease, fraction):
            before = self.actual()
            metrics = Metrics(gpu_seconds=self.cost[lease] + 1)
            lost = fake_worker.do(renewals.renew, [renewals.Renewal(lease, Progress(fraction=fraction), metrics)], 60)
            assert lost == ([] if lease in self.live else [lease])
            assert (self.actual() == before) == bool(lost)
            if not lost:
                self.cost[lease] += 1

        @rule(lease=leases, calls=st.integers(1, 5))
        def journal(self, lease, calls):
            self.fenced(checkpoints.commit_chunk, lease, self.artifact(lease, "journal"), calls)

        @rule(lease=leases, part=st.integers(0, 1))
        def segment(self, lease, part):
            self.fenced(checkpoints.commit_segment, lease, [self.artifact(lease, "stream", part)])

        @rule(lease=leases, publishes=st.booleans())
        def finish(self, lease, publishes):
            job = lease.job_id
            metrics = Metrics(gpu_seconds=self.cost[lease])
            if lease.part is not None:
                if not self.fenced(split.finish_part, lease, metrics):
                    return
                if self.parts_left[job] != [lease.part]:
                    self.parts_left[job].remove(lease.part)
                    self.give_back(lease)
                    return
            if publishes and self.fenced(transitions.succeed, lease, [self.artifact(lease, "output")], metrics):
                self.move(job, "succeeded")

        @rule(lease=leases, part=st.integers(0, 2))
        def find_a_finished_part_damaged(self, lease, part):
            left = self.parts_left[lease.job_id]
            is_finished = lease.part is not None and part < self.outputs[lease.job_id] and part not in left
            if is_finished and self.fenced(checkpoints.rewind, lease, range(part, part + 1), part):
                self.parts_left[lease.job_id] = sorted([*left, part])

        @rule(lease=leases)
        def fail(self, lease):
            if self.fenced(transitions.fail, lease, CAUSE):
                self.move(lease.job_id, "failed")

        @rule(
            lease=leases, how=st.sampled_from(["crashed", "errored", "out_of_memory", "released"]), shared=st.booleans()
        )
        def set_back(self, lease, how, shared):
            if self.fenced(transitions.set_back, lease, how, CAUSE, shared=shared):
                self.give_back(lease, may_fail=how != "released")

        @rule(lease=leases)
        def expire(self, lease):
            site.sql(LAPSE, **vars(lease))
            expired = [row.id for row in fake_worker.do(transitions.expire_leases, 0)]
            assert expired == ([lease.job_id] if lease in self.live else [])
            if expired:
                self.give_back(lease)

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
                self.weights[new] = self.weights.get(job)
                return self.add(new, self.priority[job], source, self.outputs[job])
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
                assert row["open"] == len(self.leases_of(row["id"]))
                assert bool(row["open"]) == (row["status"] == "running")
                assert row["fraction"] >= self.fraction.get(row["id"], 0)
                self.fraction[row["id"]] = row["fraction"]
                if row["id"] in self.source and not final:
                    assert ("input" in row["roles"]) != self.is_blocked(row["id"])

        @invariant()
        def every_gpu_second_is_counted_once(self):
            for job, record in fake_worker.do(records.by_id, self.status).items():
                assert record.gpu_seconds == sum(cost for lease, cost in self.cost.items() if lease.job_id == job)
            (charged,) = site.sql("SELECT coalesce(sum(gpu_seconds), 0) AS seconds FROM usage")
            assert charged["seconds"] == sum(cost for lease, cost in self.cost.items() if lease not in self.live)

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
    run_state_machine_as_test(machine_for(site), settings=settings(max_examples=70, stateful_step_count=40))


def parts_machine_for(site):
    """One split job that nothing ends early, so that its parts get far."""

    class Parts(machine_for(site)):
        submit = submit_a_stage = reprioritise = fold = journal = fail = cancel = run_out_of_time = retry = None

        @initialize(n=st.integers(2, 3))
        def submit_one(self, n):
            self.add(FakeWorker(site).submit(n=n, webhook=WEBHOOK), 0, None, n)

        @precondition(lambda self: self.live)
        @rule(choice=st.integers(0, 2), publishes=st.booleans())
        def finish_a_live_part(self, choice, publishes):
            self.finish(self.a_live_lease(choice), publishes)

        @precondition(lambda self: self.live)
        @rule(choice=st.integers(0, 2), part=st.integers(0, 2))
        def find_damage_while_live(self, choice, part):
            self.find_a_finished_part_damaged(self.a_live_lease(choice), part)

        def a_live_lease(self, choice):
            return sorted(self.live, key=lambda lease: lease.attempt)[choice % len(self.live)]

    return Parts


def test_every_order_of_a_jobs_parts_keeps_the_promises(site):
    run_state_machine_as_test(parts_machine_for(site), settings=settings(max_examples=20, stateful_step_count=40))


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
