"""/v1/queue, /v1/usage, and pausing a model."""

from datetime import UTC, date, datetime, timedelta

from flask import Response
from pydantic import Field

from farm.server.fleet import usage
from farm.server.models import registry
from farm.server.queue import autoscaling
from farm.spec.fleet import ModelDemand, Queue, Usage
from farm.spec.values import Input, Value
from farm_api.auth import keyed
from farm_api.context import caller, farm, reply
from farm_api.params import ByName

DEFAULT_DAYS = 30

routes = keyed("queue")
admin_routes = keyed("queue", admin=True)


class Period(Input):
    since: date | None = Field(None, description=f"By default, {DEFAULT_DAYS} days ago.")
    until: date = Field(date.max, description="The last day to include.")


class UsageList(Value):
    data: list[Usage]


def _set_paused(model: str, *, paused: bool) -> Response:
    with farm().db.begin() as tx:
        registry.pause(tx, model, paused=paused)
        demands = autoscaling.queue(tx, farm().settings.target_backlog_seconds).models
    farm().bus.look_for_work()
    return reply(next(demand for demand in demands if demand.model == model))


@routes.get("/queue", responses={200: Queue})
def get_queue() -> Response:
    """The whole farm's demand, and the workers that it calls for"""
    with farm().db.read() as tx:
        queue = autoscaling.queue(tx, farm().settings.target_backlog_seconds)
        visible = registry.names(tx, caller())
    return reply(queue.model_copy(update={"models": [each for each in queue.models if each.model in visible]}))


@routes.get("/usage", responses={200: UsageList})
def get_usage(query: Period) -> Response:
    """Your account's GPU-seconds by day and model; for an admin, everyone's"""
    since = query.since or datetime.now(UTC).date() - timedelta(days=DEFAULT_DAYS)
    account_id = None if caller().admin else caller().account_id
    with farm().db.read() as tx:
        return reply(UsageList(data=usage.of(tx, account_id, since, query.until)))


@admin_routes.post("/models/<name>/pause", responses={200: ModelDemand})
def pause_model(path: ByName) -> Response:
    """Start no more of a model's jobs. They are still accepted (admin)"""
    return _set_paused(path.name, paused=True)


@admin_routes.post("/models/<name>/resume", responses={200: ModelDemand})
def resume_model(path: ByName) -> Response:
    """Undo a pause (admin)"""
    return _set_paused(path.name, paused=False)
