"""Workers die, freeze and drain, and the render goes on elsewhere."""

import signal

import numpy as np
import pytest

from farm.models.presets import DEMO_FOLDER
from tests.support import clips
from tests.support.harness import until

STEPS = 160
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


def roles_held(site, job):
    return {row["role"] for row in site.sql("SELECT role FROM artifacts WHERE job_id = %(id)s", id=job.id)}


def test_after_kill_9_another_worker_replays_and_finishes_bit_for_bit(site, plain):
    site.start("worker-1", "worker-2", "api", "keeper")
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
    until(lambda: len(site.sql("SELECT key FROM objects")) == 2)


def test_a_job_whose_worker_is_killed_five_times_still_finishes(site, plain):
    site.start("worker-1", "worker-2", "api", "keeper", lease_seconds=2)
    job = site.client.submit(**JOB)
    for deaths in range(5):
        until(lambda deaths=deaths: len(site.client.get(job).attempts) > deaths)
        site.reaches(job, 0.12 * deaths)
        site.kill(site.holder(job))
        site.revive()
    done = site.client.wait(job)
    assert [attempt.outcome for attempt in done.attempts] == ["lost"] * 5 + ["succeeded"]
    assert np.array_equal(clips.frames_of(done), plain)


def test_sigterm_hands_the_job_back_with_every_call_kept_and_at_no_cost(site, plain):
    site.start("worker-1", "worker-2", "api", "keeper", lease_seconds=60, journal_seconds=60)
    job = site.client.submit(**JOB)
    step = site.reaches(job, 0.3).progress.step
    site.send(leaver := site.holder(job), signal.SIGTERM)
    assert site.process(leaver).wait(30) == 0

    done = site.client.wait(job)
    assert [attempt.outcome for attempt in done.attempts] == ["released", "succeeded"]
    assert done.metrics.replayed_calls >= 2 * step
    assert site.sql("SELECT crashes, losses FROM jobs") == [{"crashes": 0, "losses": 0}]
    assert np.array_equal(clips.frames_of(done), plain)


def test_a_worker_that_wakes_after_its_lease_changes_nothing(site, receiver):
    site.start("worker-1", "worker-2", "api", "keeper")
    job = site.client.submit("red", num_inference_steps=60, webhook={"url": receiver.url})
    site.reaches(job, 0.5)
    site.send(sleeper := site.holder(job), signal.SIGSTOP)
    done = site.client.wait(job)
    site.send(sleeper, signal.SIGCONT)
    until(lambda: "attempt_ended" in site.log(sleeper) and len(site.sql("SELECT key FROM objects")) == 2)

    later = site.client.get(job)
    assert later.attempts == done.attempts
    assert later.finished_at == done.finished_at
    assert later.progress == done.progress
    assert [event["type"] for event in receiver.events()] == ["job.succeeded"]
