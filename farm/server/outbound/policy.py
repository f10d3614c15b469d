"""Which addresses a user's URL may reach. Nothing here touches the network."""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

import httpx2

from farm.spec.errors import InvalidRequest

Address = IPv4Address | IPv6Address

GLOBAL_UNICAST = IPv6Network("2000::/3")
# Relays and special ranges that some releases of Python call global.
SPECIAL = [ip_network(net) for net in ("192.0.0.0/24", "192.88.99.0/24", "2001::/23", "2002::/16", "3fff::/20")]


class Refused(InvalidRequest):
    code = "address_refused"


def _unmapped(address: Address) -> Address:
    """The IPv4 address that an address such as ::ffff:10.0.0.1 stands for; any other as it is."""
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        return address.ipv4_mapped
    return address


def is_public(address: Address) -> bool:
    address = _unmapped(address)
    if not address.is_global or address.is_multicast:
        return False
    if address.version == 6 and address not in GLOBAL_UNICAST:
        return False
    return not any(address in network for network in SPECIAL)


class Policy:
    """Public addresses, plus the hosts and networks that the operator allows."""

    def __init__(self, allowed: Iterable[str]) -> None:
        self._hosts: set[str] = set()
        self._networks: list[IPv4Network | IPv6Network] = []
        for entry in allowed:
            try:
                self._networks.append(ip_network(entry, strict=False))
            except ValueError:
                self._hosts.add(entry)

    def permitted(self, host: str, addresses: Iterable[str]) -> list[str]:
        """Those of a host's addresses that may be contacted. Raises Refused if there are none."""
        parsed = [_unmapped(ip_address(address)) for address in addresses]
        passed = [str(address) for address in parsed if self._allows(host, address)]
        if not passed:
            raise Refused(f"{host} is a private address. An operator can allow it with FARM_OUTBOUND_ALLOW={host}.")
        return passed

    def _allows(self, host: str, address: Address) -> bool:
        if host in self._hosts or is_public(address):
            return True
        return any(address in network for network in self._networks)

    def screen(self, url: str) -> httpx2.URL:
        """Parse a URL, and refuse it if that needs no lookup. Each request checks the real addresses again."""
        try:
            parsed = httpx2.URL(url)
            host = parsed.host
        except (httpx2.InvalidURL, UnicodeError):
            raise Refused("This is not a valid URL.") from None
        if parsed.scheme not in ("http", "https") or not host or (parsed.port or 0) > 65535:
            raise Refused("Give an http or https URL with a host.")
        if known := _addresses_without_lookup(host):
            self.permitted(host, known)
        return parsed


def _addresses_without_lookup(host: str) -> list[str]:
    if host == "localhost":
        return ["127.0.0.1", "::1"]
    try:
        ip_address(host)
    except ValueError:
        return []
    return [host]
