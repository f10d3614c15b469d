"""The form that makes a job: filling it from an earlier one, and reading it back."""

import re
from typing import Any

from flask import Response, request

from farm.server.models import loras, registry
from farm.spec.card import Card
from farm.spec.errors import InvalidRequest
from farm.spec.job import Job
from farm.spec.request import JobRequest
from farm.spec.values import Label, Value
from farm_api import accept, forms
from farm_api.context import caller, farm, reply
from farm_api.dashboard import pages
from farm_api.dashboard.filters import flat
from farm_api.dashboard.layout import page, private
from farm_api.dashboard.offer import offer
from farm_api.job_reads import job_of
from farm_api.params import Once

routes = private("create")


class Start(Value):
    model: Label | None = None
    like: Label | None = None
    """A job whose settings to copy."""
    after: Label | None = None
    """A job whose output to start from."""


def _values(job: Job, sequel: bool, same_model: bool) -> dict[str, Any]:
    """The earlier request, by the names of the form's controls. Its first scene stands in the main prompt's place."""
    values = flat(job.request) if same_model else {name: job.request.get(name) for name in ("prompt", "scenes")}
    scenes = values.pop("scenes", None) or [{}]
    values |= scenes[-1] if sequel else scenes[0] | {"scenes": scenes[1:]}
    if "width" in values and "height" in values:
        values["size"] = f"{values['width']} × {values['height']}"  # noqa: RUF001
    if sequel:
        values = {name: value for name, value in values.items() if not name.startswith(("inputs.", "seed", "name"))}
        values["inputs.video" if "fps" in job.request else "inputs.image"] = job.id
    return values


@routes.get("/")
def form() -> Response:
    start = Start(**request.args)
    earlier = job_of(source) if (source := start.after or start.like) else None
    with farm().db.read() as tx:
        entries = registry.entries(tx)
        name = start.model or (earlier.model if earlier else registry.default_name(tx, farm().settings.default_model))
        entry = registry.get(tx, name)
        style = entry.card.loras if entry.card else None
        fitting = [lora for lora in loras.listed(tx) if style in (None, "experts" if lora.experts else "single")]
    values = _values(earlier, bool(start.after), earlier.model == name) if earlier else {}
    taken = entry.card.inputs if entry.card else ["image"]
    return page(
        "create.html",
        entries=entries,
        entry=entry,
        offer=offer(entry.card, caller().max_priority),
        loras=fitting,
        values=values,
        unused=start.after and not any(f"inputs.{name}" in values for name in taken),
        **pages.activity(),
    )


def _request(fields: dict[str, Any], card: Card | None) -> JobRequest:
    if size := re.fullmatch(r"(\d+)\D+(\d+)", fields.pop("size", "")):
        fields["width"], fields["height"] = size.groups()
    if "scenes" in fields:
        first = {name: fields.pop(name) for name in ("prompt", "seconds") if name in fields}
        fields["scenes"] = [first, *fields["scenes"]]
    scales = fields.pop("scale", {})
    fields["loras"] = [{"name": name, "scale": scales.get(name, 1)} for name in fields.pop("lora", {})]
    return JobRequest(**fields | {"params": forms.typed_params(fields.get("params", {}), card)})


@routes.post("/jobs")
def submit() -> Response:
    """An empty control asks for the default. A form sends each line break as CRLF, which a prompt didn't have."""
    filled = ((name, texts) for name, texts in request.form.lists() if any(texts))
    fields = forms.nested((name, [text.replace("\r\n", "\n") for text in texts]) for name, texts in filled)
    with farm().db.read() as tx:
        entry = registry.get(tx, Start(model=fields.get("model")).model or "")
    try:
        job = _request(fields, entry.card)
    except (AttributeError, TypeError):
        raise InvalidRequest("This is not the dashboard's form. Programs should use POST /v1/jobs.") from None
    key = Once.model_validate(dict(request.headers)).idempotency_key
    return reply({"id": accept.submit([job], key)["id"]}, 202)
