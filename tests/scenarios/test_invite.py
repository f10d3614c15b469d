"""A worker on another machine, played by a network namespace, joins with nothing but its invite."""

import shutil
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import psycopg
import pytest
import redis
from dotenv import dotenv_values

from farm.cli.local.children import Program
from farm.server.settings import Settings
from farm.server.storage.bucket import Bucket
from farm.spec.errors import NotFound, SetupError
from tests.support import clips
from tests.support.harness import until

HOST = "127.0.0.2"
ISOLATE = ["unshare", "--user", "--map-root-user", "--net"]
# The namespace has no link to the outside. It hands its listening sockets to the test, which is the tunnel's far end.
ELSEWHERE = f"""
import os, socket, subprocess, sys
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
listeners = [socket.create_server(("{HOST}", int(port))) for port in sys.argv[3:]]
socket.send_fds(socket.socket(fileno=int(sys.argv[1])), [b"."], [listener.fileno() for listener in listeners])
os.execv(sys.executable, [sys.executable, "-m", "farm", "worker", "--env-file", sys.argv[2]])
"""


def spawn(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()


def pour(source, sink):
    with suppress(OSError), source:
        while data := source.recv(2**16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def tunnel(listener):
    with suppress(OSError):
        while near := listener.accept()[0]:
            far = socket.create_connection(("127.0.0.1", listener.getsockname()[1]))
            spawn(pour, near, far)
            spawn(pour, far, near)


def invite(site, path, **fields):
    issued = site.client.request("POST", "/v1/invites", json={"name": "studio", **fields})
    path.write_text(issued["env"])
    return issued["id"], dotenv_values(path)


def test_an_invited_worker_renders_from_another_network_until_it_is_revoked(site, tmp_path, receiver):
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("This machine has no `unshare` or no `ip`.")
    if (trial := subprocess.run([*ISOLATE, "true"], capture_output=True, text=True)).returncode:
        pytest.skip(f"This machine refuses a network namespace: {trial.stderr.strip()}")
    site.start("api", "keeper", journal_seconds=0.1)
    invite_id, env = invite(site, path := tmp_path / "worker.env", host=HOST)
    ports = [str(urlsplit(env[f"FARM_{name}"]).port) for name in ("DATABASE_URL", "REDIS_URL", "S3_ENDPOINT")]
    bare = {name: value for name, value in site.environment().items() if not name.startswith("FARM_")}
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = [*ISOLATE, sys.executable, "-c", ELSEWHERE, str(theirs.fileno()), str(path), *ports]
        options = {"env": bare | {"FARM_JOURNAL_SECONDS": "0.1"}, "pass_fds": [theirs.fileno()]}
        site.launch(Program("worker", command, options=options))
        ours.settimeout(60)
        listeners = [socket.socket(fileno=number) for number in socket.recv_fds(ours, 1, 3)[1]]
    for listener in listeners:
        spawn(tunnel, listener)
    site.wait_for("worker")

    hook = {"url": receiver.url, "events": ["job.started", "job.progress", "job.segment", "job.succeeded"]}
    first = site.client.submit("a red circle moving left", webhook=hook, seconds=3, previews=1)
    sequel = site.client.wait(site.client.submit("a red circle moving left", inputs={"video": first.id}))
    assert clips.meaning(clips.frames_of(sequel)) == ("red", "left")
    assert [attempt.outcome for attempt in site.client.get(first).attempts] == ["succeeded"]
    with redis.from_url(site.env["FARM_REDIS_URL"]) as server:
        assert [entry for entry in server.acl_log() if entry["username"] == invite_id] == []
        assert any(client["user"] == invite_id and client["psub"] == "1" for client in server.client_list())
        server.acl_deluser(invite_id)  # as a restart would
        until(lambda: invite_id in server.acl_users())

    site.client.request("DELETE", f"/v1/invites/{invite_id}")
    job = site.client.submit("red")
    until(lambda: site.client.get(job).waiting == "No worker is running.")
    assert site.client.get(job).attempts == []
    for listener in listeners:
        listener.shutdown(socket.SHUT_RDWR)
        listener.close()


def test_an_invite_holds_none_of_the_farms_secrets_and_cant_administer_it(api_only, tmp_path):
    invite_id, env = invite(api_only, tmp_path / "worker.env")
    own = api_only.servers.identity
    for secret in (api_only.key, own.postgres_password, own.valkey_password, own.s3_secret_key, own.garage_admin_token):
        assert secret not in str(env)
    assert urlsplit(env["FARM_DATABASE_URL"]).password not in str(api_only.sql("SELECT * FROM invites"))
    bucket = Bucket(Settings(**{name[5:].lower(): value for name, value in env.items()}))
    bucket.check()
    with psycopg.connect(env["FARM_DATABASE_URL"], autocommit=True) as db, redis.from_url(env["FARM_REDIS_URL"]) as bus:
        for statement in [
            "SELECT * FROM keys",
            "UPDATE keys SET admin = true",
            "SELECT * FROM sessions",
            "SELECT webhook_secret FROM accounts",
            "SELECT link_secret FROM accounts",
            "UPDATE accounts SET max_running = 1",
            "UPDATE models SET source = 'someone/else'",
            "UPDATE commands SET action = 'sleep'",
            "DELETE FROM jobs",
            "DELETE FROM loras",
            "SELECT * FROM invites",
            "CREATE ROLE another",
        ]:
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                db.execute(statement)
        another_apps = ["GET my-farm-key", "HGETALL unacked", "SMEMBERS _kombu.binding.celery"]
        for command in ["FLUSHDB", "ACL USERS", "CONFIG GET *", "PUBLISH /0.farm.pidbox {}", *another_apps]:
            with pytest.raises(redis.exceptions.NoPermissionError):
                bus.execute_command(*command.split())

        assert [found["id"] for found in api_only.client.request("GET", "/v1/invites")["data"]] == [invite_id]
        api_only.client.request("DELETE", f"/v1/invites/{invite_id}")
        with pytest.raises(psycopg.OperationalError):
            db.execute("SELECT 1")
        with pytest.raises(redis.RedisError):
            bus.ping()
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(env["FARM_DATABASE_URL"])
    with pytest.raises(SetupError):
        bucket.check()
    with pytest.raises(NotFound):
        api_only.client.request("DELETE", f"/v1/invites/{invite_id}")
