"""Reads a form, which has only names and text, as the JSON that it stands for."""

from collections.abc import Iterable
from typing import Any

from flask import g, request

from farm.spec import limits
from farm.spec.card import Card
from farm.spec.values import printable, refused
from farm_api.pacing import paced
from farm_api.parsing import parse_json

MULTIPART = "multipart/form-data"
URL_ENCODED = "application/x-www-form-urlencoded"


def allow_forms() -> None:
    """Call this before a route that takes forms. On any other, a body is JSON whatever its type says."""
    g.form = request.mimetype in (MULTIPART, URL_ENCODED)


def came_as_form() -> bool:
    return bool(g.get("form"))


def nested(fields: Iterable[tuple[str, list[str]]]) -> dict[str, Any]:
    """Build an object: `a[b]` is a member, `a[]` a list, and `a[][b]` a member of each item of a list."""
    root: dict[str, Any] = {}
    for name, texts in fields:
        try:
            _insert(root, name, texts)
        except (AttributeError, TypeError, ValueError):
            param = printable(name.partition("[")[0])
            raise refused(param, "Its parts differ in shape. Give it as JSON text.") from None
    return root


def _insert(root: dict[str, Any], name: str, texts: list[str]) -> None:
    head, list_mark, member = name.partition("[]")
    *path, last = head.replace("]", "").split("[", limits.NESTING)
    node = root
    for step in path:
        node = node.setdefault(step, {})
    if member:
        items = node.setdefault(last, [{} for _ in texts])
        # A form keeps no order between names, so an item that lacked one would shift the rest.
        for item, text in zip(items, texts, strict=True):
            item[member.strip("[]")] = text
    elif list_mark:
        node[last] = texts
    else:
        node[last] = texts[-1]


def as_json_value(value: Any) -> Any:
    """What a form's text means as JSON. Text that isn't JSON means itself."""
    if isinstance(value, list):
        return [as_json_value(item) for item in paced(value)]
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except (ValueError, RecursionError):
        return value


def typed_params(params: dict[str, Any], card: Card | None) -> dict[str, Any]:
    """Parse a pipeline's arguments as JSON, but for those that the card says are text."""
    parameters = card.parameters if card else {}
    texts = {name for name, parameter in parameters.items() if parameter.types == ["string"]}
    return {name: value if name in texts else as_json_value(value) for name, value in params.items()}
