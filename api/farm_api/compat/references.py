"""The dialect's ways to give a picture or a video: an upload, an address, or a file's id."""

import base64
from dataclasses import dataclass

from flask import request

from farm.spec.values import Input, printable, refused


class Reference(Input):
    image_url: str | None = None
    video_url: str | None = None
    file_id: str | None = None


@dataclass(frozen=True)
class InputSource:
    address: str
    """As a job's `inputs` take it."""
    is_video: bool


def source_of(field: str, given: Reference | str | None) -> InputSource | None:
    """The input in a field, from its value or from an upload under its name."""
    uploads = [*request.files.getlist(field), *request.files.getlist(f"{field}[]")]
    if len(uploads) > 1 or (uploads and given):
        raise refused(field, "Give only one.")
    if uploads:
        # As a data URL, an upload counts towards an Idempotency-Key by its content.
        media_type = "video/*" if uploads[0].mimetype.startswith("video/") else ""
        given = f"data:{media_type};base64,{base64.b64encode(uploads[0].read()).decode()}"
    if isinstance(given, Reference):
        if given.video_url:
            return InputSource(given.video_url, is_video=True)
        given = given.image_url or given.file_id
    if not given:
        return None
    return InputSource(given, is_video=given.startswith("data:video/"))


def refuse_other_uploads(*fields: str) -> None:
    for name in request.files:
        field = name.removesuffix("[]")
        if field not in fields:
            raise refused(printable(field), "This route takes no such file.")
