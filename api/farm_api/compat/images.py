"""/v1/images. Each call is one job, and answers when that has ended."""

import base64
import io
import zipfile
from typing import Literal

from flask import Response
from pydantic import Field

from farm.spec.job import Job
from farm.spec.model_config import ModelConfig
from farm.spec.request import ImageFormat, JobRequest
from farm.spec.values import Value, refused
from farm_api.compat import waiting
from farm_api.compat.dialect import Dialect, Reference, only_uploads, source, spoken
from farm_api.context import published, reply
from farm_api.params import Submission

routes = spoken("images")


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


def _image(job: Job, index: int, kind: ImageFormat, linked: bool) -> Image:
    output, still = job.outputs[index], job.request["format"] == "frames"
    if linked:
        return Image(url=output.poster_url if still else output.url)
    content = published(job.id, "poster" if still and kind == "jpeg" else "output", index, f"image/{kind}").get_data()
    if still and kind == "png":
        with zipfile.ZipFile(io.BytesIO(content)) as frames:
            content = frames.read(frames.namelist()[0])
    return Image(b64_json=base64.b64encode(content).decode())


def _answer(body: NewImage, request: JobRequest, kind: ImageFormat, header: Submission) -> Response:
    job = waiting.rendered(request, header)
    images = [_image(job, index, kind, body.response_format == "url") for index in range(len(job.outputs))]
    size, created = f"{job.outputs[0].width}x{job.outputs[0].height}", int(job.created_at.timestamp())
    return reply(Images(id=job.id, created=created, model=job.model, size=size, output_format=kind, data=images))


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
