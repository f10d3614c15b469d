"""What users see while one of the farm's servers is dead, frozen or cut off."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.harness import Servers, Site, until

pytestmark = pytest.mark.slow

ROLES = ("worker", "api", "keeper")


@pytest.fixture(scope="module")
def own_site(tmp_path_factory):
    """A site on servers of its own, which these tests may kill."""
    with Servers(tmp_path_factory.mktemp("outages")) as servers, Site(servers, lease_seconds=2) as site:
        yield site


@pytest.fixture(scope="module")
def postgres_relay(own_site):
    """The way from every process of the site to Postgres."""
    relay = own_site.relay("postgres")
    own_site.start(*ROLES, database_url=relay.url)
    return relay


@pytest.fixture
def running(own_site, postgres_relay):
    """That site, with all its processes ready."""
    own_site.revive()
    own_site.wait_for(*ROLES)
    return own_site


def outcomes(job):
    return [attempt.outcome for attempt in job.attempts]


def test_without_postgres_the_api_says_503_and_a_running_job_keeps_its_lease(running):
    job = running.client.submit("red", num_inference_steps=80)
    running.reaches(job, 0.05)
    running.servers.kill("postgres")
    for reply in (running.http.post("/v1/jobs", json={"prompt": "red"}), running.http.get("/readyz")):
        assert reply.status_code == 503
        assert reply.headers["Retry-After"] == "2"
    assert running.http.get("/healthz").is_success
    time.sleep(running.settings.lease_seconds + 1)
    running.servers.revive()
    assert outcomes(running.client.wait(job)) == ["succeeded"]


def test_a_job_is_finished_and_announced_after_every_connection_to_postgres_went_silent(
    running, postgres_relay, receiver
):
    job = running.client.submit("red", num_inference_steps=30, webhook={"url": receiver.url})
    running.reaches(job, 0.05)
    postgres_relay.silence_existing()
    assert until(receiver.events)[0]["type"] == "job.succeeded"
    postgres_relay.recover()
    assert running.client.wait(job).status == "succeeded"


def test_with_redis_frozen_and_then_dead_jobs_are_accepted_rendered_and_announced(running, receiver):
    for ending in (signal.SIGSTOP, signal.SIGKILL):
        running.servers.send("valkey", ending)
        receiver.posts.clear()
        job = running.client.generate("red", num_inference_steps=2, webhook={"url": receiver.url})
        assert until(receiver.events)[0]["data"]["id"] == job.id
    running.servers.revive()


def test_without_s3_a_finished_render_waits_and_is_not_redone(running):
    running.servers.kill("garage")
    job = running.client.submit("red", num_inference_steps=2)
    until(lambda: running.client.get(job).progress.stage == "publishing")
    assert running.http.post("/v1/files", files={"file": b"x"}).status_code == 503
    running.servers.revive()
    assert outcomes(running.client.wait(job)) == ["succeeded"]


def test_no_log_holds_a_secret(running):
    refusing_receiver = f"http://user:hush@127.0.0.1:{running.settings.port}/?t=hush"
    running.client.generate("red", num_inference_steps=1, webhook={"url": refusing_receiver})
    until(lambda: "webhook_failed" in running.log("keeper"))
    identity = running.servers.identity
    logs = "".join(map(running.log, ROLES))
    for secret in (running.key, identity.postgres_password, identity.valkey_password, identity.s3_secret_key, "hush"):
        assert secret not in logs


def test_with_postgres_frozen_requests_get_503_and_sigterm_still_ends_every_role(running):
    job = running.client.submit("red", num_inference_steps=150)
    running.reaches(job, 0.05)
    paths = [f"/v1/jobs/{job.id}", "/v1/jobs", "/readyz"] * 10  # more than the pool has connections
    running.servers.send("postgres", signal.SIGSTOP)
    try:
        running.process("worker").terminate()
        running.process("keeper").terminate()
        with ThreadPoolExecutor(len(paths)) as threads:
            replies = list(threads.map(lambda path: running.http.get(path, timeout=60), paths))
        assert {reply.status_code for reply in replies} == {503}
        running.process("api").terminate()
        assert [running.process(role).wait(60) for role in ROLES] == [0, 0, 0]
    finally:
        running.servers.send("postgres", signal.SIGCONT)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"s3_secret_key": "wrong"}, "FARM_S3_"),
        ({"s3_bucket": "missing"}, "FARM_S3_BUCKET"),
        ({"lease_seconds": "soon"}, "FARM_LEASE_SECONDS"),
        ({"database_url": "mysql://farm:hush@127.0.0.1/farm"}, "FARM_DATABASE_URL"),
        ({"redis_url": ""}, "FARM_REDIS_URL"),
    ],
)
def test_wrong_settings_stop_a_role_with_the_remedy(own_site, settings, remedy):
    command = [sys.executable, "-m", "farm", "keeper"]
    done = subprocess.run(command, env=own_site.environment(**settings), capture_output=True, text=True, timeout=60)
    assert done.returncode == 1, done.stderr
    assert remedy in done.stderr
    assert "Traceback" not in done.stderr
    assert "hush" not in done.stderr
