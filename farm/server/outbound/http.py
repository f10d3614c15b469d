"""Requests to users' URLs: to a checked address and no other, capped in size and in total time.

They run on asyncio because its timeout covers a whole exchange. A socket timeout would let a server that
sends one byte at a time hold a thread for ever.
"""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import cache
from pathlib import Path

import httpx2

from farm.server.outbound.policy import Policy
from farm.spec.errors import FarmError, InvalidRequest

REDIRECTS = 5


class Unreachable(FarmError):
    """Its message names the host only: the rest of a URL often holds a secret."""

    code, retry_after = "unreachable", 1


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


@asynccontextmanager
async def _client(seconds: float, url: httpx2.URL) -> AsyncIterator[httpx2.AsyncClient]:
    timeout = httpx2.Timeout(None, connect=5)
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


async def _send(
    client: httpx2.AsyncClient, policy: Policy, url: httpx2.URL, headers: Mapping[str, str], body: bytes | None = None
) -> httpx2.Response:
    host = url.raw_host.decode()
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    *others, last = policy.permitted(host, (str(entry[4][0]) for entry in found))

    async def to(address: str) -> httpx2.Response:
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
            return await to(address)
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            continue
    return await to(last)


def post(policy: Policy, url: str, headers: Mapping[str, str], body: bytes, seconds: float) -> httpx2.Response:
    """The reply's status and headers. Its body is not read, and a redirect is not followed."""

    async def exchange(target: httpx2.URL) -> httpx2.Response:
        async with (
            _client(seconds, target) as client,
            aclosing(await _send(client, policy, target, headers, body)) as r,
        ):
            return r

    return asyncio.run(exchange(policy.screen(url)))


def download(policy: Policy, url: str, path: Path, most_bytes: int, seconds: float, check: Callable[[], None]) -> None:
    """`check` is called a few times a second, and may raise to break the download off."""

    async def exchange(target: httpx2.URL) -> None:
        async with _client(seconds, target) as client:
            for _ in range(REDIRECTS + 1):
                async with aclosing(await _send(client, policy, target, {"Accept-Encoding": "identity"})) as reply:
                    if not reply.has_redirect_location:
                        return await _save(reply, target.host, path, most_bytes)
                    target = policy.screen(str(target.join(reply.headers["Location"])))
            raise InvalidRequest(f"The URL redirects more than {REDIRECTS} times.")

    async def watched() -> None:
        task = asyncio.create_task(exchange(policy.screen(url)))
        while not (await asyncio.wait([task], timeout=0.2))[0]:
            check()
        task.result()

    asyncio.run(watched())


async def _save(reply: httpx2.Response, host: str, path: Path, most_bytes: int) -> None:
    if not reply.is_success:
        passing = reply.is_server_error or reply.status_code in (408, 429)
        raise (Unreachable if passing else InvalidRequest)(f"{host} answered {reply.status_code}.")
    too_large = InvalidRequest(f"The file is larger than the limit of {most_bytes} bytes.")
    if int(reply.headers.get("Content-Length", 0)) > most_bytes:
        raise too_large
    with path.open("wb") as file:
        async for chunk in reply.aiter_raw():
            if file.tell() + len(chunk) > most_bytes:
                raise too_large
            file.write(chunk)
