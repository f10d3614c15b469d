"""A worker that can't finish work stops taking it, says why, and leaves its jobs to a healthy one."""

import signal

import psutil
import pytest

from tests.support import faulty
from tests.support.harness import Site, until

pytestmark = pytest.mark.slow
CLIP = {"prompt": "red", "num_inference_steps": 2}


@pytest.fixture(scope="module")
def pair(servers, faulty_model):
    """Two workers. The troubled one reaches S3 through a relay, and fails any render of `faulty`."""
    with Site(servers, lease_seconds=120) as site:
        site.to_bucket = site.relay("s3")
        site.start("worker-healthy", "api", "keeper", wait=False, **faulty.ENVIRONMENT)
        trouble = {"s3_endpoint": site.to_bucket.url, "EVERY_JOB_FAULT": faulty.BUG}
        site.start("worker-troubled", max_batch=1, **trouble, **faulty.ENVIRONMENT)
        site.wait_for("worker-healthy", "api")
        site.add_model("faulty", faulty_model)
        yield site


@pytest.fixture
def site(pair):
    """The healthy worker is frozen until `finish`, so that the troubled one gets the jobs."""
    until(lambda: pair.worker("worker-troubled")["state"] == "idle")
    pair.send("worker-healthy", signal.SIGSTOP)
    yield pair
    pair.send("worker-healthy", signal.SIGCONT)


def reason_for_failing(site):
    until(lambda: site.worker("worker-troubled")["state"] == "failing", 40)
    return site.worker("worker-troubled")["notes"][-1]


def finish(site, jobs):
    site.send("worker-healthy", signal.SIGCONT)
    return [site.client.wait(job) for job in jobs]


def test_a_worker_that_cant_reach_the_bucket_says_so_and_leaves_the_jobs_to_another(site):
    site.to_bucket.refuse()
    try:
        jobs = site.client.submit_batch([CLIP] * 6).jobs
        assert "can't use the bucket" in reason_for_failing(site)
        assert site.logged("worker-troubled", "taking_no_jobs")
        finished = finish(site, jobs)
    finally:
        site.to_bucket.recover()
    assert [job.status for job in finished] == ["succeeded"] * 6
    assert "can't use the bucket" in finished[0].attempts[0].cause
    assert len(finished[-1].attempts) == 1


def test_a_worker_whose_disk_fails_says_so_and_fails_no_job(site):
    process = site.process("worker-troubled")
    usual = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (20_000, usual[1]))
    try:
        job = site.client.submit(**CLIP, format="frames")
        assert "File too large" in reason_for_failing(site)
        [job] = finish(site, [job])
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, usual)
    assert [attempt.outcome for attempt in job.attempts] == ["released", "succeeded"]


def test_a_worker_whose_own_render_fails_rests_and_another_does_the_jobs(site):
    jobs = site.client.submit_batch([{"model": "faulty", "prompt": "red", "num_inference_steps": 10}] * 3).jobs
    assert "a bug in the solver" in reason_for_failing(site)
    assert [job.status for job in finish(site, jobs)] == ["succeeded"] * 3
