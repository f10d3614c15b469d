"""A job as server-sent events. Each event's data is the whole job, so a client that reconnects misses nothing."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain

from flask import Response, stream_with_context

from farm.server.db import Row
from farm.spec.errors import FarmError
from farm_api.auth import keyed
from farm_api.context import following, presenter
from farm_api.params import ById

routes = keyed("events")


def _changes(before: Row | None, now: Row) -> list[str]:
    segments = ["job.segment"] * (now["segments"] - before["segments"] if before else 0)
    if before is None or now["status"] != before["status"]:
        return ["job.started", *segments] if now["status"] == "running" else [*segments, f"job.{now['status']}"]
    moved = any(now[field] != before[field] for field in ("progress", "loading", "queue_position", "waiting"))
    return segments or ["job.progress"] * moved


def _events(updates: Iterator[Row]) -> Iterator[str]:
    before = None
    with suppress(FarmError):  # the stream ends, and the client's next request gets the reason
        for record in updates:
            names = _changes(before, record)
            data = presenter().job(record).model_dump_json() if names else None
            yield "".join(f"event: {name}\ndata: {data}\n\n" for name in names) or ": alive\n\n"
            before = record


@routes.get("/jobs/<id>/events", responses={200: {"description": "Events", "content": {"text/event-stream": {}}}})
def job_events(path: ById) -> Response:
    """Follow a job until it ends"""
    updates = following(path.id, math.inf)
    first = next(updates)  # a missing job must be a 404, not an empty stream
    events = stream_with_context(_events(chain([first], updates)))
    return Response(events, mimetype="text/event-stream", headers={"X-Accel-Buffering": "no"})
