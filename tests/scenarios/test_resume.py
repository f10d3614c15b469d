"""Workers die, freeze and drain, and the render goes on elsewhere."""

import signal

import httpx2
import numpy as np
import pytest

from farm.models.presets import DEMO_FOLDER
from tests.support import clips
from tests.support.harness import Site, until
from tests.support.streams import segment_keys, segments_of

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
TAKES = {"prompt": "a red circle moving left", "n": 4, "seed": 3, "num_inference_steps": 6, "quality": "exact"}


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


def hashes(job):
    assert job.status == "succeeded", (job.error, job.attempts)
    return [output.sha256 for output in job.outputs]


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


def test_two_workers_share_a_job_and_a_killed_ones_part_is_redone_alone(site, farm, receiver):
    on_one_worker = farm.client.submit(**TAKES, gpus=1)
    until(lambda: site.worker("worker-1")["models"] and site.worker("worker-2")["models"])
    job = site.client.submit(**TAKES, webhook={"url": receiver.url})
    until(lambda: len({attempt.worker for attempt in site.client.get(job).attempts if not attempt.outcome}) == 2)
    site.kill("worker-1")

    done = site.client.wait(job)

    assert hashes(done) == hashes(farm.client.wait(on_one_worker))
    lost = [attempt.part for attempt in done.attempts if attempt.outcome == "lost"]
    [last] = [attempt for attempt in done.attempts if attempt.outcome == "succeeded"]
    assert lost
    assert sorted(attempt.part for attempt in (*done.finished_parts, last)) == [0, 1, 2, 3]
    assert done.metrics.max_gpus == 2
    assert done.metrics.computed_calls + done.metrics.replayed_calls == 4 * 12
    assert done.gpu_seconds >= done.metrics.gpu_seconds - 0.001
    assert (done.progress.step, done.progress.total_steps) == (24, 24)
    assert [event["type"] for event in until(receiver.events)] == ["job.succeeded"]


def test_no_finished_window_is_rendered_twice_after_a_kill_a_drain_or_a_cancel(site, farm):
    request = JOB | {"seconds": 24, "num_inference_steps": 2}
    undisturbed = farm.client.submit(**request)
    job = site.client.submit(**request)

    until(lambda: site.client.get(job).segments >= 2)
    site.kill(site.holder(job))
    site.revive()
    until(lambda: site.client.get(job).segments >= 5)
    drained = site.holder(job)
    site.send(drained, signal.SIGTERM)
    until(lambda: site.client.get(job).segments >= 8)
    cancelled = site.client.cancel(job)
    kept = segment_keys(site, job)
    assert [attempt.outcome for attempt in cancelled.attempts] == ["lost", "released", "canceled"]
    playlist, segments = segments_of(cancelled.stream_url)
    assert len(segments) == len(kept)
    assert playlist.endswith("#EXT-X-ENDLIST\n")

    retried = site.client.retry(job)
    site.client.request("DELETE", f"/v1/jobs/{job.id}")
    done = site.client.wait(retried)
    assert segment_keys(site, done)[: len(kept)] == kept
    assert done.metrics.computed_calls == (12 - len(kept)) * 4
    assert hashes(done) == hashes(farm.client.wait(undisturbed))
    assert len(clips.decode(httpx2.get(segments_of(done.stream_url)[1][0]).content)) == 17
    assert site.process(drained).wait(30) == 0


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
