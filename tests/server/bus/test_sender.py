"""The messages that the farm sends. Workers also poll, so nothing else would notice if these stopped."""

import base64
import json

import redis

from farm.server.bus import Bus, model_queue, sender
from farm.server.settings import Settings
from tests.support.harness import until


def waiting_tasks(site, model):
    """The name and the arguments of each task in a model's queue, oldest first."""
    with redis.from_url(site.env["FARM_REDIS_URL"]) as server:
        messages = [json.loads(message) for message in reversed(server.lrange(model_queue(model), 0, -1))]
    return [(message["headers"]["task"], json.loads(base64.b64decode(message["body"]))[0]) for message in messages]


def flush(bus, site, marker):
    """Wait until everything that was posted has been sent."""
    bus.job_queued(marker, "job_marker")
    until(lambda: waiting_tasks(site, marker))


def test_a_large_batch_announces_only_the_first_jobs_of_each_model(api_only, monkeypatch):
    monkeypatch.setattr(sender, "MOST_ANNOUNCED", 2)
    bus = Bus(api_only.settings)
    bus.jobs_queued([*(("many", f"job_{number}") for number in range(10_000)), ("few", "job_last")])
    flush(bus, api_only, "after-batch")
    assert waiting_tasks(api_only, "many") == [("farm.job_queued", ["job_0"]), ("farm.job_queued", ["job_1"])]
    assert waiting_tasks(api_only, "few") == [("farm.job_queued", ["job_last"])]


def test_a_queue_that_nobody_consumes_stays_short_whatever_another_celery_app_set(api_only, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
    monkeypatch.setattr(sender, "MOST_WAITING", 3)
    bus = Bus(api_only.settings)
    for number in range(10):
        bus.job_queued("unheard", f"job_{number}")
    flush(bus, api_only, "after-unheard")
    assert [arguments for _, arguments in waiting_tasks(api_only, "unheard")] == [["job_7"], ["job_8"], ["job_9"]]


def test_a_tls_connection_checks_the_servers_certificate():
    settings = Settings(database_url="unused", s3_bucket="unused", redis_url="rediss://127.0.0.1:1/0")
    assert Bus(settings).app.connection_for_write().ssl == {"ssl_cert_reqs": "required"}
