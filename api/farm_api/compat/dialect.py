"""Reads the dialect's fields as a job's request. What the farm can't honour is refused, never dropped."""

import base64
import re
from typing import Any

from flask import Response, request
from flask_openapi import APIBlueprint
from pydantic import ValidationError, model_validator

from farm.server.models import registry
from farm.spec.model_config import ModelConfig
from farm.spec.request import JobRequest, LoraUse
from farm.spec.values import FreeForm, Input, Label, invalid, refusal, refused
from farm_api import forms
from farm_api.auth import keyed
from farm_api.context import farm

ARGUMENTS = {"guidance_scale_2", "true_cfg_scale", "flow_shift", "boundary_ratio", "max_sequence_length", "strength"}
"""Fields of the dialect that are `params` here."""
STRUCTURED = {"lora", "loras", "extra_params", "diffusers_kwargs", "params", "inputs", "scenes", "metadata", "webhook"}
"""A form gives these as JSON text."""
IDLE: dict[str, tuple[str, ...]] = {
    "background": ("auto", "opaque"),
    "enable_frame_interpolation": ("false",),
    "enable_upscaling": ("false",),
    "generate_sound": ("false",),
    "moderation": ("auto",),
    "output_compression": ("100",),
    "output_quality": ("default",),
    "partial_images": ("0",),
    "stream": ("false",),
    "style": ("vivid",),
}
"""Features that the farm lacks, each with the values that ask for nothing."""
SYNONYMS = {"num_outputs_per_prompt": "n", "safety_identifier": "user"}
QUALITIES = {"low": "fast"} | dict.fromkeys(["auto", "standard", "medium", "hd", "high", "xhigh", "max"], "lossless")


class Reference(Input):
    image_url: str | None = None
    video_url: str | None = None
    file_id: str | None = None


class Dialect(JobRequest):
    """A job's own fields are taken as well."""

    model: Label | None = None
    size: str | None = None
    user: Label | None = None
    lora: LoraUse | None = None
    extra_params: FreeForm = {}
    diffusers_kwargs: FreeForm = {}
    enable_teacache: bool = False
    guidance_scale_2: float | None = None
    true_cfg_scale: float | None = None
    flow_shift: float | None = None
    boundary_ratio: float | None = None
    max_sequence_length: int | None = None
    strength: float | None = None

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, data: Any) -> Any:
        form = forms.came_as_form()
        data = {name: value for name, value in data.items() if value is not None and not (form and value == "")}
        for name in data.keys() & IDLE.keys():
            if str(data.pop(name)).lower() not in IDLE[name]:
                raise refusal(name, "The farm has no such feature. Leave it out.")
        for name in data.keys() & STRUCTURED if form else ():
            data[name] = forms.as_json_value(data[name])
        if isinstance(lora := data.get("lora"), dict) and lora.keys() & {"path", "local_path", "lora_path"}:
            raise refusal("lora", "Give a name and a scale, with no path. GET /v1/loras lists the names.")
        for name in data.keys() & SYNONYMS.keys():
            data[SYNONYMS[name]] = data.pop(name)
        if "num_frames" in data:  # the dialect's rule; its clients often send both
            data.pop("seconds", None)
        if isinstance(quality := data.get("quality"), str):
            data["quality"] = QUALITIES.get(quality, quality)
        return data

    def entry(self) -> ModelConfig:
        """Clients of a one-model server name it by its Hub id. A folder's path is for admins alone to know."""
        with farm().db.read() as tx:
            name = self.model or registry.default_name(tx, farm().settings.default_model)
            if name.find("/") > 0:
                name = next((entry.name for entry in registry.entries(tx) if entry.source == name), name)
            return registry.get(tx, name)

    def job(self, entry: ModelConfig, inputs: dict[str, str], **fields: Any) -> JobRequest:
        if self.enable_teacache and self.quality == "exact":
            raise refused("enable_teacache", "It approximates, which the quality `exact` forbids.")
        params = self.params | self.diffusers_kwargs | self.extra_params
        params = forms.typed_params(params, entry.card) if forms.came_as_form() else params
        translated = {
            "model": entry.name,
            "inputs": self.inputs | inputs,
            "params": params | self.model_dump(include=ARGUMENTS, exclude_none=True),
            "loras": [*self.loras, *filter(None, [self.lora])],
            "metadata": self.metadata | ({"user": self.user} if self.user else {}),
            "quality": "fast" if self.enable_teacache else self.quality,
        }
        own = {name: getattr(self, name) for name in JobRequest.model_fields}
        try:
            return JobRequest(**own | translated | self._sides() | fields)
        except ValidationError as error:
            raise invalid(error) from None

    def _sides(self) -> dict[str, int]:
        if self.size in (None, "", "auto"):
            return {}
        found = re.fullmatch(r"([0-9]{1,6})[xX*]([0-9]{1,6})", self.size.strip())
        if found is None:
            raise refused("size", "Give WIDTHxHEIGHT, such as 1280x704, or auto.")
        sides = {"width": int(found[1]), "height": int(found[2])}
        if any(getattr(self, name) not in (None, side) for name, side in sides.items()):
            raise refused("size", "It disagrees with width and height. Give one or the other.")
        return sides


def source(field: str, given: Reference | str | None) -> tuple[str, bool] | None:
    """An input for a job, and whether it is a video: from an upload, an address or a file's id."""
    uploads = [*request.files.getlist(field), *request.files.getlist(f"{field}[]")]
    if len(uploads) + bool(given) > 1:
        raise refused(field, "Give only one.")
    if uploads:
        # As a data URL, an upload counts towards an Idempotency-Key by its content.
        kind = "video/*" if uploads[0].mimetype.startswith("video/") else ""
        given = f"data:{kind};base64,{base64.b64encode(uploads[0].read()).decode()}"
    if isinstance(given, Reference):
        if given.video_url:
            return given.video_url, True
        given = given.image_url or given.file_id
    return (given, given.startswith("data:video/")) if given else None


def only_uploads(*fields: str) -> None:
    for name in {name.removesuffix("[]") for name in request.files} - set(fields):
        param = ascii(name)[1:-1][:100]
        raise refused(param, "This route takes no such file.")


def _advise_on_retry(response: Response) -> Response:
    """The `openai` package would repeat any 409 or 5xx, with no idempotency key, and each repeat is a render."""
    if response.status_code >= 400 and "Retry-After" not in response.headers:
        response.headers["X-Should-Retry"] = "false"
    return response


def spoken(tag: str) -> APIBlueprint:
    """A group of routes in the dialect."""
    routes = keyed(tag)
    routes.before_request(forms.allow_forms)
    routes.after_request(_advise_on_retry)
    return routes
