"""A split job in the queue: who may take its parts, what their setbacks cost, and what users see of it."""

import psycopg
import pytest

from farm.server.db.schema import READY
from farm.server.jobs import checkpoints, renewals, snapshots, split, transitions
from farm.server.jobs.lease import Lease
from farm.server.jobs.renewals import Renewal
from farm.server.queue import autoscaling, lanes
from farm.spec.job import Failure, Metrics, Progress
from farm.spec.request import JobRequest
from tests.support.fake_worker import FakeWorker

CAUSE = Failure(code="render_failed", message="Something went wrong.")


@pytest.fixture
def fake(api_only):
    return FakeWorker(api_only)


def begin(fake, worker, share):
    lease = fake.claim(worker=worker)
    request = JobRequest(**fake.do(lambda tx: tx.one(dict, "SELECT request FROM jobs"))["request"])
    fake.do(checkpoints.begin, lease, request, "weights", share)
    return lease


def report(fake, lease, step, eta_seconds, gpu_seconds=1):
    progress = Progress(fraction=step / 10, stage="denoising", step=step, total_steps=10, eta_seconds=eta_seconds)
    assert fake.do(renewals.renew, [Renewal(lease, progress, Metrics(gpu_seconds=gpu_seconds))], 60) == []


def test_parts_on_two_workers_show_as_one_job(api_only, fake):
    job_id = fake.submit(n=4)
    first = begin(fake, "a", share=0.25)
    second = begin(fake, "b", share=0.25)
    report(fake, first, step=5, eta_seconds=5, gpu_seconds=5)
    report(fake, second, step=3, eta_seconds=7, gpu_seconds=3)

    job = api_only.client.get(job_id)
    assert job.progress == Progress(fraction=0.2, stage="denoising", step=8, total_steps=40, eta_seconds=17)
    assert (job.status, job.queue_position, job.gpu_seconds, job.metrics.max_gpus) == ("running", None, 8, 2)
    assert [(attempt.worker, attempt.part) for attempt in job.attempts] == [("a", 0), ("b", 1)]
    assert api_only.client.get(job_id).id == fake.claim().job_id, "its other parts should be in the queue"


@pytest.mark.parametrize("began_whole", [False, True])
def test_only_the_attempt_that_published_the_job_is_listed_as_having_succeeded(api_only, fake, began_whole):
    job_id = fake.submit(n=3)
    if began_whole:
        fake.do(transitions.start, [job_id], "older", 60)
        fake.do(transitions.set_back, Lease(job_id, 1), "released", CAUSE)
    first, second, third = fake.stack(most=3)
    assert [fake.do(split.finish_part, lease, Metrics()) for lease in (third, first, second)] == [False, False, True]
    fake.finish(second)
    job = api_only.client.get(job_id)
    assert [attempt.part for attempt in job.attempts if attempt.outcome != "released"] == [1]
    assert job.attempts[-1].outcome == "succeeded"
    assert [attempt.part for attempt in job.finished_parts] == [0, 2]


@pytest.mark.parametrize(("gpus", "at_once"), [(1, 1), (2, 2), (None, 5), (8, 5)])
def test_gpus_caps_how_many_workers_take_a_job(fake, gpus, at_once):
    fake.submit(n=5, gpus=gpus)
    assert sum(fake.claim(worker=str(number)) is not None for number in range(8)) == at_once


def test_a_worker_stacks_only_its_even_share_of_the_parts(fake):
    fake.submit(n=6)
    fake.claim(worker="a")
    fake.claim(worker="b")
    assert [lease.part for lease in fake.stack(most=8, worker="a")] == [2, 3]
    assert fake.stack(most=8, worker="a") == []
    assert [lease.part for lease in fake.stack(most=8, worker="b")] == [4, 5]


def test_each_part_counts_against_its_accounts_cap(fake):
    capped = fake.account("capped-parts", max_running=2)
    capped.submit(n=4)
    assert len(capped.stack(most=4)) == 2
    assert capped.claim() is None


@pytest.mark.parametrize("setback", ["errored", "out_of_memory", "lost"])
def test_parts_that_are_set_back_together_cost_one_try(api_only, fake, setback):
    fake.submit(n=8)
    for lease in fake.stack(most=8):
        fake.do(transitions.set_back, lease, setback, CAUSE, shared=True)
    (job,) = api_only.sql("SELECT status, crashes + losses + thrift AS tries FROM jobs")
    assert job == {"status": "queued", "tries": 1}


def test_parts_that_always_fail_end_the_job_after_three_rounds(api_only, fake):
    job_id = fake.submit(n=3)
    for _ in range(2):
        for lease in fake.stack(most=3):
            fake.do(transitions.set_back, lease, "errored", CAUSE)
        api_only.sql("UPDATE jobs SET not_before = now() RETURNING id")
    first, *others = fake.stack(most=3)
    fake.do(transitions.set_back, first, "errored", CAUSE)
    assert api_only.client.get(job_id).error.code == "render_failed"
    assert fake.do(renewals.renew, [Renewal(lease) for lease in others], 60) == others


def test_a_frozen_worker_that_has_the_jobs_row_locked_costs_other_parts_no_lease(api_only, fake):
    job_id = fake.submit(n=2)
    fake.claim(lease_seconds=0, worker="frozen")
    awake = fake.claim(lease_seconds=0, worker="awake")
    with psycopg.connect(api_only.env["FARM_DATABASE_URL"]) as frozen:
        frozen.execute("SELECT FROM jobs FOR NO KEY UPDATE")
        assert fake.do(renewals.renew, [Renewal(awake)], 60) == []
    fake.do(transitions.expire_leases, 0)
    job = api_only.client.get(job_id)
    assert (job.status, [attempt.outcome for attempt in job.attempts]) == ("running", ["lost", None])


def test_an_event_shows_each_attempt_as_it_then_was(fake):
    job_id = fake.submit(n=3)
    first, second, _ = fake.stack(most=3)
    fake.do(split.finish_part, second, Metrics())
    snapshot = fake.do(snapshots.take, fake.caller.account_id, job_id)
    fake.do(split.finish_part, first, Metrics())
    fake.do(snapshots.take, fake.caller.account_id, job_id)
    attempts = fake.do(snapshots.restore, snapshot).attempts
    assert [attempt["outcome"] for attempt in attempts] == [None, "succeeded", None]


def test_the_autoscaler_wants_a_worker_for_each_part_that_is_left(fake):
    def wanted():
        return fake.do(autoscaling.queue, 1e-9).wanted_workers

    fake.submit(n=4)
    assert wanted() == 4
    first, _ = fake.stack(most=2)
    assert wanted() == 4
    fake.do(split.finish_part, first, Metrics())
    assert wanted() == 3
    fake.submit(n=4, gpus=2)
    assert wanted() == 5


def test_a_busy_workers_glance_sees_parts_that_wait(fake):
    fake.submit(n=2, priority=3)
    for has_one_waiting in (True, False):
        fake.claim()
        assert fake.do(lanes.any_above, 2) == fake.do(lanes.any_besides, [0]) == has_one_waiting


def test_a_job_that_an_older_worker_took_whole_is_left_to_it(api_only, fake):
    job_id = fake.submit(n=2)
    fake.do(transitions.start, [job_id], "older", 60)
    assert fake.stack(most=2) == []
    assert fake.claim() is None


def test_an_older_workers_claims_still_use_the_lanes_index(fake):
    def explain(tx):
        tx.run("SET LOCAL enable_seqscan = off; SET LOCAL enable_sort = off; SET LOCAL enable_incremental_sort = off")
        return tx.all(str, f"EXPLAIN SELECT id FROM jobs WHERE {READY} ORDER BY model, account_id, priority DESC, seq")

    assert "jobs_lanes" in fake.do(explain)[0]
