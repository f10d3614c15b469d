"""Turns the cells of one row into the fields of a request."""

import json
import re
from collections.abc import Iterable
from functools import cache, partial
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from farm.cli.shots import numerals
from farm.cli.shots.columns import GROUPS, Column
from farm.spec.request import JobRequest

CHOICES = {"quality", "format", "generator_device", "scheduler"}
SWITCHES = {"cut", "rejoin", "hold_colour"}
"""The fields that are true or false."""
SPREADSHEET_ERRORS = {"#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#N/A", "#NUM!", "#NULL!", "#ERROR!"}
UNITS = {
    "seconds": "s|secs?|seconds?",
    "deadline_seconds": "s|secs?|seconds?",
    "fps": "fps",
    "width": "px",
    "height": "px",
}
LORA_SEPARATOR = re.compile(r"[;+\n]|,(?!\d+\s*(?:$|[,;+\n]))")
"""A comma before digits alone is no separator, but the decimal comma of a scale."""
SIZE = re.compile(r"(?P<width>[0-9]{1,9})\s*[xX\u00d7*]\s*(?P<height>[0-9]{1,9})")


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


def lora(text: str, decimal_mark: str | None = ".") -> dict[str, Any]:
    """Parse NAME or NAME:SCALE."""
    name, colon, scale = text.partition(":")
    use: dict[str, Any] = {"name": name.strip()}
    if colon:
        use["scale"] = numerals.number(scale.strip(), decimal_mark, fits=lambda value: abs(value) <= 10)
    return use


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"This must be JSON: {error}.") from None


def argument(text: str, decimal_mark: str | None) -> Any:
    """Parse an argument of the pipeline, whose type the list can't know."""
    if numerals.is_number(text):
        return numerals.number(text, decimal_mark)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    return _parsed(text) if text.startswith(("[", '"')) else text


def _number(field: str, text: str, decimal_mark: str | None) -> int | float:
    if field in UNITS:
        text = re.sub(rf"(?i)(?<=\d) ?({UNITS[field]})$", "", text)
    return numerals.number(text, decimal_mark, whole=_json_type(field) == "integer", fits=partial(_fits, field))


def _value(column: Column, text: str, decimal_mark: str | None) -> Any:
    """Parse a cell's text as its column's kind of value."""
    field = column.field
    if text in SPREADSHEET_ERRORS:
        raise ValueError(f"The spreadsheet left the error {text} here. Mend the formula, or format the cell as text.")
    if column == Column("webhook", "events"):
        return re.split(r"[\s,;]+", text)
    if column.member:
        return argument(text, decimal_mark) if field == "params" else text
    if field == "size":
        return text
    if field in SWITCHES:
        return text.lower()
    if field == "loras" and not text.startswith("["):
        return [lora(use, decimal_mark) for use in LORA_SEPARATOR.split(text) if use.strip()]
    if field == "webhook" and not text.startswith("{"):
        return {"url": text}
    if field in GROUPS or field in ("scenes", "loras", "source_cuts"):
        return _parsed(text)
    if _json_type(field) in ("integer", "number"):
        return _number(field, text, decimal_mark)
    return text.lower() if field in CHOICES else text


def _expand(column: Column, value: Any) -> dict[Column, Any]:
    """The fields that one value sets. A size sets two, and a JSON object one for each of its members."""
    if column.member:
        return {column: value}
    if column.field == "size":
        sides = SIZE.fullmatch(str(value))
        if not sides:
            raise ValueError(f"'{str(value)[:40]}' is not WIDTHxHEIGHT, such as 1280x720.")
        return {Column(side): int(sides[side]) for side in ("width", "height")}
    if column.field in GROUPS:
        if not isinstance(value, dict):
            raise ValueError("This must be a JSON object.")
        return {Column(column.field, name): item for name, item in value.items()}
    if isinstance(value, bool) and column.field not in SWITCHES:
        raise ValueError("This can't be true or false.")
    if column.field == "name" and isinstance(value, int):
        return {column: str(value)}
    return {column: value}


def _fields_of_cell(column: Column, cell: Any, decimal_mark: str | None) -> dict[Column, Any]:
    """An empty cell gives nothing, so that the default applies."""
    if cell is None:
        return {}
    if not isinstance(cell, str):  # From a JSON file.
        return _expand(column, cell)
    if not cell.strip():
        return {}
    return _expand(column, _value(column, cell.strip(), decimal_mark))


def fields_of(cells: Iterable[tuple[Column, Any]], decimal_mark: str | None) -> dict[Column, Any]:
    """Parse a row's cells. A ValueError names the column at fault."""
    found: dict[Column, Any] = {}
    for column, cell in cells:
        try:
            for target, value in _fields_of_cell(column, cell, decimal_mark).items():
                if target in found and found[target] != value:
                    raise ValueError(f"The shot gives {target.label} twice.")
                found[target] = value
        except ValueError as error:
            raise ValueError(f"{column.label}: {error}") from None
    return found


def nested(fields: dict[Column, Any]) -> dict[str, Any]:
    """Put the fields in the shape of a request."""
    request: dict[str, Any] = {}
    for (field, member), value in fields.items():
        if member is None:
            request[field] = value
        else:
            request.setdefault(field, {})[member] = value
    return request
