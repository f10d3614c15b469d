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
from farm_api.compat.dialect import Dialect, dialect_routes
from farm_api.compat.references import Reference, refuse_other_uploads, source_of
from farm_api.downloads import read_file
from farm_api.pacing import paced
from farm_api.params import Submission
from farm_api.replies import json_listing, streamed

routes = dialect_routes("images")

ENCODED_BYTES = 3 * 2**16
"""How much is encoded at once. Base64 pieces can be joined if each is of a multiple of three bytes."""


def _makes_video(model: ModelConfig) -> bool:
    return bool(model.card and model.card.motion)


class NewImage(Dialect):
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: ImageFormat | None = None

    def image_format(self, model: ModelConfig) -> ImageFormat:
        """The format to answer in.

        A video model's picture is a video of one frame: a PNG inside its zip, and a JPEG as its poster.
        """
        if self.format:
            raise refused("format", "Here it is called output_format.")
        if not _makes_video(model):
            return self.output_format or "png"
        offered: list[ImageFormat] = ["jpeg"] if self.response_format == "url" else ["png", "jpeg"]
        if self.output_format not in (None, *offered):
            message = f"{model.name} is a video model, whose {self.response_format} is {' or '.join(offered)}."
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
    _, content = read_file(job.id, "poster" if is_poster else "output", index)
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
    refuse_other_uploads()
    model = body.find_model()
    image_format = body.image_format(model)
    if not _makes_video(model):
        return _answer(body, body.to_request(model, {}, format=image_format), image_format, header)
    if (body.num_frames or 1) > 1:
        raise refused("num_frames", "This route gives one frame. POST /v1/videos makes more.")
    return _answer(body, body.to_request(model, {}, format="frames", num_frames=1), image_format, header)


@routes.post("/images/edits", responses={200: Images, 202: Job})
def edit_images(body: ImageEdit, header: Submission) -> Response:
    """Make pictures from a picture, and perhaps a mask"""
    refuse_other_uploads("image", "mask")
    if body.images and body.image:
        raise refused("images", "Give image or images, not both.")
    image = source_of("image", body.images[0] if body.images else body.image)
    mask = source_of("mask", body.mask)
    if image is None:
        raise refused("image", "Give the picture to edit.")
    model = body.find_model()
    if model.card and model.card.kind != "image":
        raise refused("model", f"{model.name} edits no pictures. GET /v1/models lists the others.")
    inputs = {"image": image.address}
    if mask:
        inputs["mask_image"] = mask.address
    image_format = body.image_format(model)
    return _answer(body, body.to_request(model, inputs, format=image_format), image_format, header)
