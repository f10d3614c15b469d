"""HTTP to the farm: every call has a deadline, errors come back as the farm's own, and passing ones are retried."""

import hashlib
import json
import math
import os
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx2
from pydantic_core import to_jsonable_python

from farm.client.retries import FAILURES, Retries
from farm.client.transport import CONNECT_SECONDS, AsyncTransport, Transport
from farm.spec import errors
from farm.spec.admin import ACCOUNT_PATHS
from farm.spec.errors import FarmError, InvalidRequest, OverLimit, SetupError, Unavailable
from farm.spec.request_id import REQUEST_ID_HEADER, SANE_REQUEST_ID
from farm.spec.values import Value, refused

T = TypeVar("T")
V = TypeVar("V", bound=Value)
Location = str | os.PathLike[str]
Opener = Callable[[], AbstractAsyncContextManager[httpx2.Response]]

ERRORS_BY_STATUS: dict[int, type[FarmError]] = {
    401: errors.Unauthorized,
    402: errors.OverBudget,
    403: errors.Forbidden,
    404: errors.NotFound,
    409: errors.Conflict,
    413: InvalidRequest,
    422: InvalidRequest,
    429: OverLimit,
    502: Unavailable,  # From a gateway in front of an API that is restarting.
    503: Unavailable,
    504: Unavailable,
}
HOLD_SECONDS = 30
"""The longest that the farm is asked to hold a reply, by `Prefer: wait`."""
HELD_REPLY_MARGIN_SECONDS = 15
"""How much later than that the reply may come."""
POLL_SECONDS = 1.0
"""The time between reads, while the farm won't hold a reply or open a stream."""
BODY_SECONDS = 300
"""The time in which a reply of the API must arrive whole, once it has begun. A download may take longer."""
DOWNLOAD_CHUNK_BYTES = 2**20


def route(template: str, *names: str) -> str:
    """Fill in a path. A name stays one segment of it, whatever characters it has."""
    return template.format(*(quote(name, safe="") for name in names))


def idempotency_header(key: str | None = None) -> dict[str, str]:
    """The header that makes a POST safe to repeat. It has a new key, unless one is given."""
    return {"Idempotency-Key": key or uuid.uuid4().hex}


def submission_headers(key: str | None, request_id: str | None) -> dict[str, str]:
    headers = idempotency_header(key)
    if request_id is not None:
        if not SANE_REQUEST_ID.fullmatch(request_id):
            raise refused("request_id", "Use up to 128 ASCII letters, digits and any of _.:;=+/@-")
        headers[REQUEST_ID_HEADER] = request_id
    return headers


class Session:
    _new_transport: Callable[[], Transport] = AsyncTransport

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        retry_seconds: float = 10,
        account: str | None = None,
    ) -> None:
        url = url or os.environ.get("FARM_URL")
        api_key = api_key or os.environ.get("FARM_API_KEY")
        if not url or not api_key:
            raise SetupError("Set FARM_URL and FARM_API_KEY. `farm up` prints the command that sets both.")
        self.url = _checked_url(url)
        self._authorization = {"Authorization": f"Bearer {_checked_key(api_key)}"}
        self._retry_seconds = retry_seconds
        self._account = account
        self._transport = self._new_transport()

    async def close(self) -> None:
        await self._transport.close()

    async def request(self, /, method: str, path: str, **options: Any) -> Any:
        """Call any route, and return its parsed JSON. Options are those of httpx.

        A POST that may have arrived is sent again only if it has an Idempotency-Key.
        """
        repeatable = method.upper() != "POST" or "Idempotency-Key" in httpx2.Headers(options.get("headers"))
        retries = Retries(self._retry_seconds, repeatable=repeatable)
        return await self._retry(retries, partial(self._send, method, path, **options))

    async def _list(self, kind: type[V], path: str, **params: Any) -> list[V]:
        given = {name: value for name, value in params.items() if value is not None}
        reply = await self.request("GET", path, params=given)
        return [kind(**entry) for entry in reply["data"]]

    async def _post(self, path: str, body: Any = None) -> Any:
        """POST to a route that does no more when it is called twice."""
        return await self._retry(Retries(self._retry_seconds), partial(self._send, "POST", path, json=body))

    async def _wait_until(
        self, path: str, kind: type[V], ended: Callable[[V], bool], *, timeout: float, outage_seconds: float
    ) -> V:
        """Read a job or a command until it has ended or the time is up, and return the last reading."""
        deadline = time.monotonic() + timeout
        while True:
            next_read = min(time.monotonic() + POLL_SECONDS, deadline)
            retries = Retries(outage_seconds, deadline=deadline)
            reading = kind(**await self._retry(retries, partial(self._get_held, path, deadline)))
            if ended(reading) or time.monotonic() >= deadline:
                return reading
            await self._transport.sleep(max(0, next_read - time.monotonic()))

    async def _get_held(self, path: str, deadline: float) -> Any:
        """GET, and ask the farm to hold its reply. If the account has too many held, read at once instead."""
        left = max(0, deadline - time.monotonic())
        seconds = math.ceil(min(left, HOLD_SECONDS))
        timeout = httpx2.Timeout(seconds + HELD_REPLY_MARGIN_SECONDS, connect=CONNECT_SECONDS)
        try:
            return await self._send("GET", path, headers={"Prefer": f"wait={seconds}"}, timeout=timeout)
        except OverLimit:
            return await self._send("GET", path, timeout=timeout)

    async def _pause_between_polls(self) -> None:
        await self._transport.sleep(POLL_SECONDS)

    async def _retry(self, retries: Retries, attempt: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await attempt()
            except FAILURES as failure:
                await self._transport.sleep(retries.delay_after(failure))

    async def _send(self, method: str, path: str, **options: Any) -> Any:
        """Make one request to the API, and return its parsed JSON."""
        body = options.pop("json", None)
        if body is not None:
            options["content"] = json.dumps(body, default=to_jsonable_python)
            options["headers"] = {"Content-Type": "application/json", **(options.get("headers") or {})}
        async with self._open_api(method, path, **options) as response:
            content = await self._read(response)
        try:
            return json.loads(content) if content else None
        except ValueError:
            raise SetupError(f"{response.url.host} did not answer {path} with JSON. Is FARM_URL right?") from None

    def _open_api(
        self, method: str, path: str, headers: Mapping[str, str] | None = None, **options: Any
    ) -> AbstractAsyncContextManager[httpx2.Response]:
        """Open a reply of the API. This is the only place that adds the key, which must not go to the object store."""
        url = f"{self.url}/{path.removeprefix(self.url).lstrip('/')}"
        if self._account is not None and url.removeprefix(self.url).startswith(ACCOUNT_PATHS):
            params = httpx2.URL(url).params.merge(options.get("params"))
            options["params"] = params.set("account", self._account)
        return self._open(method, url, headers={**self._authorization, **(headers or {})}, **options)

    @asynccontextmanager
    async def _open(self, method: str, url: str, **options: Any) -> AsyncGenerator[httpx2.Response]:
        async with self._transport.open(method, url, **options) as response:
            if not response.is_success:
                raise _error_of(response, await self._read(response))
            yield response

    async def _read(self, response: httpx2.Response) -> bytes:
        """Read a whole body. httpx limits only each pause, which a body that trickles never reaches."""
        deadline = time.monotonic() + BODY_SECONDS
        chunks = []
        async for chunk in self._transport.chunks(response):
            if time.monotonic() > deadline:
                raise httpx2.ReadTimeout("The reply is too slow.", request=response.request)
            chunks.append(chunk)
        return b"".join(chunks)

    async def _download(self, url: str, path: Path, sha256: str | None = None) -> Path:
        """Save a link's content."""
        return await self._save(partial(self._open, "GET", url), path, sha256)

    async def _download_from_api(self, api_path: str, path: Path) -> Path:
        return await self._save(partial(self._open_api, "GET", api_path), path, sha256=None)

    async def _save(self, open_reply: Opener, path: Path, sha256: str | None) -> Path:
        """Save a reply's body. The file appears only when it is whole."""
        # The rename would put a file in place of /dev/null, or of a pipe.
        if path.exists() and not path.is_file():
            raise InvalidRequest(f"{path} is not an ordinary file. Save under another name.")
        draft = path.with_name(f".{uuid.uuid4().hex}.part")
        try:
            await self._retry(Retries(self._retry_seconds), partial(self._save_once, open_reply, draft, sha256))
            return draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    async def _save_once(self, open_reply: Opener, path: Path, sha256: str | None) -> None:
        digest = hashlib.sha256()

        def store(chunk: bytes) -> None:
            digest.update(chunk)
            file.write(chunk)

        with path.open("wb") as file:
            async with open_reply() as response:
                async for chunk in self._transport.chunks(response, DOWNLOAD_CHUNK_BYTES):
                    await self._transport.offload(partial(store, chunk))
        if sha256 and digest.hexdigest() != sha256:
            raise Unavailable("The download doesn't match its checksum. Try again.")


def _checked_url(url: str) -> str:
    url = url.strip().rstrip("/")
    try:
        parsed = httpx2.URL(url)
    except httpx2.InvalidURL as error:
        raise SetupError(f"The farm's URL is not valid: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise SetupError("The farm's URL must start with http:// or https://.")
    return url


def _checked_key(api_key: str) -> str:
    api_key = api_key.strip()
    if not (api_key and api_key.isascii() and api_key.isprintable()):
        raise SetupError("The API key has a character that no key has. Copy it again.")
    return api_key


def _error_of(response: httpx2.Response, content: bytes) -> FarmError:
    kind = ERRORS_BY_STATUS.get(response.status_code, FarmError)
    try:
        body = json.loads(content)["error"]
        error = kind(body["message"], body["param"], code=body["code"])
    except (ValueError, KeyError, TypeError):  # From a gateway or the object store.
        message = f"{response.url.host} answered {response.status_code} {response.reason_phrase}."
        error = kind(message, code="http_error")
    error.status = response.status_code
    error.request_id = response.headers.get(REQUEST_ID_HEADER)
    return error
