"""One account can occupy only its own part of an API process."""

import resource
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest

from tests.support.fake_worker import FakeWorker
from tests.support.harness import until

MOST_HELD = 1024
MOST_CONNECTIONS = 4


@pytest.fixture
def greedy(api_only):
    return FakeWorker(api_only).account(secrets.token_hex(4), requests_per_second=10**6)


def bearer(account):
    return {"Authorization": f"Bearer {account.key}"}


def open_stream(site, key, job_id):
    connection = socket.create_connection(("127.0.0.1", urlsplit(site.url).port), timeout=60)
    head = f"GET /v1/jobs/{job_id}/events HTTP/1.1\r\nHost: farm\r\nAuthorization: Bearer {key}\r\n\r\n"
    connection.sendall(head.encode())
    return connection


@pytest.mark.slow
def test_an_account_at_its_limit_of_held_requests_is_refused_alone(api_only, greedy):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8 * MOST_HELD), hard))
    job_id = greedy.submit()
    waiting = bearer(greedy) | {"Prefer": "wait=1"}
    with ExitStack() as stack:
        streams = [stack.enter_context(open_stream(api_only, greedy.key, job_id)) for _ in range(MOST_HELD)]
        assert {stream.recv(12) for stream in streams} == {b"HTTP/1.1 200"}

        with open_stream(api_only, greedy.key, job_id) as one_more:
            assert one_more.recv(12) == b"HTTP/1.1 429"
        for path in ("/v1/jobs", "/v1/videos/sync", "/v1/images/generations"):
            refusal = api_only.http.post(path, json={"prompt": "red"}, headers=waiting)
            assert refusal.status_code == 429
            assert str(MOST_HELD) in refusal.json()["error"]["message"]
        assert len(api_only.sql("SELECT id FROM jobs")) == 1

        assert api_only.http.get(f"/v1/jobs/{job_id}", headers=bearer(greedy)).is_success
        with open_stream(api_only, api_only.key, api_only.client.submit("red").id) as another_accounts:
            assert another_accounts.recv(12) == b"HTTP/1.1 200"

        streams[0].close()
        until(lambda: api_only.http.get(f"/v1/jobs/{job_id}", headers=waiting).is_success, 8)


def test_an_account_whose_statements_wait_leaves_connections_for_others(api_only, greedy):
    job_id = greedy.submit()
    blocked = "SELECT FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()"
    with ThreadPoolExecutor(12) as pool:
        with api_only.db.connect() as blocker, blocker.transaction():
            blocker.execute("SELECT FROM jobs FOR UPDATE")
            path = f"/v1/jobs/{job_id}/cancel"
            cancels = [pool.submit(api_only.http.post, path, headers=bearer(greedy)) for _ in range(12)]
            until(lambda: len(api_only.sql(blocked)) >= MOST_CONNECTIONS)
            assert api_only.http.get("/v1/jobs").is_success
            assert len(api_only.sql(blocked)) == MOST_CONNECTIONS
        assert {cancel.result().status_code for cancel in cancels} == {200}
