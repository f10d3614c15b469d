"""Reading a request's body: JSON, or a form on the routes that take one."""

import json
from collections.abc import Iterable
from typing import Any

from flask import Request, g, request
from werkzeug.exceptions import ClientDisconnected, RequestEntityTooLarge

from farm.spec import limits
from farm.spec.card import Card
from farm.spec.errors import InvalidRequest
from farm.spec.values import refused

FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


class JsonRequest(Request):
    max_form_memory_size = limits.BODY_BYTES  # a field may hold a data URL

    def get_json(self, *args: Any, **kwargs: Any) -> Any:
        """The body is JSON whatever its declared type, and a body that isn't gets the parser's reason."""
        body = self.get_data()
        if len(body) < (self.content_length or 0):
            raise ClientDisconnected  # the start of a form would pass for a whole one
        if len(body) == self.max_content_length and self.content_length is None:
            raise RequestEntityTooLarge  # a chunked body is cut off at the limit without complaint
        if came_as_form():
            return nested(self.form.lists())
        try:
            parsed = json.loads(body or b"{}")
        except RecursionError:
            raise InvalidRequest(f"The body nests too deeply. The limit is {limits.NESTING} levels.") from None
        except ValueError as error:
            raise InvalidRequest(f"The body is not valid JSON: {error}") from None
        if not isinstance(parsed, dict):
            raise InvalidRequest("The body must be a JSON object.")
        return parsed


def allow_forms() -> None:
    g.form = request.mimetype in FORMS


def came_as_form() -> bool:
    return bool(g.get("form"))


def nested(fields: Iterable[tuple[str, list[str]]]) -> dict[str, Any]:
    """`a[b]` is a member, `a[]` a list, and `a[][b]` a member of each item of a list."""
    root: dict[str, Any] = {}
    for name, texts in fields:
        head, listed, member = name.partition("[]")
        *path, last = steps = head.replace("]", "").split("[", limits.NESTING)
        node: Any = root
        try:
            for step in path:
                node = node.setdefault(step, {})
            if member:
                # A form keeps no order between names, so an item that lacked one would shift the rest.
                for item, text in zip(node.setdefault(last, [{} for _ in texts]), texts, strict=True):
                    item[member.strip("[]")] = text
            else:
                node[last] = texts if listed else texts[-1]
        except (AttributeError, TypeError, ValueError):
            param = ascii(steps[0])[1:-1][:100]
            raise refused(param, "Its parts differ in shape. Give it as JSON text.") from None
    return root


def loose(value: Any) -> Any:
    """What a form's text means as JSON. Text that isn't JSON means itself."""
    if isinstance(value, list):
        return [loose(item) for item in value]
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def typed(params: dict[str, Any], card: Card | None) -> dict[str, Any]:
    """A form has only text, so the card says which of a pipeline's arguments are meant as text."""
    texts = {name for name, parameter in card.parameters.items() if parameter.types == ["string"]} if card else set()
    return {name: value if name in texts else loose(value) for name, value in params.items()}
