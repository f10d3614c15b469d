"""Every failure leaves as {"error": {"code", "message", "param"}}."""

import json

import structlog
from flask import Response, request
from flask_openapi.types import ResponseDict
from pydantic import ValidationError
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from farm.spec.errors import FarmError, Unauthorized
from farm.spec.values import Value, invalid
from farm_api import request_ids

log = structlog.get_logger()


class ErrorDetail(Value):
    code: str
    message: str
    param: str | None


class ErrorBody(Value):
    error: ErrorDetail


RESPONSES: ResponseDict = {422: ErrorBody, "default": ErrorBody}
"""For the OpenAPI spec. Unless 422 is named, flask-openapi describes it as a list."""


def _response(status: int, code: str, message: str, param: str | None = None) -> Response:
    body = json.dumps({"error": {"code": code, "message": message, "param": param}})
    return Response(body, status, content_type="application/json")


def on_invalid(error: ValidationError) -> Response:
    return on_error(invalid(error))


def on_error(error: Exception) -> Response:
    if isinstance(error, FarmError):
        if error.status >= 500:
            log.warning("request_refused", request_id=request_ids.current(), cause=error.message)
        response = _response(error.status, error.code, error.message, error.param)
        if error.retry_after:
            response.headers["Retry-After"] = str(error.retry_after)
        if isinstance(error, Unauthorized):
            response.headers["WWW-Authenticate"] = "Bearer"
        return response
    if isinstance(error, RequestEntityTooLarge):
        advice = "Split a large batch, and send large inputs through POST /v1/files."
        return _response(413, "too_large", f"The limit for this body is {request.max_content_length} bytes. {advice}")
    if isinstance(error, HTTPException):
        response = _response(error.code or 500, error.name.lower().replace(" ", "_"), error.description or error.name)
        response.headers.extend(header for header in error.get_headers() if header[0] == "Allow")
        return response
    log.error("request_failed", request_id=request_ids.current(), route=str(request.url_rule), exc_info=error)
    return _response(500, "internal_error", "The farm hit a fault of its own. Its log has the details.")
