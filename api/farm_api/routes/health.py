"""Probes for load balancers and container runtimes."""

from flask import Response
from flask_openapi import APIBlueprint
from sqlalchemy import select

from farm_api.context import farm, reply
from farm_api.errors import ErrorBody

routes = APIBlueprint("health", __name__, abp_tags=[{"name": "health"}])


@routes.get("/healthz", responses={200: None})
def alive() -> Response:
    """The process is answering"""
    return reply({"status": "ok"})


@routes.get("/readyz", responses={200: None, 503: ErrorBody})
def ready() -> Response:
    """Jobs can be accepted, which takes only Postgres"""
    with farm().db.read() as tx:
        tx.run(select(1))
    return reply({"status": "ok"})
