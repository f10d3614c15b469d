"""HTTP to the farm: errors come back as the farm's own, and passing trouble is retried where that is safe."""

import hashlib
import json
import os
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import quote

import httpx2
from pydantic_core import to_jsonable_python

from farm.client.wire import LoopWire, Wire
from farm.spec import errors
from farm.spec.errors import FarmError, SetupError, Unavailable
from farm.spec.values import Value

V = TypeVar("V", bound=Value)
Location = str | os.PathLike[str]

BY_STATUS: dict[int, type[FarmError]] = {
    401: errors.Unauthorized,
    403: errors.Forbidden,
    404: errors.NotFound,
    409: errors.Conflict,
    413: errors.InvalidRequest,
    422: errors.InvalidRequest,
    429: errors.OverLimit,
    502: Unavailable,  # a gateway in front of an API that is restarting
    503: Unavailable,
    504: Unavailable,
}
POLL_SECONDS = 30
NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout)
TROUBLE = (FarmError, httpx2.TransportError)


def route(template: str, *names: str) -> str:
    """A name stays one segment of the path, whatever is in it."""
    return template.format(*(quote(name, safe="") for name in names))


def once(key: str | None = None) -> dict[str, str]:
    return {"Idempotency-Key": key or uuid.uuid4().hex}


class Patience:
    """Sits out trouble that may pass, for a limited time since things last worked."""

    def __init__(self, seconds: float, repeatable: bool = True) -> None:
        self._seconds, self._repeatable = seconds, repeatable
        self.reset()

    def reset(self) -> None:
        self._since: float | None = None

    def pause(self, error: FarmError | httpx2.TransportError) -> float:
        """How long to sleep before the next try. Raises if there should be none."""
        harmless = self._repeatable or isinstance(error, NEVER_SENT)
        if isinstance(error, httpx2.TransportError):
            where, cause = error.request.url.netloc.decode(), type(error).__name__
            error = Unavailable(
                f"Could not reach {where} ({cause}). Is the farm up, and FARM_URL right?"
                if harmless
                else f"{where} did not answer ({cause}). Look whether the request took effect before you repeat it."
            )
        elif error.code in ("unavailable", "rate_limited"):  # the farm's own word that it did nothing
            harmless = True
        self._since = self._since or time.monotonic()
        waited = time.monotonic() - self._since
        if not harmless or error.retry_after is None or error.code == "queue_full" or waited >= self._seconds:
            raise error from None
        return min(0.1 + waited / 2, error.retry_after)


class Session:
    _new_wire: Callable[[], Wire] = LoopWire

    def __init__(self, url: str | None = None, api_key: str | None = None, *, retry_seconds: float = 10) -> None:
        url, api_key = url or os.environ.get("FARM_URL"), api_key or os.environ.get("FARM_API_KEY")
        if not url or not api_key:
            raise SetupError("Set FARM_URL and FARM_API_KEY. `farm up` prints the command that sets both.")
        self.url, api_key = url.strip().rstrip("/"), api_key.strip()
        try:
            parsed = httpx2.URL(self.url)
        except httpx2.InvalidURL as error:
            raise SetupError(f"The farm's URL is not valid: {error}") from None
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise SetupError("The farm's URL must start with http:// or https://.")
        if not (api_key.isascii() and api_key.isprintable() and api_key):
            raise SetupError("The API key has a character that no key has. Copy it again.")
        self._authorization = {"Authorization": f"Bearer {api_key}"}
        self._retry_seconds = retry_seconds
        self._wire = self._new_wire()

    async def close(self) -> None:
        await self._wire.close()

    async def request(self, /, method: str, path: str, **options: Any) -> Any:
        """Any route, as parsed JSON. Options are those of httpx.

        A POST that may have arrived is sent again only if it has an Idempotency-Key.
        """
        repeatable = method.upper() != "POST" or "Idempotency-Key" in httpx2.Headers(options.get("headers"))
        return await self._send(Patience(self._retry_seconds, repeatable), method, path, **options)

    async def _list(self, kind: type[V], path: str, **params: Any) -> list[V]:
        given = {name: value for name, value in params.items() if value is not None}
        return [kind(**entry) for entry in (await self.request("GET", path, params=given))["data"]]

    async def _post(self, path: str, body: Any = None) -> Any:
        """For a route that does no more when it is called twice."""
        return await self._send(Patience(self._retry_seconds), "POST", path, json=body)

    async def _send(self, patience: Patience, method: str, path: str, **options: Any) -> Any:
        if (body := options.pop("json", None)) is not None:
            options["content"] = json.dumps(body, default=to_jsonable_python)
            options["headers"] = {"Content-Type": "application/json", **(options.get("headers") or {})}
        while True:
            try:
                async with self._open(method, path, **options) as response:
                    content = await self._wire.read(response)
                return json.loads(content) if content else None
            except json.JSONDecodeError:
                raise SetupError(f"{response.url.host} did not answer {path} with JSON. Is FARM_URL right?") from None
            except TROUBLE as error:
                await self._wire.sleep(patience.pause(error))

    def _open(
        self, method: str, path: str, headers: Mapping[str, str] | None = None, **options: Any
    ) -> AbstractAsyncContextManager[httpx2.Response]:
        """The only place that adds the key, which must not go to the object store."""
        url = f"{self.url}/{path.removeprefix(self.url).lstrip('/')}"
        return self._checked(method, url, headers={**self._authorization, **(headers or {})}, **options)

    @asynccontextmanager
    async def _checked(self, method: str, url: str, **options: Any) -> AsyncGenerator[httpx2.Response]:
        async with self._wire.open(method, url, **options) as response:
            if not response.is_success:
                await self._wire.read(response)
                raise _error_of(response)
            yield response

    async def _fetch(self, url: str, path: Path, sha256: str | None) -> Path:
        """The file appears only when it is whole."""
        if path.exists() and not path.is_file():  # the rename would put a file in place of /dev/null, or of a pipe
            raise errors.InvalidRequest(f"{path} is not an ordinary file. Save under another name.")
        patience, draft = Patience(self._retry_seconds), path.with_name(f".{uuid.uuid4().hex}.part")
        try:
            while True:
                digest = hashlib.sha256()
                try:
                    with draft.open("wb") as file:
                        async with self._checked("GET", url) as response:
                            async for chunk in self._wire.chunks(response):
                                await self._wire.offload(partial(_absorb, chunk, file, digest))
                    if sha256 and digest.hexdigest() != sha256:
                        raise Unavailable("The download doesn't match its checksum. Try again.")
                    return draft.replace(path)
                except TROUBLE as error:
                    await self._wire.sleep(patience.pause(error))
        finally:
            draft.unlink(missing_ok=True)


def _absorb(chunk: bytes, file: IO[bytes], digest: "hashlib._Hash") -> None:
    digest.update(chunk)
    file.write(chunk)


def _error_of(response: httpx2.Response) -> FarmError:
    kind = BY_STATUS.get(response.status_code, FarmError)
    try:
        said = response.json()["error"]
        error = kind(said["message"], said["param"], code=said["code"])
    except (ValueError, KeyError, TypeError):
        error = kind(
            f"{response.url.host} answered {response.status_code} {response.reason_phrase}.", code="http_error"
        )
    error.status = response.status_code
    return error
