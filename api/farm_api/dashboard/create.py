"""The form that makes a job: filling it from an earlier one, and reading it back."""

from flask import Response, request
from pydantic import ValidationError

from farm.server.db import Tx
from farm.server.jobs import estimates
from farm.server.models import loras, registry
from farm.spec.card import Card
from farm.spec.errors import InvalidRequest, NotFound
from farm.spec.job import Job
from farm.spec.model_config import ModelConfig
from farm.spec.request import JobRequest
from farm.spec.values import Label, Value
from farm.spec.weights import Lora
from farm_api import accept
from farm_api.context import caller, farm, reply
from farm_api.dashboard import form_values, job_lists
from farm_api.dashboard.controls import controls_for
from farm_api.dashboard.filters import estimate_line
from farm_api.dashboard.layout import page, private
from farm_api.job_reads import job_of
from farm_api.params import Once

routes = private("create")


class FormQuery(Value):
    model: Label | None = None
    like: Label | None = None
    """A job whose settings to copy."""
    redo: int | None = None
    """With `like`: the first scene of the shot to render again."""
    after: Label | None = None
    """The output to start from: JOB_ID, or JOB_ID/N."""


def _earlier_values(query: FormQuery, earlier: Job, model: ModelConfig) -> form_values.Values:
    same_model = earlier.model == model.name
    if query.after and model.card and model.card.filter:
        return form_values.finishing(earlier, query.after)
    if query.after:
        return form_values.after(earlier, query.after, same_model=same_model)
    if query.redo is not None and same_model:
        return form_values.redoing(earlier, query.redo)
    return form_values.like(earlier, same_model=same_model)


def _first_choice(tx: Tx, models: list[ModelConfig], earlier: Job | None) -> str:
    """Name the model that the form opens with. The earlier job's or the default may be removed, or private."""
    offered = [model.name for model in models]
    if earlier and earlier.model in offered:
        return earlier.model
    default = registry.default_name(tx, farm().settings.default_model)
    if offered and default not in offered:
        return offered[0]
    return default


def _fitting_loras(tx: Tx, card: Card | None) -> list[Lora]:
    every = loras.listed(tx, caller())
    if card is None:
        return every
    return [lora for lora in every if card.loras == ("experts" if lora.experts else "single")]


@routes.get("/")
def form() -> Response:
    query = FormQuery(**request.args)
    earlier_id = query.after.partition("/")[0] if query.after else query.like
    earlier = job_of(earlier_id) if earlier_id else None
    with farm().db.read() as tx:
        models = registry.configs(tx, caller())
        model = registry.get(tx, query.model or _first_choice(tx, models, earlier), caller())
        fitting_loras = _fitting_loras(tx, model.card)
    values = _earlier_values(query, earlier, model) if earlier else {}
    controls = controls_for(model.card, caller().max_priority, given=values)
    takes_earlier_output = any(control.param in values for control in controls.inputs)
    return page(
        "create.html",
        models=models,
        model=model,
        controls=controls,
        loras=fitting_loras,
        values=values,
        redo=query.redo if "reuse" in values else None,
        unused=query.after is not None and not takes_earlier_output,
        **job_lists.activity(),
    )


def _submitted_request() -> JobRequest:
    fields = form_values.submitted_fields()
    name = FormQuery(model=fields.get("model")).model
    with farm().db.read() as tx:
        model = registry.get(tx, name or "", caller())
    try:
        return form_values.to_request(fields, model.card)
    except (AttributeError, TypeError):
        raise InvalidRequest("This is not the dashboard's form. Programs should use POST /v1/jobs.") from None


@routes.post("/jobs")
def submit() -> Response:
    key = Once.model_validate(dict(request.headers)).idempotency_key
    return reply({"id": accept.submit([_submitted_request()], key).id}, 202)


@routes.post("/estimate")
def estimate() -> Response:
    """Word the form's estimate. A form that is only half filled in has none, which is no error."""
    try:
        job_request = _submitted_request()
        with farm().db.read() as tx:
            found = estimates.estimate(tx, farm().intake, caller(), job_request)
    except (InvalidRequest, NotFound, ValidationError):
        return reply({"text": ""})
    return reply({"text": estimate_line(found)})
