"""/v1/images. Each call is one job, and answers when that has ended."""

import base64
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from tempfile import SpooledTemporaryFile
from typing import IO, Literal

from flask import Response
from pydantic import Field

from farm.spec.job import Job
from farm.spec.model_config import ModelConfig
from farm.spec.request import ImageFormat, JobRequest
from farm.spec.values import Value, refused
from farm_api.compat import submitting
from farm_api.compat.dialect import Dialect, Reference, only_uploads, source, spoken
from farm_api.context import read_published
from farm_api.pacing import paced
from farm_api.params import Submission
from farm_api.replies import json_listing, streamed

routes = spoken("images")

ENCODED_BYTES = 3 * 2**16
"""How much is encoded at once. Base64 pieces can be joined if each is of a multiple of three bytes."""


class NewImage(Dialect):
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: ImageFormat | None = None

    def kind(self, entry: ModelConfig) -> ImageFormat:
        """A video model's picture is a video of one frame: a PNG inside its zip, and a JPEG as its poster."""
        if self.format:
            raise refused("format", "Here it is called output_format.")
        if not (entry.card and entry.card.motion):
            return self.output_format or "png"
        offered: list[ImageFormat] = ["jpeg"] if self.response_format == "url" else ["png", "jpeg"]
        if self.output_format not in (None, *offered):
            message = f"{entry.name} is a video model, whose {self.response_format} is {' or '.join(offered)}."
            raise refused("output_format", message)
        return self.output_format or offered[0]


class ImageEdit(NewImage):
    image: Reference | str | None = Field(None, description="In a form, the file itself.")
    images: list[Reference] = Field([], max_length=1)
    mask: Reference | str | None = Field(None, description="Its transparent part is repainted.")


class Image(Value):
    b64_json: str | None = None
    url: str | None = None


class Images(Value):
    id: str
    created: int
    model: str
    size: str
    output_format: ImageFormat
    data: list[Image]


def _is_video_frame(job: Job) -> bool:
    return bool(job.request["format"] == "frames")


def _linked_image(job: Job, index: int) -> Image:
    output = job.outputs[index]
    return Image(url=output.poster_url if _is_video_frame(job) else output.url)


def _inline_image(job: Job, index: int, image_format: ImageFormat) -> Iterator[bytes]:
    """The pieces of an Image's JSON. A picture can be tens of megabytes, so it passes through a file."""
    is_poster = _is_video_frame(job) and image_format == "jpeg"
    _, content = read_published(job.id, "poster" if is_poster else "output", index)
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(SpooledTemporaryFile(ENCODED_BYTES))
        for chunk in paced(content):
            file.write(chunk)
        file.seek(0)
        if _is_video_frame(job) and not is_poster:
            frames = stack.enter_context(zipfile.ZipFile(file))
            file = stack.enter_context(frames.open(frames.namelist()[0]))
        yield b'{"b64_json":"'
        while chunk := file.read(ENCODED_BYTES):
            yield base64.b64encode(chunk)
        yield b'","url":null}'


def _answer(body: NewImage, request: JobRequest, image_format: ImageFormat, header: Submission) -> Response:
    job = submitting.rendered(request, header)
    indexes = range(len(job.outputs))
    images: list[Image] | list[Iterator[bytes]]
    if body.response_format == "url":
        images = [_linked_image(job, index) for index in indexes]
    else:
        images = [_inline_image(job, index, image_format) for index in indexes]
    other_fields = {
        "id": job.id,
        "created": int(job.created_at.timestamp()),
        "model": job.model,
        "size": f"{job.outputs[0].width}x{job.outputs[0].height}",
        "output_format": image_format,
    }
    return streamed(json_listing("data", images, lambda: other_fields))


@routes.post("/images/generations", responses={200: Images, 202: Job})
def generate_images(body: NewImage, header: Submission) -> Response:
    """Make pictures. A video model gives one frame"""
    only_uploads()
    entry = body.entry()
    kind = body.kind(entry)
    if entry.card and entry.card.motion and (body.num_frames or 1) > 1:
        raise refused("num_frames", "This route gives one frame. POST /v1/videos makes more.")
    still = {"format": "frames", "num_frames": 1} if entry.card and entry.card.motion else {}
    return _answer(body, body.job(entry, {}, **{"format": kind} | still), kind, header)


@routes.post("/images/edits", responses={200: Images, 202: Job})
def edit_images(body: ImageEdit, header: Submission) -> Response:
    """Make pictures from a picture, and perhaps a mask"""
    only_uploads("image", "mask")
    if body.images and body.image:
        raise refused("images", "Give image or images, not both.")
    image, mask = source("image", body.images[0] if body.images else body.image), source("mask", body.mask)
    if image is None:
        raise refused("image", "Give the picture to edit.")
    entry = body.entry()
    if entry.card and entry.card.kind != "image":
        raise refused("model", f"{entry.name} edits no pictures. GET /v1/models lists the others.")
    inputs = {"image": image[0]} | ({"mask_image": mask[0]} if mask else {})
    kind = body.kind(entry)
    return _answer(body, body.job(entry, inputs, format=kind), kind, header)
