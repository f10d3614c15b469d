"""Celery's part. Workers also poll, so nothing else would notice if it stopped working."""

import subprocess
import sys

import redis

from farm.server import bus
from farm.server.settings import Settings
from tests.support.harness import Servers, Site, until

SCRIPT = """
import os, queue, sys
from farm.bus import Bus, Consumer
from farm.logs import configure_logs
from farm.settings import Settings, load
configure_logs("test")
bus, heard = Bus(load(Settings)), queue.Queue()
consumer = Consumer(bus, "test", lambda: heard.put("wake"), lambda: heard.put("recheck"))
for line in sys.stdin:
    if line.startswith("listen"):
        consumer.listen(line.split()[1])
        continue
    while True:
        bus.wake(line.split()[1]) if line.startswith("wake") else bus.recheck_leases()
        try:
            if heard.get(timeout=0.2) == line.split()[0]:
                break
        except queue.Empty:
            pass
    print(line, end="", flush=True)
os._exit(0)
"""


def test_tasks_and_broadcasts_arrive_and_do_so_again_after_redis_restarts(tmp_path):
    with Servers(tmp_path) as servers, Site(servers) as site:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with subprocess.Popen([sys.executable, "-c", SCRIPT], env=site.environment(), **pipes) as child:
            try:
                for name in ("first", "second"):
                    child.stdin.write(f"listen {name}\nwake {name}\nrecheck\n")
                    servers.revive()
                    assert [child.stdout.readline() for _ in range(2)] == [f"wake {name}\n", "recheck\n"]
                    servers.kill("valkey")
            finally:
                child.kill()


def test_a_queue_that_nobody_consumes_stays_short_whatever_another_celery_app_set(api_only, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
    monkeypatch.setattr(bus, "MOST_PROMPTS", 3)
    sender = bus.Bus(api_only.settings)
    for name in [*["farm.model.unheard"] * 10, "farm.model.last"]:
        sender.wake(name)
    with redis.from_url(api_only.env["FARM_REDIS_URL"]) as server:
        until(lambda: server.llen("farm.model.last"), 30)
        assert server.llen("farm.model.unheard") == 3


def test_a_tls_connection_checks_the_servers_certificate():
    settings = Settings(database_url="unused", s3_bucket="unused", redis_url="rediss://127.0.0.1:1/0")
    assert bus.Bus(settings).app.connection_for_write().ssl == {"ssl_cert_reqs": "required"}
