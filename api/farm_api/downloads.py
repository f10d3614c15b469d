"""Reading a job's files from the bucket, to pass them on to a client."""

from collections.abc import Iterable

from flask import Response

from farm.server.jobs import artifacts
from farm.server.storage import objects
from farm.spec.errors import NotFound
from farm_api import slots
from farm_api.context import farm


def read_file(job_id: str, role: artifacts.Role, index: int) -> tuple[int, Iterable[bytes]]:
    """The length and the bytes of one of a job's files."""
    slots.take(slots.DOWNLOADS)
    with farm().db.read() as tx:
        found = artifacts.of(tx, job_id, [role], index)
    if not found:
        raise NotFound("The job has no such file.")
    return objects.read(farm().db, farm().bucket, found[0].key)


def file_reply(job_id: str, role: artifacts.Role, index: int, content_type: str) -> Response:
    """Reply with one of a job's files, passing it through as it comes."""
    length, content = read_file(job_id, role, index)
    return Response(content, content_type=content_type, headers={"Content-Length": str(length)})
