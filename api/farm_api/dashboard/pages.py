"""The pages that show jobs and workers."""

from collections.abc import Mapping
from typing import Any, Literal
from urllib.parse import parse_qs, urlsplit

from flask import Response, request
from pydantic import Field

from farm.models import presets
from farm.server.db import Tx
from farm.server.fleet import workers
from farm.server.jobs import browse, lately, outbox, records, retry, search, timeline
from farm.server.jobs.records import JobRecord, Selection
from farm.server.models import registry
from farm.spec.card import Card
from farm.spec.job import FINAL, Job, Status
from farm.spec.model_config import ModelConfig
from farm.spec.timeline import MEANINGS
from farm.spec.values import Value
from farm_api import auth
from farm_api.context import caller, farm, published
from farm_api.dashboard.filters import flat
from farm_api.dashboard.layout import listed, page, private, shown
from farm_api.job_reads import job_of, output_of, with_request
from farm_api.params import ById, Text

routes = private("pages")

GALLERY_JOBS = 30
QUEUE_JOBS = 20
RECENT_JOBS = 6
DELIVERIES = 100
STAGES = ["fetching", "preparing", "denoising", "journalling", "decoding", "encoding", "uploading"]
NOT_WORKING = ("draining", "drained", "asleep")
UNREMARKABLE = {"n": 1, "priority": 0, "previews": 0, "generator_device": "cpu", "loras": [], "negative_prompt": ""}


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


def count_working(worker_states: Mapping[str, int]) -> int:
    return sum(count for state, count in worker_states.items() if state not in NOT_WORKING)


def activity() -> dict[str, list[Job]]:
    with farm().db.read() as tx:
        active = unfinished(tx, caller().account_id, RECENT_JOBS)
        latest = lately.ended(tx, caller().account_id, ["succeeded"], RECENT_JOBS)
    return {"active": listed(active), "latest": listed(latest)}


@routes.get("/activity")
def activity_panel() -> Response:
    return page("activity.html", **activity())


@routes.get("/queue")
def queue() -> Response:
    with farm().db.read() as tx:
        running = _newest(tx, caller().account_id, "running", QUEUE_JOBS)
        queued = _queued(tx, caller().account_id, QUEUE_JOBS)
        ended = lately.ended(tx, caller().account_id, FINAL, RECENT_JOBS)
        counts = browse.unfinished(tx, caller().account_id)
        worker_states = workers.states(tx)
    return page(
        "queue.html",
        running=listed(running[::-1]),
        queued=listed(queued),
        ended=listed(ended),
        counts=counts,
        workers=count_working(worker_states),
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


def _sequel(job: Job, card: Card | None) -> str | None:
    """What to call a job that starts from this one's output, if there can be one."""
    if job.outputs and job.outputs[0].content_type.startswith("image/"):
        return "Use as input"
    goes_on = card and card.motion and card.motion.continuation and "video" in card.inputs
    return "Extend" if goes_on and job.request.get("format") != "latents" else None


def _finishes(job: Job, models: list[ModelConfig]) -> dict[str, str]:
    """The filters that take this job's outputs, each with what to call it."""
    if not job.outputs or job.request.get("format") in ("wav", "latents"):
        return {}
    kind = "image" if job.outputs[0].content_type.startswith("image/") else "video"
    labels = {}
    for model in models:
        if model.card and model.card.filter and kind in model.card.inputs:
            verb = "Smooth" if model.card.filter.interpolates else "Upscale"
            labels[model.name] = verb if model.name == presets.SMOOTH else f"{verb} with {model.name}"
    return labels


@routes.get("/jobs/<job_id>")
def job_page(job_id: str) -> Response:
    record = with_request(farm().reader.get(caller().account_id, ById(id=job_id).id))
    with farm().db.read() as tx:
        deliveries = outbox.latest_of(tx, job_id, DELIVERIES)
        retried_as = tx.first(str, retry.LATEST_RETRY, id=job_id)
        models = registry.configs(tx, caller())
        its_timeline = timeline.of(tx, caller().account_id, job_id)
    card = next((model.card for model in models if model.name == record.model), None)  # it may have been removed
    job = shown(record)
    return page(
        "job.html",
        job=job,
        parameters=_parameters(job),
        shots=1 + sum(bool(scene.get("cut") or scene.get("image")) for scene in job.request.get("scenes", [])[1:]),
        stages=_stage_seconds(job),
        timeline=its_timeline,
        meanings=MEANINGS,
        deliveries=deliveries,
        retried_as=retried_as,
        sequel=_sequel(job, card),
        finishes=_finishes(job, models),
    )


def _parameters(job: Job) -> dict[str, Any]:
    """The request's fields that are worth a row in the page's table."""
    parameters = {
        name: value
        for name, value in flat(job.request).items()
        if name not in ("prompt", "scenes", "webhook.events") and (name, value) not in UNREMARKABLE.items()
    }
    if "loras" in parameters:
        parameters["loras"] = ", ".join(f"{lora['name']} ({lora['scale']:g})" for lora in parameters["loras"])
    return parameters


def _stage_seconds(job: Job) -> list[tuple[str, float]]:
    """The stages that took any time, in the order that they happen."""
    spent = job.metrics.stage_seconds if job.metrics else {}
    in_order = dict.fromkeys([*STAGES, *spent])
    return [(stage, spent[stage]) for stage in in_order if spent.get(stage, 0) >= 0.01]


@routes.get("/jobs/<job_id>/download/<int:index>")
def download(job_id: str, index: int) -> Response:
    """Send an output as an attachment.

    A signed link would open in the browser, since `download` counts only on a page's own origin.
    """
    output = output_of(job_of(ById(id=job_id).id), index)
    (inline,) = parse_qs(urlsplit(output.url).query)["response-content-disposition"]
    response = published(job_id, "output", index, output.content_type)
    response.headers["Content-Disposition"] = inline.replace("inline", "attachment", 1)
    return response


@routes.get("/workers")
def workers_page() -> Response:
    auth.require_admin()
    with farm().db.read() as tx:
        return page("workers.html", workers=workers.live(tx))
