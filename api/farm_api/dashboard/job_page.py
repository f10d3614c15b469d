"""The page that shows one job, and the download of its outputs."""

from typing import Any
from urllib.parse import parse_qs, urlsplit

from flask import Response

from farm.models import presets
from farm.server.jobs import outbox, retry, timeline
from farm.server.models import registry
from farm.spec.card import Card
from farm.spec.job import Job
from farm.spec.model_config import ModelConfig
from farm.spec.timeline import MEANINGS
from farm_api.context import caller, farm
from farm_api.dashboard.filters import flat
from farm_api.dashboard.layout import page, private, shown
from farm_api.downloads import file_reply
from farm_api.job_reads import job_of, output_of, with_request
from farm_api.params import ById

routes = private("job")

DELIVERIES = 100
STAGES = ["fetching", "preparing", "denoising", "journalling", "decoding", "encoding", "uploading"]
UNREMARKABLE = {"n": 1, "priority": 0, "previews": 0, "generator_device": "cpu", "loras": [], "negative_prompt": ""}


def _sequel(job: Job, card: Card | None) -> str | None:
    """What to call a job that starts from this one's output, if there can be one."""
    if job.outputs and job.outputs[0].content_type.startswith("image/"):
        return "Use as input"
    if card is None or card.motion is None or card.motion.continuation is None:
        return None
    if "video" not in card.inputs or job.request.get("format") == "latents":
        return None
    return "Extend"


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
        retried_as = retry.retried_as(tx, job_id)
        models = registry.configs(tx, caller())
        its_timeline = timeline.of(tx, caller().account_id, job_id)
    card = next((model.card for model in models if model.name == record.model), None)  # it may have been removed
    job = shown(record)
    return page(
        "job.html",
        job=job,
        parameters=_parameters(job),
        shots=_count_shots(job),
        stages=_stage_seconds(job),
        timeline=its_timeline,
        meanings=MEANINGS,
        deliveries=deliveries,
        retried_as=retried_as,
        sequel=_sequel(job, card),
        finishes=_finishes(job, models),
    )


def _count_shots(job: Job) -> int:
    later_scenes = job.request.get("scenes", [])[1:]
    return 1 + sum(1 for scene in later_scenes if scene.get("cut") or scene.get("image"))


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
    response = file_reply(job_id, "output", index, output.content_type)
    response.headers["Content-Disposition"] = inline.replace("inline", "attachment", 1)
    return response
