"""The guard on users' URLs. Requests go only to loopback servers that the test starts."""

import socket
import time
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.server.outbound import http
from farm.server.outbound.policy import Policy, Refused, is_public
from farm.spec.errors import InvalidRequest
from tests.support.harness import Receiver

LOCAL = Policy(["127.0.0.1"])
PRIVATE = """0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.169.254 172.16.0.1 192.0.0.8 192.168.1.1 198.18.0.1 224.0.0.1
255.255.255.255 :: ::1 ::7f00:1 ::ffff:10.0.0.1 64:ff9b::a00:1 2001::1 2002:7f00:1:: fc00::1 fe80::1 fec0::1 ff02::1"""


@pytest.mark.parametrize("address", PRIVATE.split())
def test_special_addresses_are_not_public(address):
    assert not is_public(ip_address(address))


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "::ffff:8.8.8.8"])
def test_ordinary_addresses_are_public(address):
    assert is_public(ip_address(address))


@given(st.ip_addresses(v=4))
def test_an_ipv6_spelling_never_opens_a_private_address(address):
    assert is_public(ip_address(f"::ffff:{address}")) == is_public(address)
    assert not is_public(ip_address(f"64:ff9b::{address}"))


def test_only_the_allowed_of_a_hosts_addresses_pass():
    policy = Policy(["10.0.0.0/8", "hooks.internal"])
    assert policy.permitted("a", ["192.168.0.1", "10.0.0.7", "8.8.8.8"]) == ["10.0.0.7", "8.8.8.8"]
    assert policy.permitted("hooks.internal", ["192.168.0.1"]) == ["192.168.0.1"]
    with pytest.raises(Refused, match="FARM_OUTBOUND_ALLOW"):
        policy.permitted("other.internal", ["192.168.0.1"])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
def test_loopback_is_refused_by_default_however_it_is_spelt(receiver, host):
    with pytest.raises(Refused):
        http.post(Policy([]), f"http://{host}:{receiver.port}/", {}, b"{}", 5)
    assert receiver.posts == []


def test_the_address_that_was_checked_is_the_one_that_is_used(receiver, monkeypatch):
    lookups, real = [], socket.getaddrinfo

    def resolver(host, *arguments, **options):
        lookups.append(host)
        return real("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    assert http.post(LOCAL, f"http://hooks.test:{receiver.port}/", {}, b"{}", 5).status_code == 204
    assert (lookups.count("hooks.test"), receiver.posts[0][0]["Host"]) == (1, f"hooks.test:{receiver.port}")


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (lambda r: r.reply(302, Location=f"http://127.0.0.2:{r.server.server_port}/"), "private address"),
        (lambda r: r.reply(302, Location="file:///nothing"), "http or https"),
        (lambda r: r.reply(302, Location="/again"), "redirects more than"),
        (lambda r: r.reply(200, b"x" * 101), "larger than"),
        (lambda r: r.reply(200, b"x" * 101, Content_Length=None), "larger than"),
        (lambda r: r.reply(404), "answered 404"),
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
