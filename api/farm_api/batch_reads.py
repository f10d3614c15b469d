"""The caller's batches as routes and pages show them: their list, and all of one's outputs as a zip."""

import io
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from flask import Response

from farm.server.db import Tx
from farm.server.jobs import batches, records
from farm.server.jobs.batch_list import BatchRow
from farm.server.jobs.present import file_name
from farm.server.jobs.records import JobRecord, Selection
from farm.server.storage import objects
from farm.spec.batch_list import ListedBatch
from farm.spec.errors import Conflict, NotFound
from farm_api import slots
from farm_api.context import caller, farm
from farm_api.job_reads import with_requests
from farm_api.pacing import paced
from farm_api.paging import in_pages
from farm_api.replies import streamed


@dataclass(frozen=True)
class _Member:
    name: str
    made_at: datetime
    chunks: Iterable[bytes]


class _Pipe(io.RawIOBase):
    """Takes what zipfile writes. It can't seek, so zipfile puts each member's size and checksum after its bytes."""

    def __init__(self) -> None:
        self._written: list[bytes] = []

    def write(self, data: bytes) -> int:  # type: ignore[override]
        self._written.append(bytes(data))
        return len(data)

    def drain(self) -> list[bytes]:
        written = self._written
        self._written = []
        return written


def with_progress(rows: Iterable[BatchRow]) -> Iterator[ListedBatch]:
    """Add each batch's progress, leaving out one that has been deleted meanwhile."""
    for row in paced(rows):
        with suppress(NotFound):
            with farm().db.read() as tx:
                summary = batches.summary(tx, caller().account_id, row.id)
            yield ListedBatch(**dict(summary), created_at=row.created_at)


def zip_of(batch_id: str) -> Response:
    """Send the outputs of the jobs that have succeeded so far, passing each through as it comes."""
    with farm().db.read() as tx:
        summary = batches.summary(tx, caller().account_id, batch_id)
    if not summary.counts.get("succeeded"):
        raise Conflict("None of the batch's jobs has succeeded yet.", code="no_output")
    slots.take(slots.DOWNLOADS)
    response = streamed(_zipped(_members(batch_id)), content_type="application/zip")
    slots.current().release(slots.LARGE_REPLIES)  # it holds little, but for long, and the account's lists need those
    response.headers["Content-Disposition"] = f'attachment; filename="{summary.id}.zip"'
    return response


def _members(batch_id: str) -> Iterator[_Member]:
    selection = Selection(caller().account_id, status="succeeded", batch_id=batch_id, oldest_first=True)

    def read_page(tx: Tx, last: JobRecord | None, limit: int) -> list[JobRecord]:
        return records.selected(tx, selection, limit, last.seq if last else None)

    names = _UniqueNames()
    for record in with_requests(in_pages(read_page)):
        slots.current().release(slots.LARGE_REPLIES)  # a large request takes one again
        for file in record.published:
            if file["role"] == "output" and (chunks := _open(record, file["key"])) is not None:
                name = names.claim(*file_name(record.id, record.request or {}, file["part"]))
                yield _Member(name, record.finished_at or record.created_at, chunks)


def _open(record: JobRecord, key: str) -> Iterable[bytes] | None:
    """Read an output, or return None if its job has been deleted meanwhile.

    A lost object breaks the download, so that none is quietly absent.
    """
    try:
        return objects.read(farm().db, farm().bucket, key)[1]
    except NotFound:
        with farm().db.read() as tx:
            if records.by_id(tx, [record.id]):
                raise
        return None


class _UniqueNames:
    """Numbers the names that a disk would take for equal: shot.mp4, Shot (2).mp4."""

    def __init__(self) -> None:
        self._uses: dict[str, int] = {}

    def claim(self, stem: str, suffix: str) -> str:
        wanted = stem + suffix
        name = wanted
        while name.casefold() in self._uses:
            self._uses[wanted.casefold()] += 1
            name = f"{stem} ({self._uses[wanted.casefold()]}){suffix}"
        self._uses[name.casefold()] = 1
        return name


def _zipped(members: Iterable[_Member]) -> Iterator[bytes]:
    """Yield the bytes of a zip. Nothing is compressed, since every output is already."""
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for member in members:
            entry = zipfile.ZipInfo(member.name, member.made_at.timetuple()[:6])
            entry.external_attr = 0o644 << 16
            with archive.open(entry, "w", force_zip64=True) as file:
                for chunk in member.chunks:
                    file.write(chunk)
                    yield from pipe.drain()
    yield from pipe.drain()
