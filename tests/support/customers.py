"""Accounts that a test makes for itself."""

import secrets
from contextlib import contextmanager, suppress

from farm.client import Client
from farm.spec.errors import NotFound


@contextmanager
def customer(site, **limits):
    """The client of a new account, with the account's `name`. The account is erased afterwards."""
    name = f"customer-{secrets.token_hex(4)}"
    issued = site.client.create_key(name)
    if limits:
        site.client.set_limits(name, **limits)
    try:
        with Client(site.url, issued.key) as client:
            client.name = name
            client.key = issued.key
            yield client
    finally:
        with suppress(NotFound):
            site.client.erase_account(name)
