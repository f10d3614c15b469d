"""Assembles the Flask app."""

import json
import pkgutil
from collections.abc import Iterator
from datetime import timedelta
from importlib import import_module
from importlib.metadata import version
from types import ModuleType
from typing import Any

from flask import Request, Response, redirect
from flask_openapi import APIBlueprint, OpenAPI
from werkzeug.exceptions import RequestEntityTooLarge

from farm.jobs.submit import Intake
from farm.logs import configure_logs
from farm.outbound.policy import Policy
from farm.services import Services
from farm.settings import Settings, load
from farm.spec import limits
from farm.spec.errors import InvalidRequest
from farm_api import errors, routes
from farm_api.context import Context, reply
from farm_api.watch import Watcher


class JsonRequest(Request):
    def get_json(self, *args: Any, **kwargs: Any) -> Any:
        """The body is JSON whatever its declared type, and a body that isn't gets the parser's reason."""
        body = self.get_data()
        if len(body) == self.max_content_length and self.content_length is None:
            raise RequestEntityTooLarge  # a chunked body is cut off at the limit without complaint
        try:
            parsed = json.loads(body or b"{}")
        except RecursionError:
            raise InvalidRequest(f"The body nests too deeply. The limit is {limits.NESTING} levels.") from None
        except ValueError as error:
            raise InvalidRequest(f"The body is not valid JSON: {error}") from None
        if not isinstance(parsed, dict):
            raise InvalidRequest("The body must be a JSON object.")
        return parsed


def _harden(response: Response) -> Response:
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers.setdefault("Cache-Control", "no-store")
    return response


def _blueprints(package: ModuleType) -> Iterator[APIBlueprint]:
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        yield from (value for value in vars(import_module(found.name)).values() if isinstance(value, APIBlueprint))


def create_app(services: Services) -> OpenAPI:
    settings = services.settings
    app = OpenAPI(
        __name__,
        info={"title": "diffusion-farm", "version": version("diffusion-farm")},
        security_schemes={"key": {"type": "http", "scheme": "bearer"}},
        validation_error_callback=errors.on_invalid,
        doc_prefix="/docs",
        static_folder=None,
    )
    app.request_class = JsonRequest
    app.config.update(MAX_CONTENT_LENGTH=limits.BODY_BYTES, SWAGGER_CONFIG={"validatorUrl": None})
    retention = timedelta(days=settings.retention_days) if settings.retention_days else None
    intake = Intake(Policy(settings.outbound_allow), settings.default_model, retention)
    app.extensions["farm"] = Context(**vars(services), intake=intake, watcher=Watcher(services.db))
    app.register_error_handler(Exception, errors.on_error)
    app.after_request(_harden)
    for blueprint in dict.fromkeys(_blueprints(routes)):
        app.register_api(blueprint)
    app.add_url_rule("/openapi.json", "spec", lambda: reply(app.api_doc))
    for path in ("/", "/docs"):
        app.add_url_rule(path, path, lambda: redirect("/docs/swagger"))
    return app


def serve() -> OpenAPI:
    configure_logs("api")
    return create_app(Services.connect(load(Settings)))
