"""The pages that list jobs: the queue, the gallery, and the panel of activity beside the form."""

from typing import Literal

from flask import Response, request
from pydantic import Field

from farm.server.db import Tx
from farm.server.jobs import browse, records, search
from farm.server.jobs.records import JobRecord, Selection
from farm.server.models import registry
from farm.spec.job import FINAL, Job, Status
from farm.spec.values import Value
from farm_api.context import caller, farm
from farm_api.dashboard.layout import listed, page, private
from farm_api.dashboard.workers import count_working
from farm_api.params import Text

routes = private("job_lists")

GALLERY_JOBS = 30
QUEUE_JOBS = 20
RECENT_JOBS = 6


class GalleryQuery(Value):
    status: Literal[Status, ""] = "succeeded"
    model: Text = ""
    batch: Text = ""
    q: Text = Field("", max_length=200)
    before: int | None = Field(None, ge=0, lt=2**63)
    """A place in the order of submission. A job's id would name nothing once that job was deleted."""


def _newest(tx: Tx, account_id: int, status: Status, limit: int) -> list[JobRecord]:
    return records.selected(tx, Selection(account_id, status=status), limit)


def _queued(tx: Tx, account_id: int, limit: int) -> list[JobRecord]:
    """Those that start first; then, if there is room, those that wait for another job or for a retry."""
    ready = records.next_up(tx, account_id, limit)
    if len(ready) == limit:
        return ready
    ready_ids = {record.id for record in ready}
    others = [record for record in reversed(_newest(tx, account_id, "queued", limit)) if record.id not in ready_ids]
    return [*ready, *others][:limit]


def unfinished(tx: Tx, account_id: int, limit: int) -> list[JobRecord]:
    running = _newest(tx, account_id, "running", limit)
    return running + _queued(tx, account_id, limit - len(running))


def activity() -> dict[str, list[Job]]:
    with farm().db.read() as tx:
        active = unfinished(tx, caller().account_id, RECENT_JOBS)
        latest = browse.last_ended(tx, caller().account_id, ["succeeded"], RECENT_JOBS)
    return {"active": listed(active), "latest": listed(latest)}


@routes.get("/activity")
def activity_panel() -> Response:
    return page("activity.html", **activity())


@routes.get("/queue")
def queue() -> Response:
    with farm().db.read() as tx:
        running = _newest(tx, caller().account_id, "running", QUEUE_JOBS)
        queued = _queued(tx, caller().account_id, QUEUE_JOBS)
        ended = browse.last_ended(tx, caller().account_id, FINAL, RECENT_JOBS)
        counts = browse.unfinished(tx, caller().account_id)
        working = count_working(tx)
    return page(
        "queue.html",
        running=listed(running[::-1]),
        queued=listed(queued),
        ended=listed(ended),
        counts=counts,
        workers=working,
    )


@routes.get("/gallery")
def gallery() -> Response:
    query = GalleryQuery.model_validate(request.args.to_dict())
    selection = Selection(caller().account_id, status=query.status, model=query.model, batch_id=query.batch)
    with farm().db.read() as tx:
        found = search.matching(tx, selection, query.q, GALLERY_JOBS + 1, query.before)
        models = registry.names_with_removed(tx, caller())
    return page(
        "gallery.html",
        jobs=listed(found[:GALLERY_JOBS]),
        older=found[GALLERY_JOBS - 1].seq if len(found) > GALLERY_JOBS else None,
        models=models,
        filters=query.model_dump(exclude={"before"}),
        paged=query.before,
    )
