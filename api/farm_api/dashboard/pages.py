"""The pages that show jobs and workers."""

from contextlib import suppress
from typing import Any, Literal
from urllib.parse import parse_qs, urlsplit

from flask import Response, request

from farm.server.db import Row, Tx
from farm.server.fleet import workers
from farm.server.jobs import browse, records
from farm.server.models import registry
from farm.server.webhooks import outbox
from farm.spec.card import Card
from farm.spec.errors import InvalidRequest
from farm.spec.job import FINAL, Job, Status
from farm.spec.values import Label, Value
from farm_api import auth
from farm_api.context import caller, farm, published
from farm_api.dashboard.filters import flat
from farm_api.dashboard.layout import listed, page, private, shown
from farm_api.job_reads import job_of, output_of, with_request
from farm_api.params import ById, Text

routes = private("pages")

TILES, ROWS, FEW = 30, 20, 6
DELIVERIES = 100
STAGES = ["fetching", "preparing", "denoising", "journalling", "decoding", "encoding", "uploading"]
UNREMARKABLE = {"n": 1, "priority": 0, "previews": 0, "generator_device": "cpu", "loras": [], "negative_prompt": ""}


class Filters(Value):
    status: Literal[Status, ""] = "succeeded"
    model: Text = ""
    batch: Text = ""
    after: Label | None = None


def _queued(tx: Tx, limit: int) -> list[Row]:
    """Those that start first; then, if there is room, those that wait for another job or for a retry."""
    ready = records.next_up(tx, caller().account_id, limit)
    rest = records.page(tx, caller().account_id, limit, None, status="queued") if len(ready) < limit else []
    return list({record["id"]: record for record in [*ready, *reversed(rest)]}.values())[:limit]


def activity() -> dict[str, list[Job]]:
    with farm().db.read() as tx:
        active = records.page(tx, caller().account_id, FEW, None, status="running")
        active += _queued(tx, FEW - len(active))
        latest = records.page(tx, caller().account_id, FEW, None, status="succeeded")
    return {"active": listed(active), "latest": listed(latest)}


@routes.get("/activity")
def activity_panel() -> Response:
    return page("activity.html", **activity())


@routes.get("/queue")
def queue() -> Response:
    account = caller().account_id
    with farm().db.read() as tx:
        running, queued = records.page(tx, account, ROWS, None, status="running"), _queued(tx, ROWS)
        ended = [record for status in FINAL for record in records.page(tx, account, FEW, None, status=status)]
        counts = browse.unfinished(tx, account)
        working = sum(n for state, n in workers.states(tx).items() if state not in ("draining", "drained", "asleep"))
    ended = sorted(ended, key=lambda record: record["finished_at"], reverse=True)[:FEW]
    lists = {"running": listed(running[::-1]), "queued": listed(queued), "ended": listed(ended)}
    return page("queue.html", **lists, counts=counts, workers=working)


@routes.get("/gallery")
def gallery() -> Response:
    asked = Filters.model_validate(request.args.to_dict())
    with farm().db.read() as tx:
        equal = {"status": asked.status, "model": asked.model, "batch_id": asked.batch}
        found = records.page(tx, caller().account_id, TILES + 1, asked.after, **equal)
        models = sorted(registry.versions(tx))
    paging: dict[str, Any] = {"filters": asked.model_dump(exclude={"after"}), "paged": asked.after}
    return page("gallery.html", jobs=listed(found[:TILES]), more=len(found) > TILES, models=models, **paging)


def _sequel(job: Job, card: Card | None) -> str | None:
    """What to call a job that starts from this one's output, if there can be one."""
    if job.outputs and job.outputs[0].content_type.startswith("image/"):
        return "Use as input"
    goes_on = card and card.motion and card.motion.continuation and "video" in card.inputs
    return "Extend" if goes_on and job.request.get("format") != "latents" else None


@routes.get("/jobs/<job_id>")
def job_page(job_id: str) -> Response:
    record = with_request(farm().reader.get(caller().account_id, ById(id=job_id).id))
    with farm().db.read() as tx:
        deliveries = outbox.latest_of(tx, job_id, DELIVERIES)
        card = None
        with suppress(InvalidRequest):  # its model may have been removed
            card = registry.get(tx, record["model"]).card
    job = shown(record)
    parameters = {
        name: ", ".join("{name} ({scale:g})".format(**lora) for lora in value) if name == "loras" else value
        for name, value in flat(job.request).items()
        if name not in ("prompt", "scenes", "webhook.events") and (name, value) not in UNREMARKABLE.items()
    }
    spent = job.metrics.stage_seconds if job.metrics else {}
    stages = [(stage, spent[stage]) for stage in dict.fromkeys([*STAGES, *spent]) if spent.get(stage, 0) >= 0.01]
    sequel = _sequel(job, card)
    return page("job.html", job=job, parameters=parameters, stages=stages, deliveries=deliveries, sequel=sequel)


@routes.get("/jobs/<job_id>/download/<int:index>")
def download(job_id: str, index: int) -> Response:
    """A signed link would open in the browser, since `download` counts only on a page's own origin."""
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
