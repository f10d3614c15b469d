"""Replies that may be too large to build at once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain

from flask import Response, stream_with_context
from pydantic_core import to_json

from farm_api import slots
from farm_api.pacing import paced

CHUNK_BYTES = 2**18


def streamed(pieces: Iterable[bytes], status: int = 200, content_type: str = "application/json") -> Response:
    """Send the pieces as they are made.

    The first chunk is made before the status is sent, so a short reply has a length, and fails as
    any other does. A later failure breaks the connection, which no client takes for a whole reply.
    """
    slots.take(slots.LARGE_REPLIES)
    chunks = _chunks(pieces)
    first = next(chunks)
    if len(first) < CHUNK_BYTES:
        slots.current().release(slots.LARGE_REPLIES)
        return Response(first, status, content_type=content_type)
    return Response(stream_with_context(chain([first], chunks)), status, content_type=content_type)


def _chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join the pieces. Only the last chunk is shorter than CHUNK_BYTES."""
    chunk = bytearray()
    for piece in paced(pieces):
        chunk += piece
        if len(chunk) >= CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def json_listing(
    name: str, items: Iterable[object], other_fields: Callable[[], Mapping[str, object]] = dict
) -> Iterator[bytes]:
    """The pieces of a JSON object that has a long list under `name`.

    `other_fields` is called after the list is written, so they may describe it. An item that is an
    iterator gives the pieces of its own JSON.
    """
    yield b"{%s:[" % to_json(name)
    for index, item in enumerate(items):
        if index:
            yield b","
        if isinstance(item, Iterator):
            yield from item
        else:
            yield to_json(item)
    yield b"]"
    for field, value in other_fields().items():
        yield b",%s:%s" % (to_json(field), to_json(value))
    yield b"}"
