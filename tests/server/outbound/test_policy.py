"""Which addresses a user's URL may reach. Nothing here touches the network."""

from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from farm.server.outbound.policy import Policy, Refused, is_public

PRIVATE = """
    0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.169.254 172.16.0.1 192.0.0.8 192.168.1.1
    198.18.0.1 224.0.0.1 255.255.255.255
    :: ::1 ::7f00:1 ::ffff:10.0.0.1 64:ff9b::a00:1 2001::1 2002:7f00:1:: fc00::1 fe80::1 fec0::1 ff02::1
"""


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
