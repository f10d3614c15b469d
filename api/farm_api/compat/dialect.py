"""Reads the dialect's fields as a job's request. What the farm can't honour is refused, never dropped."""

import re
from typing import Any

from flask import Response
from flask_openapi import APIBlueprint
from pydantic import ValidationError, model_validator

from farm.server.models import registry
from farm.spec.model_config import ModelConfig
from farm.spec.request import JobRequest, LoraUse
from farm.spec.values import FreeForm, Label, invalid, refusal, refused
from farm_api import forms
from farm_api.auth import keyed
from farm_api.context import caller, farm

ARGUMENTS = {"guidance_scale_2", "true_cfg_scale", "flow_shift", "boundary_ratio", "max_sequence_length", "strength"}
"""Fields of the dialect that are `params` here."""
STRUCTURED = {"lora", "loras", "extra_params", "diffusers_kwargs", "params", "inputs", "scenes", "metadata", "webhook"}
"""A form gives these as JSON text."""
UNSUPPORTED: dict[str, tuple[str, ...]] = {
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
    def _normalise(cls, data: Any) -> Any:
        data = {name: value for name, value in data.items() if value is not None}
        if forms.came_as_form():
            data = _from_form(data)
        _drop_unsupported(data)
        _refuse_lora_path(data.get("lora"))
        for name in data.keys() & SYNONYMS.keys():
            data[SYNONYMS[name]] = data.pop(name)
        if "num_frames" in data:  # the dialect's rule; its clients often send both
            data.pop("seconds", None)
        if isinstance(quality := data.get("quality"), str):
            data["quality"] = QUALITIES.get(quality, quality)
        return data

    def _check_prompts(self) -> None:
        """Left to the translated request, which has the inputs that an empty prompt needs."""

    def find_model(self) -> ModelConfig:
        """The model that it names. Clients of a one-model server give its Hub id."""
        with farm().db.read() as tx:
            name = self.model or registry.default_name(tx, farm().settings.default_model)
            is_hub_id = name.find("/") > 0  # and not a folder's path, which is for admins alone to know
            if is_hub_id:
                name = next((model.name for model in registry.configs(tx, caller()) if model.source == name), name)
            return registry.get(tx, name, caller())

    def to_request(self, model: ModelConfig, inputs: dict[str, str], **overrides: Any) -> JobRequest:
        if self.enable_teacache and self.quality == "exact":
            raise refused("enable_teacache", "It approximates, which the quality `exact` forbids.")
        fields = {name: getattr(self, name) for name in JobRequest.model_fields}
        fields["model"] = model.name
        fields["inputs"] = self.inputs | inputs
        fields["params"] = self._params(model)
        if self.lora:
            fields["loras"] = [*self.loras, self.lora]
        if self.user:
            fields["metadata"] = self.metadata | {"user": self.user}
        if self.enable_teacache:
            fields["quality"] = "fast"
        try:
            return JobRequest(**fields | self._sides() | overrides)
        except ValidationError as error:
            raise invalid(error) from None

    def _params(self, model: ModelConfig) -> dict[str, Any]:
        params = self.params | self.diffusers_kwargs | self.extra_params
        if forms.came_as_form():
            params = forms.typed_params(params, model.card)
        return params | self.model_dump(include=ARGUMENTS, exclude_none=True)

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


def _from_form(data: dict[str, Any]) -> dict[str, Any]:
    """An empty field counts as left out, and objects and lists come as JSON text."""
    given = {name: value for name, value in data.items() if value != ""}
    return given | {name: forms.as_json_value(given[name]) for name in given.keys() & STRUCTURED}


def _drop_unsupported(data: dict[str, Any]) -> None:
    for name in data.keys() & UNSUPPORTED.keys():
        if str(data.pop(name)).lower() not in UNSUPPORTED[name]:
            raise refusal(name, "The farm has no such feature. Leave it out.")


def _refuse_lora_path(lora: object) -> None:
    if isinstance(lora, dict) and lora.keys() & {"path", "local_path", "lora_path"}:
        raise refusal("lora", "Give a name and a scale, with no path. GET /v1/loras lists the names.")


def _advise_on_retry(response: Response) -> Response:
    """Tell the `openai` package not to repeat a failure. It would repeat any 409 or 5xx, each time as a new render."""
    if response.status_code >= 400 and "Retry-After" not in response.headers:
        response.headers["X-Should-Retry"] = "false"
    return response


def dialect_routes(tag: str) -> APIBlueprint:
    """A group of routes in the dialect."""
    routes = keyed(tag)
    routes.before_request(forms.allow_forms)
    routes.after_request(_advise_on_retry)
    return routes
