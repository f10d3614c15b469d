"""A worker on another machine, played by a network namespace, joins with nothing but its invite."""

import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import redis

from farm.cli.local.children import Program
from farm.server.bus import Bus
from tests.support import clips
from tests.support.harness import parse_env, until
from tests.support.relay import Relay

HOST = "127.0.0.2"
ISOLATE = ["unshare", "--user", "--map-root-user", "--net"]
# The namespace has no link to the outside. It hands its listening sockets to the test, which relays them.
ELSEWHERE = f"""
import os, socket, subprocess, sys
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
listeners = [socket.create_server(("{HOST}", int(port))) for port in sys.argv[3:]]
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [listener.fileno() for listener in listeners])
os.execv(sys.executable, [sys.executable, "-m", "farm", "worker", "--env-file", sys.argv[2]])
"""


@pytest.fixture
def namespaces():
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("This machine has no `unshare` or no `ip`.")
    trial = subprocess.run([*ISOLATE, "true"], capture_output=True, text=True)
    if trial.returncode:
        pytest.skip(f"This machine refuses a network namespace: {trial.stderr.strip()}")


@pytest.fixture
def invite_id(namespaces, site, tmp_path):
    """The invite of a worker that is running in a namespace, on a site with an API and a keeper."""
    site.start("api", "keeper")
    issued = site.client.request("POST", "/v1/invites", json={"name": "studio", "host": HOST})
    env_file = tmp_path / "worker.env"
    env_file.write_text(issued["env"])
    urls = [parse_env(issued["env"])[name] for name in ("FARM_DATABASE_URL", "FARM_REDIS_URL", "FARM_S3_ENDPOINT")]
    ports = [str(urlsplit(url).port) for url in urls]
    no_settings = {name: value for name, value in site.environment().items() if not name.startswith("FARM_")}
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = [*ISOLATE, sys.executable, "-c", ELSEWHERE, str(theirs.fileno()), str(env_file), *ports]
        options = {"env": no_settings | {"FARM_JOURNAL_SECONDS": "0.1"}, "pass_fds": [theirs.fileno()]}
        site.launch(Program("worker", command, options=options))
        ours.settimeout(60)
        _message, descriptors, _flags, _address = socket.recv_fds(ours, bufsize=1, maxfds=len(ports))
    with ExitStack() as relays:
        for url, descriptor in zip(urls, descriptors, strict=True):
            relays.enter_context(Relay(url, listener=socket.socket(fileno=descriptor)))
        site.wait_for("worker")
        yield issued["id"]


def test_an_invited_worker_renders_from_another_network_and_exits_when_it_is_revoked(site, invite_id, receiver):
    hook = {"url": receiver.url, "events": ["job.started", "job.progress", "job.segment", "job.succeeded"]}
    first = site.client.submit("a red circle moving left", webhook=hook, seconds=3, previews=1)
    sequel = site.client.wait(site.client.submit("a red circle moving left", inputs={"video": first.id}))
    assert clips.meaning(clips.frames_of(sequel)) == ("red", "left")
    assert [attempt.outcome for attempt in site.client.get(first).attempts] == ["succeeded"]

    node = f"farm@{site.worker('worker')['id']}"
    [tasks_run] = [stats["total"] for stats in until(Bus(site.settings).app.control.inspect([node]).stats).values()]
    assert tasks_run["farm.run_attempt"] >= 2
    with redis.from_url(site.env["FARM_REDIS_URL"]) as server:
        assert [refusal for refusal in server.acl_log() if refusal["username"] == invite_id] == []

    site.client.request("DELETE", f"/v1/invites/{invite_id}")
    assert site.process("worker").wait(60) == 1
    assert f"This worker's invite, {invite_id}, was revoked" in site.log("worker")
