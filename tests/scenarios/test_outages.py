"""What users see while one of the farm's servers is away."""

import signal
import subprocess
import sys
import time

import pytest

from tests.support.harness import Servers, Site, until


@pytest.fixture(scope="module")
def exposed(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("outages")) as servers, Site(servers, lease_seconds=2) as site:
        site.start("worker", "api", "keeper")
        yield servers, site


def test_without_postgres_the_api_says_503_and_a_running_job_keeps_its_lease(exposed):
    servers, site = exposed
    job = site.client.submit("red", num_inference_steps=150)
    site.reaches(job, 0.05)
    servers.kill("postgres")
    for reply in (site.http.post("/v1/jobs", json={"prompt": "red"}), site.http.get("/readyz")):
        assert (reply.status_code, reply.headers["Retry-After"]) == (503, "2")
    assert site.http.get("/healthz").is_success
    time.sleep(site.settings.lease_seconds + 1)
    servers.revive()
    assert [attempt.outcome for attempt in site.client.wait(job).attempts] == ["succeeded"]


def test_with_redis_frozen_and_then_dead_jobs_are_accepted_rendered_and_announced(exposed, receiver):
    servers, site = exposed
    for ending in (signal.SIGSTOP, signal.SIGKILL):
        servers.send("valkey", ending)
        receiver.posts.clear()
        job = site.client.generate("red", num_inference_steps=2, webhook={"url": receiver.url})
        assert until(receiver.events)[0]["data"]["id"] == job.id
    servers.revive()


def test_without_s3_a_finished_render_waits_and_is_not_redone(exposed):
    servers, site = exposed
    servers.kill("garage")
    job = site.client.submit("red", num_inference_steps=2)
    until(lambda: site.client.get(job).progress.stage == "publishing")
    assert site.http.post("/v1/files", files={"file": b"x"}).status_code == 503
    servers.revive()
    assert [attempt.outcome for attempt in site.client.wait(job).attempts] == ["succeeded"]


def test_no_log_holds_a_secret(exposed):
    servers, site = exposed
    site.client.generate(
        "red", num_inference_steps=1, webhook={"url": f"http://user:hush@127.0.0.1:{site.settings.port}/?t=hush"}
    )
    until(lambda: "webhook_failed" in site.log("keeper"))
    identity, logs = servers.identity, "".join(map(site.log, site.programs))
    for secret in (site.key, identity.postgres_password, identity.valkey_password, identity.s3_secret_key, "hush"):
        assert secret not in logs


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
def test_wrong_settings_stop_a_role_with_the_remedy(api_only, settings, remedy):
    command = [sys.executable, "-m", "farm", "keeper"]
    done = subprocess.run(command, env=api_only.environment(**settings), capture_output=True, text=True, timeout=60)
    assert (done.returncode, remedy in done.stderr, "Traceback" in done.stderr) == (1, True, False), done.stderr
    assert "hush" not in done.stderr
