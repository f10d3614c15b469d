"""The pages that show batches."""

from flask import Response, request
from pydantic import Field

from farm.server.jobs import batch_list, batches, records
from farm.server.jobs.records import Selection
from farm.spec.job import BatchSummary, Job
from farm.spec.values import Value
from farm_api.batch_reads import with_progress, zip_of
from farm_api.context import caller, farm
from farm_api.dashboard.layout import listed, page, private
from farm_api.dashboard.workers import count_working
from farm_api.params import ById

routes = private("batches")

BATCHES = 20
JOBS = 96


class Place(Value):
    past: int | None = Field(None, ge=0, lt=2**63)
    """The place in the order of submission that the page before ended at."""


@routes.get("/batches")
def batches_page() -> Response:
    place = Place.model_validate(request.args.to_dict())
    with farm().db.read() as tx:
        rows = batch_list.page(tx, caller().account_id, BATCHES + 1, place.past)
    found = [(batch, _first_job(batch.id)) for batch in with_progress(rows[:BATCHES])]
    more = rows[BATCHES - 1].seq if len(rows) > BATCHES else None
    return page("batches.html", batches=[(batch, job) for batch, job in found if job], more=more, paged=place.past)


@routes.get("/batches/<batch_id>")
def batch_page(batch_id: str) -> Response:
    place = Place.model_validate(request.args.to_dict())
    with farm().db.read() as tx:
        batch = batches.summary(tx, caller().account_id, ById(id=batch_id).id)
        found = records.selected(tx, _in_order(batch_id), JOBS + 1, place.past)
        working = count_working(tx)
    return page(
        "batch.html",
        batch=batch,
        seconds_left=_seconds_left(batch, working),
        jobs=listed(found[:JOBS]),
        more=found[JOBS - 1].seq if len(found) > JOBS else None,
        paged=place.past,
    )


@routes.get("/batches/<batch_id>/download")
def download(batch_id: str) -> Response:
    return zip_of(ById(id=batch_id).id)


def _in_order(batch_id: str) -> Selection:
    return Selection(caller().account_id, batch_id=batch_id, oldest_first=True)


def _first_job(batch_id: str) -> Job | None:
    with farm().db.read() as tx:
        found = records.selected(tx, _in_order(batch_id), 1)
    return next(iter(listed(found)), None)


def _seconds_left(batch: BatchSummary, working: int) -> float | None:
    """The least that is left: if every working GPU that it has a job for took only this batch."""
    unfinished = batch.counts.get("queued", 0) + batch.counts.get("running", 0)
    if batch.estimated_gpu_hours is None or not (unfinished and working):
        return None
    return max(0, batch.estimated_gpu_hours * 3600 - batch.gpu_seconds) / min(working, unfinished)
