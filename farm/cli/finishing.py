"""Turns one render into a batch that also smooths and upscales it."""

from dataclasses import dataclass
from typing import Any, get_args

from farm.client import Client
from farm.models.presets import SMOOTH
from farm.spec.errors import InvalidRequest, NotFound
from farm.spec.job import Job
from farm.spec.request import SOUNDTRACK, ImageFormat

OF_THE_RESULT = ("name", "format", "crf", "webhook")
"""Fields that go to the last stage only."""
OF_EVERY_STAGE = ("priority", "deadline_seconds", "metadata")
FIRST_STAGE = "jobs.0."


@dataclass(frozen=True)
class Finishing:
    smooth_fps: float | None = None
    upscaler: str | None = None

    @property
    def is_wanted(self) -> bool:
        return bool(self.smooth_fps or self.upscaler)

    def submit(self, client: Client, fields: dict[str, Any]) -> list[Job]:
        """Submit a request's stages. Each takes the output of the one before, and the last has the result."""
        if not self.is_wanted:
            return [client.submit(**fields)]
        if (fields.get("n") or 1) > 1:
            raise InvalidRequest("n: Only one output can be smoothed or upscaled at a time. Leave it out.", "n")
        try:
            return client.submit_batch(self._stages(fields, _kind_of_result(client, fields))).jobs
        except (InvalidRequest, NotFound) as error:
            param = error.param and error.param.removeprefix(FIRST_STAGE)
            raise type(error)(error.message.removeprefix(FIRST_STAGE), param, code=error.code) from None

    def _stages(self, fields: dict[str, Any], kind: str) -> list[dict[str, Any]]:
        if self.smooth_fps and kind == "image":
            raise InvalidRequest("--smooth: A picture has no frame rate. Leave it out.")
        first = {name: value for name, value in fields.items() if name not in OF_THE_RESULT}
        shared = {name: fields.get(name) for name in OF_EVERY_STAGE}
        filters: list[dict[str, Any]] = []
        if self.smooth_fps:
            filters.append(shared | {"name": "smoothed", "model": SMOOTH, "fps": self.smooth_fps})
        if self.upscaler:
            filters.append(shared | {"name": "upscaled", "model": self.upscaler})
        if finishes_a_file(fields):
            stages = [first | {name: value for name, value in filters.pop(0).items() if value is not None}]
        else:
            stages = [first | {"name": "drawn"}]
        for stage in filters:
            stages.append(stage | {"inputs": {kind: f"@{stages[-1]['name']}"}})
        stages[-1] |= {name: fields.get(name) for name in OF_THE_RESULT}
        return stages


def finishes_a_file(fields: dict[str, Any]) -> bool:
    """Whether there is nothing to draw first: only a video or a picture, with no prompt or model."""
    draws = fields.get("prompt") is not None or fields.get("scenes") or fields.get("model")
    return not draws and set(fields.get("inputs") or {}) - {SOUNDTRACK} in ({"video"}, {"image"})


def _kind_of_result(client: Client, fields: dict[str, Any]) -> str:
    """The input of a filter's that takes it. For a model that has no card yet, the format has to say."""
    if finishes_a_file(fields):
        return "image" if "image" in fields["inputs"] else "video"
    if fields.get("format"):
        return "image" if fields["format"] in get_args(ImageFormat) else "video"
    card = client.model(fields["model"]).card
    return "image" if card and card.kind == "image" else "video"
