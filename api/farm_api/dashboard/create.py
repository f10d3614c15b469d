"""The form that makes a job: filling it from an earlier one, and reading it back."""

import re
from typing import Any

from flask import Response, request

from farm.server.db import Tx
from farm.server.models import loras, registry
from farm.spec.card import Card
from farm.spec.errors import InvalidRequest
from farm.spec.job import Job
from farm.spec.request import JobRequest
from farm.spec.values import Label, Value
from farm.spec.weights import Lora
from farm_api import accept, forms
from farm_api.context import caller, farm, reply
from farm_api.dashboard import pages
from farm_api.dashboard.controls import controls_for, default_seconds, size_text
from farm_api.dashboard.filters import flat
from farm_api.dashboard.layout import page, private
from farm_api.job_reads import job_of
from farm_api.params import Once

routes = private("create")

NOT_FOR_A_SEQUEL = ("inputs.", "seed", "name")


class FormQuery(Value):
    model: Label | None = None
    like: Label | None = None
    """A job whose settings to copy."""
    after: Label | None = None
    """A job whose output to start from."""


def _copied_values(job: Job, *, sequel: bool, same_model: bool) -> dict[str, Any]:
    """The earlier request, by the names of the form's controls."""
    values = flat(job.request)
    if not same_model:
        values = {name: values.get(name) for name in ("prompt", "scenes")}
    if "width" in values and "height" in values:
        values["size"] = size_text(values["width"], values["height"])
    # The form's main prompt and seconds stand for one scene.
    scenes: list[dict[str, Any]] = values.pop("scenes", None) or [{}]
    if not sequel:
        return values | scenes[0] | {"scenes": scenes[1:]}
    kept = {name: value for name, value in values.items() if not name.startswith(NOT_FOR_A_SEQUEL)}
    opening = "inputs.video" if "fps" in job.request else "inputs.image"
    return kept | scenes[-1] | {opening: job.id}


def _fitting_loras(tx: Tx, card: Card | None) -> list[Lora]:
    every = loras.listed(tx, caller())
    if card is None:
        return every
    return [lora for lora in every if card.loras == ("experts" if lora.experts else "single")]


@routes.get("/")
def form() -> Response:
    query = FormQuery(**request.args)
    earlier_id = query.after or query.like
    earlier = job_of(earlier_id) if earlier_id else None
    name = query.model or (earlier and earlier.model)
    with farm().db.read() as tx:
        models = registry.configs(tx, caller())
        model = registry.get(tx, name or registry.default_name(tx, farm().settings.default_model), caller())
        fitting_loras = _fitting_loras(tx, model.card)
    values = {}
    if earlier:
        values = _copied_values(earlier, sequel=bool(query.after), same_model=earlier.model == model.name)
    controls = controls_for(model.card, caller().max_priority, given=values)
    takes_earlier_output = any(control.param in values for control in controls.inputs)
    return page(
        "create.html",
        models=models,
        model=model,
        controls=controls,
        loras=fitting_loras,
        values=values,
        unused=query.after and not takes_earlier_output,
        **pages.activity(),
    )


def _submitted_fields() -> dict[str, Any]:
    """An empty control asks for the default. A form sends each line break as CRLF, which a prompt didn't have."""
    filled = ((name, texts) for name, texts in request.form.lists() if any(texts))
    return forms.nested((name, [text.replace("\r\n", "\n") for text in texts]) for name, texts in filled)


def _job_request(fields: dict[str, Any], card: Card | None) -> JobRequest:
    if size := re.fullmatch(r"(\d+)\D+(\d+)", fields.pop("size", "")):
        fields["width"], fields["height"] = size.groups()
    if "scenes" in fields:
        first_scene = {"prompt": fields.pop("prompt", ""), "seconds": fields.pop("seconds", default_seconds(card))}
        fields["scenes"] = [first_scene, *fields["scenes"]]
    scales = fields.pop("scale", {})
    fields["loras"] = [{"name": name, "scale": scales.get(name, 1)} for name in fields.pop("lora", {})]
    fields["params"] = forms.typed_params(fields.get("params", {}), card)
    return JobRequest(**fields)


@routes.post("/jobs")
def submit() -> Response:
    fields = _submitted_fields()
    name = FormQuery(model=fields.get("model")).model
    with farm().db.read() as tx:
        model = registry.get(tx, name or "", caller())
    try:
        job_request = _job_request(fields, model.card)
    except (AttributeError, TypeError):
        raise InvalidRequest("This is not the dashboard's form. Programs should use POST /v1/jobs.") from None
    key = Once.model_validate(dict(request.headers)).idempotency_key
    return reply({"id": accept.submit([job_request], key).id}, 202)
