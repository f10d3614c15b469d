"""The few things that a client waits for, done by an event loop or by blocking. Everything else is written once."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Protocol, TypeVar, cast

import httpx2

T = TypeVar("T")
Item = TypeVar("Item")
CONCURRENCY = 4
"""How many items `map` works on at once."""
CONNECT_SECONDS = 5
SILENCE_SECONDS = 60
HTTP_OPTIONS: Any = {
    "timeout": httpx2.Timeout(SILENCE_SECONDS, connect=CONNECT_SECONDS),
    # A proxy named in the environment can't reach a local farm.
    "mounts": {"all://127.0.0.1": None},
    # Each `wait` holds a connection, and a cap would make the next call wait behind them.
    "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=20),
}


class Transport(Protocol):
    def open(self, method: str, url: str, **options: Any) -> AbstractAsyncContextManager[httpx2.Response]: ...
    def chunks(self, response: httpx2.Response, size: int | None = None) -> AsyncIterator[bytes]: ...
    def events(self, response: httpx2.Response) -> AsyncIterator[httpx2.ServerSentEvent]: ...
    async def offload(self, work: Callable[[], T]) -> T: ...
    async def map(self, work: Callable[[Item], Awaitable[T]], items: Iterable[Item]) -> list[T]: ...
    async def sleep(self, seconds: float) -> None: ...
    async def close(self) -> None: ...


class AsyncTransport:
    """Waits on asyncio's event loop."""

    def __init__(self) -> None:
        self._http = httpx2.AsyncClient(**HTTP_OPTIONS)

    def open(self, method: str, url: str, **options: Any) -> AbstractAsyncContextManager[httpx2.Response]:
        return self._http.stream(method, url, **options)

    def chunks(self, response: httpx2.Response, size: int | None = None) -> AsyncIterator[bytes]:
        return response.aiter_bytes(size)

    def events(self, response: httpx2.Response) -> AsyncIterator[httpx2.ServerSentEvent]:
        return aiter(httpx2.EventSource(response))

    async def offload(self, work: Callable[[], T]) -> T:
        return await asyncio.to_thread(work)

    async def map(self, work: Callable[[Item], Awaitable[T]], items: Iterable[Item]) -> list[T]:
        slots = asyncio.Semaphore(CONCURRENCY)

        async def in_turn(item: Item) -> T:
            async with slots:
                return await work(item)

        tasks = [asyncio.create_task(in_turn(item)) for item in items]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._http.aclose()


def run_to_end(work: Awaitable[T]) -> T:
    """Run a coroutine that never suspends, with no event loop."""
    try:
        next(work.__await__())
    except StopIteration as end:
        return cast(T, end.value)
    raise RuntimeError("A client's coroutine may wait only through its transport.")


class BlockingTransport:
    """Its coroutines block and never suspend, so whatever awaits only them runs to its end with no event loop."""

    def __init__(self) -> None:
        self._http = httpx2.Client(**HTTP_OPTIONS)

    @asynccontextmanager
    async def open(self, method: str, url: str, **options: Any) -> AsyncGenerator[httpx2.Response]:
        with self._http.stream(method, url, **options) as response:
            yield response

    async def chunks(self, response: httpx2.Response, size: int | None = None) -> AsyncIterator[bytes]:
        for chunk in response.iter_bytes(size):
            yield chunk

    async def events(self, response: httpx2.Response) -> AsyncIterator[httpx2.ServerSentEvent]:
        for event in httpx2.EventSource(response):
            yield event

    async def offload(self, work: Callable[[], T]) -> T:
        return work()

    async def map(self, work: Callable[[Item], Awaitable[T]], items: Iterable[Item]) -> list[T]:
        with ThreadPoolExecutor(CONCURRENCY) as pool:
            return list(pool.map(lambda item: run_to_end(work(item)), items))

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def close(self) -> None:
        self._http.close()
