"""Workers die, freeze and drain, and the render goes on elsewhere."""

import signal

import numpy as np
import pytest

from farm.models.presets import DEMO_FOLDER
from tests.support import clips
from tests.support.harness import Site, until

pytestmark = pytest.mark.slow

WORKERS = ("worker-1", "worker-2")
STEPS = 80
JOB = {
    "prompt": "a blue triangle moving up",
    "seed": 9,
    "quality": "exact",
    "format": "frames",
    "num_inference_steps": STEPS,
}


@pytest.fixture(scope="module")
def plain():
    return clips.plain(DEMO_FOLDER, 9, prompt=JOB["prompt"], **clips.DEMO_CALL | {"num_inference_steps": STEPS})


@pytest.fixture(scope="module")
def pair(servers):
    with Site(servers, lease_seconds=3, journal_seconds=0.2) as site:
        site.start(*WORKERS, "api", "keeper", wait=False)
        yield site


@pytest.fixture
def site(pair):
    """Two idle workers. Those that an earlier test killed are started again."""
    pair.revive()
    pair.wait_for(*WORKERS, "api", "keeper")
    return pair


def stray_objects(site):
    return site.sql("SELECT key FROM objects EXCEPT SELECT key FROM artifacts")


def roles_held(site, job):
    return {row["role"] for row in site.sql("SELECT role FROM artifacts WHERE job_id = %(id)s", id=job.id)}


def test_sigterm_hands_the_job_back_with_every_call_kept_and_at_no_cost(site, plain):
    """Its worker's lease and journal are too slow to have a part in that."""
    site.start("worker-leaving", lease_seconds=60, journal_seconds=60)
    with site.frozen(*WORKERS):
        job = site.client.submit(**JOB)
        step = site.reaches(job, 0.3).progress.step
        site.send("worker-leaving", signal.SIGTERM)
    assert site.process("worker-leaving").wait(30) == 0
    site.remove("worker-leaving")

    done = site.client.wait(job)
    assert [attempt.outcome for attempt in done.attempts] == ["released", "succeeded"]
    assert done.metrics.replayed_calls >= 2 * step
    assert site.sql("SELECT crashes, losses FROM jobs WHERE id = %(id)s", id=job.id) == [{"crashes": 0, "losses": 0}]
    assert np.array_equal(clips.frames_of(done), plain)


def test_a_worker_that_wakes_after_its_lease_changes_nothing(site, receiver):
    job = site.client.submit("red", num_inference_steps=60, webhook={"url": receiver.url})
    site.reaches(job, 0.5)
    sleeper = site.holder(job)
    with site.frozen(sleeper):
        done = site.client.wait(job)
    until(lambda: any(line["job"] == job.id for line in site.logged(sleeper, "attempt_ended")))
    until(lambda: not stray_objects(site))
    assert roles_held(site, job) == {"output", "poster"}

    later = site.client.get(job)
    assert later.attempts == done.attempts
    assert later.finished_at == done.finished_at
    assert later.progress == done.progress
    assert [event["type"] for event in receiver.events()] == ["job.succeeded"]


def test_after_kill_9_another_worker_replays_and_finishes_bit_for_bit(site, plain):
    job = site.client.submit(**JOB)
    site.reaches(job, 0.6)
    engine = site.engine(victim := site.holder(job))
    site.process(victim).kill()
    until(lambda: not engine.is_running() or engine.status() == "zombie")

    done = site.client.wait(job)
    assert np.array_equal(clips.frames_of(done), plain)
    assert [attempt.outcome for attempt in done.attempts] == ["lost", "succeeded"]
    assert done.metrics.replayed_calls > STEPS / 2
    assert done.metrics.replayed_calls + done.metrics.computed_calls == 2 * STEPS
    assert roles_held(site, job) == {"output", "poster"}
    until(lambda: not stray_objects(site))


def test_a_job_whose_worker_is_killed_five_times_still_finishes(site, plain):
    job = site.client.submit(**JOB)
    for deaths in range(5):
        site.revive()
        until(lambda deaths=deaths: len(site.client.get(job).attempts) > deaths)
        site.reaches(job, 0.12 * deaths)
        site.kill(site.holder(job))
    done = site.client.wait(job)
    assert [attempt.outcome for attempt in done.attempts] == ["lost"] * 5 + ["succeeded"]
    assert np.array_equal(clips.frames_of(done), plain)
