"""Requests to users' URLs. They go only to loopback servers that the test starts."""

import socket
import threading
import time

import pytest

from farm.server.outbound import http
from farm.server.outbound.policy import Policy, Refused
from farm.spec.errors import InvalidRequest
from tests.support.harness import Receiver

LOCAL = Policy(["127.0.0.1"])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
def test_loopback_is_refused_by_default_however_it_is_spelt(receiver, host):
    with pytest.raises(Refused):
        http.post(Policy([]), f"http://{host}:{receiver.port}/", {}, b"{}", 5)
    assert receiver.posts == []


def test_the_address_that_was_checked_is_the_one_that_is_used(receiver, monkeypatch):
    lookups = []
    real_resolver = socket.getaddrinfo

    def resolver(host, *arguments, **options):
        lookups.append(host)
        return real_resolver("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    assert http.post(LOCAL, f"http://hooks.test:{receiver.port}/", {}, b"{}", 5).status_code == 204
    headers, _, _ = receiver.posts[0]
    assert headers["Host"] == f"hooks.test:{receiver.port}"
    assert lookups.count("hooks.test") == 1


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (
            lambda request: request.reply(302, Location=f"http://127.0.0.2:{request.server.server_port}/"),
            "private address",
        ),
        (lambda request: request.reply(302, Location="file:///nothing"), "http or https"),
        (lambda request: request.reply(302, Location="/again"), "redirects more than"),
        (lambda request: request.reply(200, b"x" * 101), "larger than"),
        (lambda request: request.reply(200, b"x" * 101, Content_Length=None), "larger than"),
        (lambda request: request.reply(404), "answered 404"),
    ],
)
def test_a_download_is_checked_at_every_hop_and_capped(tmp_path, answer, complaint):
    with Receiver(answer) as server, pytest.raises(InvalidRequest, match=complaint):
        http.download(LOCAL, server.url, tmp_path / "file", 100, 5, lambda: None)


def test_a_server_that_drips_runs_out_of_time_and_the_error_keeps_the_urls_secret():
    def drip(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nX: ")
        for _ in range(200):
            request.wfile.write(b"x")
            time.sleep(0.05)

    with Receiver(drip) as server, pytest.raises(http.Unreachable, match="did not finish") as caught:
        http.post(LOCAL, f"{server.url}/?token=hush", {}, b"{}", 0.5)
    assert "hush" not in caught.value.message


def test_a_name_server_that_never_answers_does_not_outlast_the_time_limit(monkeypatch):
    request_over = threading.Event()
    lookup_over = threading.Event()

    def silent_resolver(*arguments, **options):
        request_over.wait(10)
        lookup_over.set()
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", silent_resolver)
    with pytest.raises(http.Unreachable, match="did not finish"):
        http.post(LOCAL, "http://hooks.test/", {}, b"{}", 0.1)
    assert not lookup_over.is_set()
    request_over.set()
