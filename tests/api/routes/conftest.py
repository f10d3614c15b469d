"""Fixtures for the routes' tests."""

import secrets

import pytest

from farm import Client


@pytest.fixture
def account(api_only):
    """A new ordinary account: its client, and its key as issued."""
    issued = api_only.client.request("POST", "/v1/keys", json={"name": secrets.token_hex(4)})
    with Client(api_only.url, issued["key"], retry_seconds=0) as client:
        yield client, issued
