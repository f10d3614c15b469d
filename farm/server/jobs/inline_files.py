"""The files that come inside a submission, as data URLs. Each is stored as a file, and is deleted with its job."""

import base64
import io
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import IO
from urllib.parse import unquote_to_bytes

from farm.server.db import Database, Tx
from farm.server.storage import files, ledger
from farm.server.storage.bucket import Bucket
from farm.spec.errors import Unavailable
from farm.spec.request import JobRequest, param_of
from farm.spec.values import new_id, refused

UNQUOTE_CHARACTERS = 2**16


class InlineFiles:
    """Those of one submission. They become files in the transaction that makes its jobs, or not at all."""

    def __init__(self, db: Database, bucket: Bucket) -> None:
        self._db = db
        self._bucket = bucket
        self._written: dict[str, files.Written] = {}
        self._request_index: dict[str, int] = {}

    def extract(self, index: int, request: JobRequest) -> JobRequest:
        """Write a request's data URLs to the bucket. Returns the request with file ids in their place."""
        file_ids = {}
        for name, source in request.sources.items():
            if source.startswith("data:"):
                file_id = new_id("file")
                self._written[file_id] = files.write(self._db, self._bucket, decode(name, source))
                self._request_index[file_id] = index
                file_ids[name] = file_id
        if not file_ids:
            return request
        return request.with_sources(file_ids)

    def add(self, tx: Tx, account_id: int, retention: timedelta | None) -> None:
        if self._written:
            files.add(tx, account_id, self._written, retention)

    def tie_to(self, tx: Tx, job_ids: Sequence[str]) -> None:
        """Give each file to its job. The jobs are in the order of their requests."""
        if self._written:
            owners = {file_id: job_ids[index] for file_id, index in self._request_index.items()}
            files.tie_to_jobs(tx, owners)

    def close(self) -> None:
        """Have the keeper delete what no job took. If Postgres is away, that happens an hour later anyway."""
        if self._written:
            with suppress(Unavailable), self._db.begin() as tx:
                ledger.offer_to_sweep(tx, (file.key for file in self._written.values()))


def decode(name: str, url: str) -> IO[bytes]:
    try:
        header, payload = url.split(",", 1)
        content = _unquote(payload)
        return io.BytesIO(base64.b64decode(content) if header.endswith(";base64") else content)
    except ValueError:
        raise refused(param_of(name), "This is not a valid data URL.") from None


def _unquote(text: str) -> bytes:
    """Undo percent-encoding. That is slow, so it goes a slice at a time and lets the API's other requests run."""
    content = io.BytesIO()
    start = 0
    while (end := text.find("%", start + UNQUOTE_CHARACTERS)) != -1:
        content.write(unquote_to_bytes(text[start:end]))
        start = end
        time.sleep(0.001)
    content.write(unquote_to_bytes(text[start:]))
    return content.getvalue()
