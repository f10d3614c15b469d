"""Translates between a job's request and the form's values.

The form's main prompt and seconds stand for the first scene, whose other fields are named `first.FIELD`.
"""

import re
import secrets
from typing import Any

from flask import request

from farm.spec.card import Card
from farm.spec.errors import InvalidRequest
from farm.spec.job import Job
from farm.spec.request import JobRequest
from farm_api import forms
from farm_api.dashboard.controls import default_seconds, size_text
from farm_api.dashboard.filters import flat

Values = dict[str, Any]
"""By the `param` of each control. `scenes` has those after the first."""
MAIN_FIELDS = ("prompt", "seconds")
NOT_FOR_A_SEQUEL = ("inputs.", "first.", "seed", "name", "scenes")


def like(job: Job, *, same_model: bool) -> Values:
    """The values that ask for a job again. For another model, only its prompts and scenes."""
    values = flat(job.request)
    values.pop("reuse", None)
    if not same_model:
        values = {name: values.get(name) for name in ("prompt", "scenes")}
    if "width" in values and "height" in values:
        values["size"] = size_text(values["width"], values["height"])
    first, *others = values.pop("scenes", None) or [{}]
    for name, value in first.items():
        values[name if name in MAIN_FIELDS else f"first.{name}"] = value
    return values | {"scenes": others}


def after(job: Job, source: str, *, same_model: bool) -> Values:
    """The values that go on from one of a job's outputs, as its last scene did."""
    earlier = like(job, same_model=same_model)
    values = {name: value for name, value in earlier.items() if not name.startswith(NOT_FOR_A_SEQUEL)}
    if earlier["scenes"]:
        values |= {name: earlier["scenes"][-1][name] for name in MAIN_FIELDS}
    return values | finishing(job, source)


def finishing(job: Job, source: str) -> Values:
    """The values that give one of a job's outputs to a filter, which takes its size and length from it."""
    return {"inputs.video" if "fps" in job.request else "inputs.image": source}


def redoing(job: Job, scene: int) -> Values:
    """The values that reuse a job's other shots, and give the one that begins at this scene a new seed."""
    values: Values = like(job, same_model=True) | {"reuse": job.id}
    if not 0 <= scene < len(job.request.get("scenes", [])):
        raise InvalidRequest("The job has no such scene.", "scene")
    seed = secrets.randbits(32)
    if scene == 0:
        return values | {"first.seed": seed}
    others = list(values["scenes"])
    others[scene - 1] = others[scene - 1] | {"seed": seed}
    return values | {"scenes": others}


def submitted_fields() -> dict[str, Any]:
    """Read the form, less its empty controls, which ask for the default. Its CRLFs become plain line breaks."""
    filled = ((name, texts) for name, texts in request.form.lists() if any(texts))
    return forms.nested((name, [text.replace("\r\n", "\n") for text in texts]) for name, texts in filled)


def to_request(fields: dict[str, Any], card: Card | None) -> JobRequest:
    if size := re.fullmatch(r"(\d+)\D+(\d+)", fields.pop("size", "")):
        fields["width"], fields["height"] = size.groups()
    if "scenes" in fields or "first" in fields:
        first = {"prompt": fields.pop("prompt", ""), "seconds": fields.pop("seconds", default_seconds(card))}
        others = [{name: text for name, text in scene.items() if text} for scene in fields.get("scenes", [])]
        fields["scenes"] = [first | fields.pop("first", {}), *others]
    scales = fields.pop("scale", {})
    fields["loras"] = [{"name": name, "scale": scales.get(name, 1)} for name in fields.pop("lora", {})]
    fields["params"] = forms.typed_params(fields.get("params", {}), card)
    return JobRequest(**fields)
