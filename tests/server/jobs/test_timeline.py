"""A job's timeline accounts for all of its time, whatever happened to it."""

import random
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from farm import NotFound
from farm.server.fleet import workers
from farm.server.jobs import marks, timeline, transitions
from farm.server.jobs.marks import Mark
from farm.server.jobs.timeline import PRECEDENCE, AttemptTimes, JobTimes
from farm.spec.admin import Worker
from farm.spec.job import Failure
from tests.support.command import run, said
from tests.support.customers import customer
from tests.support.fake_worker import FakeWorker

SUBMITTED = datetime(2030, 1, 1, tzinfo=UTC)
BACKDATE = """
WITH earlier AS (UPDATE attempts SET started_at = started_at - %(by)s, finished_at = finished_at - %(by)s)
UPDATE jobs SET created_at = created_at - %(by)s, unblocked_at = unblocked_at - %(by)s WHERE finished_at IS NULL
RETURNING id"""


def at(seconds):
    return None if seconds is None else SUBMITTED + timedelta(seconds=seconds)


def job_of(seconds, blocked_until=None, loading_since=None):
    return JobTimes("job_1", None, None, SUBMITTED, at(seconds), at(blocked_until), at(loading_since))


def attempt(start, end, own_marks, worker="a", cause=None):
    return AttemptTimes(worker, at(start), at(end), cause, own_marks)


def outline(found):
    return [(span.phase, span.seconds) for span in found.spans]


def phases(found):
    """Those that lasted, in order."""
    return [span.phase for span in found.spans if span.seconds > 50]


def let_time_pass(site):
    site.sql(BACKDATE, by=timedelta(seconds=100))


@pytest.fixture
def fake(api_only):
    return FakeWorker(api_only)


def test_each_phase_of_two_attempts_is_in_its_place():
    first = [(-4, "loading"), (-1, "queued"), (0, "preparing"), (1, "compiling"), (3, "rendering"), (5, "lost")]
    second = [(-900, "loading"), (-800, "queued"), (0, "preparing"), (1, "paused"), (2, "rendering"), (6, "publishing")]
    its_attempts = [attempt(10, 20, first, cause="Gone."), attempt(23, 30, second, worker="b")]
    found = timeline.build(job_of(30, blocked_until=2), its_attempts)
    assert outline(found) == [
        *[("blocked", 2), ("queued", 4), ("loading", 3), ("queued", 1)],
        *[("preparing", 1), ("compiling", 2), ("rendering", 2), ("lost", 5), ("queued", 3)],
        *[("preparing", 1), ("paused", 1), ("rendering", 4), ("publishing", 1)],
    ]
    assert [(span.phase, span.cause) for span in found.spans if span.cause] == [("queued", "Gone.")]
    assert found.totals["rendering"] == 6


def test_parts_that_overlap_count_once():
    part = [(0, "preparing"), (1, "rendering"), (5, "publishing")]
    found = timeline.build(job_of(9), [attempt(0, 6, part, "a"), attempt(2, None, part, "b")])
    assert [(span.phase, span.seconds, span.workers) for span in found.spans] == [
        ("preparing", 1, ["a"]),
        ("rendering", 2, ["a"]),
        ("rendering", 2, ["a", "b"]),
        ("rendering", 2, ["b"]),
        ("publishing", 2, ["b"]),
    ]


@pytest.mark.parametrize("own_marks", [None, [(0, "a newer release's phase")]])
def test_an_attempt_of_another_release_shows_as_running(own_marks):
    assert outline(timeline.build(job_of(5), [attempt(1, 5, own_marks)])) == [("queued", 1), ("running", 4)]


def test_spans_always_fill_the_jobs_time_exactly():
    chance = random.Random(0)

    def moment():
        return chance.uniform(-5, 105)  # outside the job's life too, as when a clock is set

    def some_marks():
        return sorted((chance.uniform(-20, 40), chance.choice(PRECEDENCE)) for _ in range(chance.randrange(6)))

    for _ in range(300):
        its_attempts = [
            attempt(moment(), chance.choice([None, moment()]), some_marks(), chance.choice("ab"))
            for _ in range(chance.randrange(5))
        ]
        found = timeline.build(job_of(100, chance.choice([None, moment()])), its_attempts)
        assert (found.spans[0].started_at, found.spans[-1].finished_at) == (SUBMITTED, at(100))
        assert all(earlier.finished_at == later.started_at for earlier, later in pairwise(found.spans))
        assert sum(found.totals.values()) == pytest.approx(100, abs=1e-9)


def test_a_stage_is_blocked_until_its_source_ends(api_only, fake):
    source = fake.submit()
    stage = fake.submit(inputs={"video": source})
    let_time_pass(api_only)
    assert phases(api_only.client.timeline(stage)) == ["blocked"]
    fake.finish()
    let_time_pass(api_only)
    fake.do(transitions.set_back, fake.claim(), "errored", Failure(code="render_failed", message="Oops."))
    assert phases(api_only.client.timeline(stage)) == ["blocked", "queued"]


def test_a_queued_job_is_loading_while_a_worker_loads_its_model(api_only, fake):
    job = fake.submit()
    loader = Worker(id="w", state="loading", device="cpu", gpu_memory_mb=0, model="demo", notes=[], unfit={})
    fake.do(workers.report, loader, {}, 60)
    api_only.sql("UPDATE jobs SET created_at = created_at - interval '100 s' RETURNING id")
    before = api_only.client.timeline(job)
    fake.do(workers.report, loader, {}, 60)
    after = api_only.client.timeline(job)
    assert [span.phase for span in after.spans] == ["queued", "loading"]
    assert after.totals["queued"] == before.totals["queued"]


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_worker_that_went_silent_is_lost_from_its_last_renewal_even_if_it_returns(api_only, fake, outputs):
    job = fake.submit(n=outputs)
    lease = fake.claim(lease_seconds=-100)
    its_marks = [Mark(0, "rendering")]
    assert fake.do(marks.write, {lease: its_marks}) == [lease]
    let_time_pass(api_only)
    let_time_pass(api_only)
    fake.do(transitions.expire_leases, 0)
    assert fake.do(marks.write, {lease: [*its_marks, Mark(1, "paused"), Mark(2, "publishing")]}) == []
    assert phases(api_only.client.timeline(job)) == ["rendering", "lost"]


def test_the_command_shows_it_and_other_accounts_cannot(api_only, fake):
    job = fake.submit()
    let_time_pass(api_only)
    retry = api_only.client.retry(api_only.client.cancel(job))
    assert said(api_only, "jobs", "timeline", job)["totals"]["queued"] >= 100
    assert "100%   Waiting for a worker" in run(api_only, "jobs", "timeline", job).stdout
    assert job in run(api_only, "jobs", "timeline", retry.id, "--spans").stderr
    with customer(api_only) as other, pytest.raises(NotFound):
        other.timeline(job)
