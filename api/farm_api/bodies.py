"""Reading a request's body within bounds of memory and time: JSON, or a form on the routes that take one."""

import io
from collections.abc import Iterator
from typing import IO, Any, cast

from flask import Request
from werkzeug.datastructures import FileStorage, MultiDict
from werkzeug.exceptions import ClientDisconnected, RequestEntityTooLarge
from werkzeug.formparser import FormDataParser
from werkzeug.utils import cached_property

from farm.spec import limits
from farm.spec.errors import InvalidRequest
from farm_api import forms, slots
from farm_api.pacing import pace
from farm_api.parsing import SMALL_BYTES, parse_json, parse_url_encoded

UPLOAD_FORM_FIELDS = 16
"""For a body that may be too large for memory. Its files go to disk, but its other fields don't."""


class BodyStream(io.RawIOBase):
    """A body, read at a pace that lets other requests run. One that ends too soon or too late is an error."""

    def __init__(self, source: IO[bytes], declared_bytes: int | None, most_bytes: int) -> None:
        self._source = source
        self._declared_bytes = declared_bytes
        self._most_bytes = most_bytes
        self._read_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        pace()
        try:
            data = self._source.read(len(buffer))
        except OSError:
            raise ClientDisconnected from None
        if not data and self._read_bytes < (self._declared_bytes or 0):
            raise ClientDisconnected  # the start of a form would pass for a whole one
        self._read_bytes += len(data)
        if self._read_bytes > self._most_bytes:
            raise RequestEntityTooLarge
        self._reserve_memory(ended=not data)
        buffer[: len(data)] = data
        return len(data)

    def _reserve_memory(self, *, ended: bool) -> None:
        streamed_to_storage = self._most_bytes > limits.BODY_BYTES
        if self._read_bytes <= SMALL_BYTES or streamed_to_storage:
            return
        expected = self._declared_bytes or self._most_bytes
        slots.take(slots.BODY_BYTES, self._read_bytes if ended else expected)


class FormParser(FormDataParser):
    def parse(
        self, stream: IO[bytes], mimetype: str, content_length: int | None, options: dict[str, str] | None = None
    ) -> tuple[IO[bytes], MultiDict[str, str], MultiDict[str, FileStorage]]:
        if mimetype != forms.URL_ENCODED:
            return super().parse(stream, mimetype, content_length, options)
        # werkzeug would parse any number of fields, of any size, without a pause.
        body = b"".join(_chunks(stream, self.max_form_memory_size or limits.BODY_BYTES))
        return stream, MultiDict(parse_url_encoded(body)), MultiDict()


def _chunks(stream: IO[bytes], most_bytes: int) -> Iterator[bytes]:
    total = 0
    while chunk := stream.read(SMALL_BYTES):
        total += len(chunk)
        if total > most_bytes:
            raise RequestEntityTooLarge
        yield chunk


class BoundedRequest(Request):
    form_data_parser_class = FormParser

    @cached_property
    def stream(self) -> IO[bytes]:
        """gunicorn ends its stream where the body ends, so reading to the end is safe."""
        most_bytes = self.max_content_length or limits.BODY_BYTES
        if (self.content_length or 0) > most_bytes:
            raise RequestEntityTooLarge
        return cast(IO[bytes], BodyStream(self.environ["wsgi.input"], self.content_length, most_bytes))

    def make_form_data_parser(self) -> FormDataParser:
        parser = super().make_form_data_parser()
        if (self.max_content_length or 0) > limits.BODY_BYTES:
            parser.max_form_memory_size = 4 * SMALL_BYTES
            parser.max_form_parts = UPLOAD_FORM_FIELDS
        else:
            parser.max_form_memory_size = limits.BODY_BYTES  # a field may hold a data URL
            parser.max_form_parts = limits.FORM_FIELDS
        return parser

    def get_json(self, *args: Any, **kwargs: Any) -> Any:
        """The body is JSON whatever its declared type, and a body that isn't gets the parser's reason."""
        if forms.came_as_form():
            return forms.nested(self.form.lists())
        body = b"".join(_chunks(self.stream, limits.BODY_BYTES))
        try:
            parsed = parse_json(body or b"{}")
        except RecursionError:
            raise InvalidRequest(f"The body nests too deeply. The limit is {limits.NESTING} levels.") from None
        except ValueError as error:
            raise InvalidRequest(f"The body is not valid JSON: {error}") from None
        if not isinstance(parsed, dict):
            raise InvalidRequest("The body must be a JSON object.")
        return parsed
