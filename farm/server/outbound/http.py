"""Requests to users' URLs: to a checked address and no other, capped in size and in total time.

They run on asyncio because its timeout covers a whole exchange. A socket timeout would let a server that
sends one byte at a time hold a thread for ever.
"""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from functools import cache, partial
from pathlib import Path

import httpx2

from farm.server.outbound.policy import Policy
from farm.spec.errors import FarmError, InvalidRequest

REDIRECTS = 5
CONNECT_SECONDS = 5
CHECK_SECONDS = 0.2


class Unreachable(FarmError):
    """A URL gave no good answer for now. The message names only the host: the rest may be secret."""

    code = "unreachable"
    retry_after = 1


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


@asynccontextmanager
async def _client(seconds: float, url: httpx2.URL) -> AsyncIterator[httpx2.AsyncClient]:
    timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
    # Connections are pooled by address, so a kept one could serve a host whose certificate was never checked.
    limits = httpx2.Limits(max_keepalive_connections=0)
    try:
        async with (
            asyncio.timeout(seconds),
            httpx2.AsyncClient(verify=_tls(), trust_env=False, timeout=timeout, limits=limits) as client,
        ):
            yield client
    except TimeoutError:
        raise Unreachable(f"{url.host} did not finish within {seconds:g} s.") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, socket.gaierror, UnicodeError) as error:
        raise Unreachable(f"{url.host} could not be reached ({type(error).__name__}).") from None


async def _resolve(host: str) -> list[str]:
    """Look a host up on a thread that nobody waits for, so that a slow name server can't outlast a timeout."""
    executor = ThreadPoolExecutor(max_workers=1)
    lookup = partial(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    try:
        found = await asyncio.get_running_loop().run_in_executor(executor, lookup)
    finally:
        executor.shutdown(wait=False)
    return [str(socket_address[0]) for *_, socket_address in found]


async def _send(
    client: httpx2.AsyncClient, policy: Policy, url: httpx2.URL, headers: Mapping[str, str], body: bytes | None = None
) -> httpx2.Response:
    """Send a GET, or a POST if there is a body, to the first permitted address that connects."""
    host = url.raw_host.decode()
    *others, last = policy.permitted(host, await _resolve(host))

    async def send_to(address: str) -> httpx2.Response:
        request = client.build_request(
            "GET" if body is None else "POST",
            url.copy_with(host=address),
            content=body,
            headers={"Host": url.netloc.decode(), "User-Agent": "diffusion-farm", **headers},
            extensions={"sni_hostname": host},
        )
        return await client.send(request, stream=True)

    for address in others:
        try:
            return await send_to(address)
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            continue
    return await send_to(last)


def post(policy: Policy, url: str, headers: Mapping[str, str], body: bytes, seconds: float) -> httpx2.Response:
    """Post a body, and return the reply's status and headers. A redirect is not followed."""

    async def exchange(target: httpx2.URL) -> httpx2.Response:
        async with _client(seconds, target) as client:
            reply = await _send(client, policy, target, headers, body)
            await reply.aclose()
            return reply

    return asyncio.run(exchange(policy.screen(url)))


def download(
    policy: Policy,
    url: str,
    path: Path,
    most_bytes: int,
    seconds: float,
    check: Callable[[], None],
    on_size: Callable[[int], None] = lambda size: None,
) -> None:
    """Save what a URL holds. Either callback may raise to break the download off.

    `check` is called a few times a second. `on_size` is given the size that the server announces,
    before any byte is written; if it announces none and a write fails, the size so far.
    """

    async def exchange(target: httpx2.URL) -> None:
        async with _client(seconds, target) as client:
            for _ in range(REDIRECTS + 1):
                reply = await _send(client, policy, target, {"Accept-Encoding": "identity"})
                async with aclosing(reply):
                    if not reply.has_redirect_location:
                        _require_success(reply, target.host)
                        return await _save(reply, path, most_bytes, on_size)
                    target = policy.screen(str(target.join(reply.headers["Location"])))
            raise InvalidRequest(f"The URL redirects more than {REDIRECTS} times.")

    async def exchange_while_wanted() -> None:
        task = asyncio.create_task(exchange(policy.screen(url)))
        while not task.done():
            check()
            await asyncio.wait([task], timeout=CHECK_SECONDS)
        task.result()

    asyncio.run(exchange_while_wanted())


def _require_success(reply: httpx2.Response, host: str) -> None:
    if reply.is_success:
        return
    message = f"{host} answered {reply.status_code}."
    if reply.is_server_error or reply.status_code in (408, 429):
        raise Unreachable(message)
    raise InvalidRequest(message)


async def _save(reply: httpx2.Response, path: Path, most_bytes: int, on_size: Callable[[int], None]) -> None:
    announced = int(reply.headers.get("Content-Length", 0))
    _require_within(announced, most_bytes)
    if announced:
        on_size(announced)
    received = 0
    try:
        with path.open("wb") as file:
            async for chunk in reply.aiter_raw():
                received += len(chunk)
                _require_within(received, most_bytes)
                file.write(chunk)
    except OSError:
        if not announced:
            on_size(received)
        raise


def _require_within(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise InvalidRequest(f"The file is larger than the limit of {most_bytes} bytes.")
