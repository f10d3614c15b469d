"""Uploads the local files that requests name, as inputs or as scenes' pictures."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from farm.client.session import Location, Session, idempotency_header, route
from farm.spec import limits
from farm.spec.admin import File
from farm.spec.errors import InvalidRequest
from farm.spec.job import Job
from farm.spec.request import is_well_formed, param_of, sources_in, with_sources_in

REMOTE = ("file_", "job_", "@", "https://", "http://", "data:")
"""How an input begins that is not a local file."""


class InputCalls(Session):
    async def upload(self, path: Location | bytes, *, idempotency_key: str | None = None) -> str:
        """Upload a file, and return its id for use in `inputs`."""
        if isinstance(path, bytes):
            return await self._upload(path, len(path), idempotency_key)
        with Path(path).open("rb") as file:
            return await self._upload(file, os.fstat(file.fileno()).st_size, idempotency_key)

    async def files(self) -> list[File]:
        """List the account's uploads, newest first."""
        return await self._list(File, "/v1/files")

    async def delete_file(self, file_id: str) -> None:
        await self.request("DELETE", route("/v1/files/{}", file_id))

    async def _upload(self, content: IO[bytes] | bytes, size: int, key: str | None) -> str:
        if size > limits.FILE_BYTES:
            raise InvalidRequest(f"The limit for an upload is {limits.FILE_BYTES} bytes.", "file", code="too_large")
        files = {"file": ("file", content)}
        reply = await self.request("POST", "/v1/files", files=files, headers=idempotency_header(key))
        return str(reply["id"])

    async def _bodies(self, requests: Iterable[Mapping[str, Any]], key: str | None) -> list[dict[str, Any]]:
        """The requests as the API takes them. A file that many of them name is uploaded once.

        With no idempotency key, none is uploaded, and an empty data URL stands for each.
        """
        uploaded: dict[Location | bytes, str] = {}

        async def as_text(name: str, source: Any) -> Any:
            if isinstance(source, os.PathLike | bytes):
                if key is None:
                    return "data:,"
                if source not in uploaded:
                    uploaded[source] = await self.upload(source, idempotency_key=key)
                return uploaded[source]
            if isinstance(source, Job):
                return source.id
            if isinstance(source, str) and not source.startswith(REMOTE):
                # A program that passes on its own users' text must not thereby upload its machine's files.
                advice = "Text must be a file id, a job id or a URL. Give a local file as a pathlib.Path."
                raise InvalidRequest(f"{param_of(name)}: {advice}", param_of(name))
            return source

        bodies = []
        for fields in requests:
            body = {name: value for name, value in fields.items() if value is not None}
            if isinstance(body.get("reuse"), Job):
                body["reuse"] = body["reuse"].id
            if is_well_formed(body):  # or else the API says what is wrong with it
                texts = {name: await as_text(name, source) for name, source in sources_in(body).items()}
                body = with_sources_in(body, texts)
            bodies.append(body)
        return bodies
