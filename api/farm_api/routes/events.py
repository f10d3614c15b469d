"""A job as server-sent events. Each event's data is the whole job, so a client that reconnects misses nothing."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from flask import Response, stream_with_context
from pydantic_core import to_json

from farm.server.jobs.records import JobRecord
from farm.spec.errors import FarmError
from farm_api import slots
from farm_api.auth import keyed
from farm_api.job_reads import following, presenter, with_request
from farm_api.params import ById

routes = keyed("events")

PROGRESS_FIELDS = ("progress", "loading", "queue_position", "waiting")
HEARTBEAT = b": alive\n\n"


def _event_names(before: JobRecord | None, now: JobRecord) -> list[str]:
    """What happened between two reads of a job, in order."""
    new_segments = now.segments - before.segments if before else 0
    segment_events = ["job.segment"] * new_segments
    if before is None or now.status != before.status:
        if now.status == "running":
            return ["job.started", *segment_events]
        return [*segment_events, f"job.{now.status}"]
    if segment_events:
        return segment_events
    if any(getattr(now, field) != getattr(before, field) for field in PROGRESS_FIELDS):
        return ["job.progress"]
    return []


def _events(names: list[str], record: JobRecord) -> Iterator[bytes]:
    data = to_json(presenter().job(with_request(record)))
    for name in names:
        yield b"event: %s\ndata: %s\n\n" % (name.encode(), data)
    slots.current().release(slots.LARGE_REPLIES)


def _stream(updates: Iterator[JobRecord]) -> Iterator[bytes]:
    before = None
    with suppress(FarmError):  # the stream ends, and the client's next request gets the reason
        for record in updates:
            if names := _event_names(before, record):
                yield from _events(names, record)
            else:
                yield HEARTBEAT
            before = record


@routes.get("/jobs/<id>/events", responses={200: {"description": "Events", "content": {"text/event-stream": {}}}})
def job_events(path: ById) -> Response:
    """Follow a job until it ends"""
    updates = following(path.id, math.inf)
    first = next(updates)  # a missing job must be a 404, not an empty stream
    events = stream_with_context(_stream(chain([first], updates)))
    return Response(events, mimetype="text/event-stream", headers={"X-Accel-Buffering": "no"})
