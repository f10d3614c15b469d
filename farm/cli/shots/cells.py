"""Turns the cells of one row into the fields of a request."""

import json
import re
from collections.abc import Iterable
from functools import cache, partial
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from farm.cli.shots import numerals
from farm.cli.shots.columns import GROUPS, Column, label
from farm.spec.request import JobRequest

CHOICES = {"quality", "format", "generator_device"}
SPREADSHEET_ERRORS = {"#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#N/A", "#NUM!", "#NULL!", "#ERROR!"}
UNITS = {
    "seconds": "s|secs?|seconds?",
    "deadline_seconds": "s|secs?|seconds?",
    "fps": "fps",
    "width": "px",
    "height": "px",
}


@cache
def _adapter(field: str) -> TypeAdapter[Any]:
    info = JobRequest.model_fields[field]
    bounded: Any = Annotated[info.annotation, info]
    return TypeAdapter(bounded)


@cache
def _json_type(field: str) -> str | None:
    schema = _adapter(field).json_schema()
    return str(schema.get("anyOf", [schema])[0].get("type"))


def _fits(field: str, value: float) -> bool:
    try:
        _adapter(field).validate_python(value)
    except ValidationError:
        return False
    return True


def lora(text: str, point: str | None = ".") -> dict[str, Any]:
    """NAME or NAME:SCALE."""
    name, colon, scale = (part.strip() for part in text.partition(":"))
    return (
        {"name": name, "scale": numerals.number(scale, point, fits=lambda n: abs(n) <= 10)} if colon else {"name": name}
    )


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"This must be JSON: {error}.") from None


def _argument(text: str, point: str | None) -> Any:
    if numerals.looks_like_one(text):
        return numerals.number(text, point)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return _parsed(text) if text.startswith(("[", '"')) else text


def _value(column: Column, text: str, point: str | None) -> Any:
    field, member = column
    if text in SPREADSHEET_ERRORS:
        raise ValueError(f"The spreadsheet left the error {text} here. Mend the formula, or format the cell as text.")
    if member:
        if column == ("webhook", "events"):
            return re.split(r"[\s,;]+", text)
        return _argument(text, point) if field == "params" else text
    if field == "size":
        return text
    if field == "loras" and not text.startswith("["):
        # A comma before digits and no letter is a decimal comma.
        uses = re.split(r"[;+\n]|,(?!\d+\s*(?:$|[,;+\n]))", text)
        return [lora(use, point) for use in uses if use.strip()]
    if field == "webhook" and not text.startswith("{"):
        return {"url": text}
    if field in GROUPS or field in ("scenes", "loras"):
        return _parsed(text)
    if (kind := _json_type(field)) in ("integer", "number"):
        bare = re.sub(rf"(?i)(?<=\d) ?({UNITS[field]})$", "", text) if field in UNITS else text
        return numerals.number(bare, point, kind == "integer", partial(_fits, field))
    return text.lower() if field in CHOICES else text


def _spread(column: Column, value: Any) -> Iterable[tuple[Column, Any]]:
    field, member = column
    if field == "size":
        if not (sides := re.fullmatch(r"([0-9]{1,9})\s*[xX\u00d7*]\s*([0-9]{1,9})", str(value))):
            raise ValueError(f"'{str(value)[:40]}' is not WIDTHxHEIGHT, such as 1280x720.")
        return [(("width", None), int(sides[1])), (("height", None), int(sides[2]))]
    if member is None and field in GROUPS:
        if not isinstance(value, dict):
            raise ValueError("This must be a JSON object.")
        return [((field, name), item) for name, item in value.items()]
    if member is None and isinstance(value, bool):
        raise ValueError("This can't be true or false.")
    return [(column, str(value) if field == "name" and isinstance(value, int) else value)]


def fields_of(cells: Iterable[tuple[Column, Any]], point: str | None) -> dict[Column, Any]:
    """An empty cell gives nothing, so that the default applies."""
    found: dict[Column, Any] = {}
    for column, cell in cells:
        try:
            text = cell.strip() if isinstance(cell, str) else None
            if cell is None or text == "":
                continue
            for target, value in _spread(column, cell if text is None else _value(column, text, point)):
                if target in found and found[target] != value:
                    raise ValueError(f"The shot gives {label(target)} twice.")
                found[target] = value
        except ValueError as error:
            raise ValueError(f"{label(column)}: {error}") from None
    return found


def nested(fields: dict[Column, Any]) -> dict[str, Any]:
    request: dict[str, Any] = {}
    for (field, member), value in fields.items():
        if member is None:
            request[field] = value
        else:
            request.setdefault(field, {})[member] = value
    return request
