"""Runs each test of the client twice: with `Client`, and with `AsyncClient`."""

import asyncio
from collections.abc import AsyncGenerator

import pytest

from farm import AsyncClient, Client


class Awaited:
    """An AsyncClient, each of whose calls is run to its end on one loop."""

    def __init__(self, runner, client):
        self._runner = runner
        self._client = client

    def __getattr__(self, name):
        async def call(*arguments, **options):
            result = getattr(self._client, name)(*arguments, **options)
            if isinstance(result, AsyncGenerator):
                return [item async for item in result]
            return await result

        return lambda *arguments, **options: self._runner.run(call(*arguments, **options))


@pytest.fixture(params=["blocking", "async"])
def connect(request):
    """Makes clients from the arguments of `Client`, and closes them after the test."""
    clients = []

    def make(*arguments, **options):
        if request.param == "blocking":
            client = Client(*arguments, **options)
        else:
            client = Awaited(runner, AsyncClient(*arguments, **options))
        clients.append(client)
        return client

    with asyncio.Runner() as runner:
        yield make
        for client in clients:
            client.close()
