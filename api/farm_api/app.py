"""Assembles the Flask app."""

import gc
import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import timedelta
from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import redirect
from flask_openapi import APIBlueprint, OpenAPI

from farm.server.jobs.submit import Intake
from farm.server.logs import configure_logs
from farm.server.outbound.policy import Policy
from farm.server.services import Services
from farm.server.settings import Settings, load
from farm.spec import limits
from farm.spec.request_id import REQUEST_ID_HEADER
from farm_api import compat, dashboard, errors, request_ids, routes
from farm_api.bodies import BoundedRequest
from farm_api.context import Context, reply
from farm_api.database import FairDatabase
from farm_api.reader import Reader
from farm_api.slots import ProcessSlots
from farm_api.watch import Watcher

DEFAULT_HEADERS = [("X-Content-Type-Options", "nosniff"), ("Cache-Control", "no-store")]


def _with_default_headers(app: WSGIApplication) -> WSGIApplication:
    """Add the headers that a route hasn't set. It is middleware, since a Flask hook costs a status read 2% more."""

    def respond(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        defaults = [*DEFAULT_HEADERS, (REQUEST_ID_HEADER, request_ids.assign(environ))]

        def start(status: str, headers: list[tuple[str, str]], error: Any = None, /) -> Any:
            given = dict(headers)
            missing = [(name, value) for name, value in defaults if name not in given]
            return start_response(status, [*headers, *missing], error)

        return app(environ, start)

    return respond


def _blueprints(package: ModuleType) -> Iterator[APIBlueprint]:
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for value in vars(import_module(found.name)).values():
            if isinstance(value, APIBlueprint):
                yield value


def _register(app: OpenAPI, blueprint: APIBlueprint) -> None:
    """Add a group of routes. Left to itself, flask-openapi forgets another group's methods on the same path."""
    earlier = {path: app.paths[path] for path in blueprint.paths.keys() & app.paths.keys()}
    app.register_api(blueprint)
    for path, item in earlier.items():
        methods = {method: operation for method, operation in item if operation}
        app.paths[path] = app.paths[path].model_copy(update=methods)


def _context(services: Services) -> Context:
    settings = services.settings
    retention = timedelta(days=settings.retention_days) if settings.retention_days else None
    intake = Intake(Policy(settings.outbound_allow), settings.default_model, retention)
    reader = Reader(services.db)
    for_routes = replace(services, db=FairDatabase(services.db))
    return Context(**vars(for_routes), intake=intake, reader=reader, watcher=Watcher(services.db, reader))


def create_app(services: Services) -> OpenAPI:
    app = OpenAPI(
        __name__,
        info={"title": "diffusion-farm", "version": version("diffusion-farm")},
        security_schemes={"key": {"type": "http", "scheme": "bearer"}},
        validation_error_callback=errors.on_invalid,
        doc_prefix="/docs",
        static_folder=None,
    )
    app.request_class = BoundedRequest
    app.config.update(MAX_CONTENT_LENGTH=limits.BODY_BYTES, SWAGGER_CONFIG={"validatorUrl": None})
    app.extensions["farm"] = _context(services)
    app.wsgi_app = ProcessSlots(_with_default_headers(app.wsgi_app))  # type: ignore[method-assign]
    app.register_error_handler(Exception, errors.on_error)
    for blueprint in dict.fromkeys([*_blueprints(routes), *_blueprints(compat)]):
        _register(app, blueprint)
    app.add_url_rule("/openapi.json", "spec", lambda: reply(app.api_doc))
    app.add_url_rule("/docs", "docs", lambda: redirect("/docs/swagger"))
    app.register_blueprint(dashboard.blueprint())
    return app


def serve() -> OpenAPI:
    configure_logs("api")
    app = create_app(Services.connect(load(Settings)))
    gc.freeze()  # so that a full collection walks only what requests have made
    return app
