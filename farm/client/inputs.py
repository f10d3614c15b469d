"""Uploads the local files that requests name as inputs."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from farm.client.session import Location, Session, once
from farm.spec import limits
from farm.spec.errors import InvalidRequest
from farm.spec.job import Job

REMOTE = ("file_", "job_", "https://", "http://", "data:")
"""How an input begins that is not a local file."""


class InputCalls(Session):
    async def upload(self, path: Location | bytes, *, idempotency_key: str | None = None) -> str:
        """The file's id, for use in `inputs`."""
        if isinstance(path, bytes):
            return await self._upload(path, len(path), idempotency_key)
        with Path(path).open("rb") as file:
            return await self._upload(file, os.fstat(file.fileno()).st_size, idempotency_key)

    async def _upload(self, content: IO[bytes] | bytes, size: int, key: str | None) -> str:
        if size > limits.FILE_BYTES:
            raise InvalidRequest(f"The limit for an upload is {limits.FILE_BYTES} bytes.", "file", code="too_large")
        return str(
            (await self.request("POST", "/v1/files", files={"file": ("file", content)}, headers=once(key)))["id"]
        )

    async def _bodies(self, requests: Iterable[Mapping[str, Any]], key: str) -> list[dict[str, Any]]:
        """A file that many requests name is uploaded once."""
        bodies = [{name: value for name, value in fields.items() if value is not None} for fields in requests]
        uploaded: dict[Any, str] = {}
        for body in (body for body in bodies if isinstance(body.get("inputs"), Mapping)):
            body["inputs"] = inputs = dict(body["inputs"])
            for name, source in inputs.items():
                if isinstance(source, os.PathLike | bytes):
                    if source not in uploaded:
                        uploaded[source] = await self.upload(source, idempotency_key=key)
                    inputs[name] = uploaded[source]
                elif isinstance(source, Job):
                    inputs[name] = source.id
                elif isinstance(source, str) and not source.startswith(REMOTE):
                    # A program that passes on its own users' text must not thereby upload its machine's files.
                    advice = "Text must be a file id, a job id or a URL. Give a local file as a pathlib.Path."
                    raise InvalidRequest(f"inputs.{name}: {advice}", f"inputs.{name}")
        return bodies
