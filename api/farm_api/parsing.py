"""Parses users' JSON and URL-encoded text, in bounded memory and with pauses for other requests."""

import json
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

from farm.spec import limits
from farm.spec.errors import TooLarge
from farm_api.pacing import paced, paced_value

SMALL_BYTES = 2**16
"""Text up to this size costs too little to need care."""
JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


def parse_json(text: bytes | str) -> Any:
    """As `json.loads`. Raises TooLarge if the text has too many values, each of which takes memory."""
    if len(text) <= SMALL_BYTES:
        return json.loads(text)
    if isinstance(text, bytes):
        text = text.decode(json.detect_encoding(text), "surrogatepass")
    if _has_too_many_values(text):
        raise TooLarge(f"The limit for a body is {limits.BODY_VALUES} JSON values. Split a large batch.")
    return json.loads(text, object_hook=paced_value, parse_int=_paced_int, parse_float=_paced_float)


def _paced_int(text: str) -> int:
    return paced_value(int(text))


def _paced_float(text: str) -> float:
    return paced_value(float(text))


def _has_too_many_values(text: str) -> bool:
    """Each value follows a comma or an opening bracket, but such marks inside a string start none."""
    excess = _count_marks(text) - limits.BODY_VALUES
    for count, string in enumerate(paced(JSON_STRING.finditer(text))):
        if excess <= 0 or count > 2 * limits.BODY_VALUES:
            break
        excess -= _count_marks(string[0])
    return excess > 0


def _count_marks(text: str) -> int:
    return text.count(",") + text.count("[") + text.count("{")


def parse_url_encoded(body: bytes) -> Iterator[tuple[str, str]]:
    """A form's names and values, in order."""
    if body.count(b"&") >= limits.FORM_FIELDS:
        raise TooLarge(f"The limit for a form is {limits.FORM_FIELDS} fields. Give a long list as JSON text.")
    for field in filter(None, body.split(b"&")):
        name, _, value = field.partition(b"=")
        yield _unquote(name), _unquote(value)


def _unquote(quoted: bytes) -> str:
    pieces = paced(_split_between_escapes(quoted.replace(b"+", b" ")))
    return b"".join(map(unquote_to_bytes, pieces)).decode(errors="replace")


def _split_between_escapes(quoted: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(quoted):
        end = start + SMALL_BYTES
        cut_escape = quoted.find(b"%", end - 2, end)
        if cut_escape != -1:
            end = cut_escape
        yield quoted[start:end]
        start = end
