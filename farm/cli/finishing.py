"""Turns one render into a batch that also smooths and upscales it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

from farm.client import Client
from farm.models.presets import SMOOTH
from farm.spec.errors import InvalidRequest, NotFound
from farm.spec.job import Job
from farm.spec.request import SOUNDTRACK, ImageFormat

OF_THE_RESULT = ("name", "format", "crf", "webhook")
"""Fields that go to the last stage only."""
OF_EVERY_STAGE = ("priority", "deadline_seconds", "metadata", "gpus")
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
            [only] = _reusing(client, [fields])
            return [client.submit(**only)]
        if (fields.get("n") or 1) > 1:
            raise InvalidRequest("n: Only one output can be smoothed or upscaled at a time. Leave it out.", "n")
        stages = _reusing(client, self._stages(fields, _kind_of_result(client, fields)))
        try:
            return client.submit_batch(stages).jobs
        except (InvalidRequest, NotFound) as error:
            param = error.param.removeprefix(FIRST_STAGE) if error.param else None
            raise type(error)(error.message.removeprefix(FIRST_STAGE), param, code=error.code) from None

    def first_stage(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The first stage's request. Only it can be estimated, as the others' sources don't exist yet."""
        if not (self.is_wanted and finishes_a_file(fields)):
            return fields
        return self._stages(fields, _kind_of_file(fields))[0]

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
    if _has_prompts(fields) or fields.get("model"):
        return False
    inputs = set(fields.get("inputs") or {}) - {SOUNDTRACK}
    return inputs in ({"video"}, {"image"})


def _has_prompts(fields: dict[str, Any]) -> bool:
    return fields.get("prompt") is not None or bool(fields.get("scenes"))


def _reusing(client: Client, stages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Have each stage reuse the earlier render's stage that had its model. `reuse` may name any one of those."""
    named = stages[0].get("reuse")
    earlier = {}
    if named:
        with suppress(NotFound):  # the submission says so, and names the field
            earlier = {job.model: job.id for job in _chain_of(client, client.get(named))}
    return [stage | {"reuse": earlier.get(stage["model"], stage.get("reuse"))} for stage in stages]


def _chain_of(client: Client, job: Job) -> list[Job]:
    """All the stages of the render that a job belongs to, and last the job again, so that it wins over its like."""
    members = client.get_batch(job.batch).jobs if job.batch else []
    source_ids = {member.id: _filtered_source(member) for member in members}
    first_id = job.id
    while (source_id := source_ids.get(first_id)) in source_ids:
        first_id = source_id
    chain = {first_id}
    for member in members:  # a source comes before what filters it
        if source_ids[member.id] in chain:
            chain.add(member.id)
    return [*(member for member in members if member.id in chain), job]


def _filtered_source(job: Job) -> str | None:
    return None if _has_prompts(job.request) else job.request.get("inputs", {}).get("video")


def _kind_of_file(fields: dict[str, Any]) -> str:
    return "image" if "image" in fields["inputs"] else "video"


def _kind_of_result(client: Client, fields: dict[str, Any]) -> str:
    """Whether the first stage makes an `image` or a `video`. With no card yet, only the format can say."""
    if finishes_a_file(fields):
        return _kind_of_file(fields)
    if fields.get("format"):
        return "image" if fields["format"] in get_args(ImageFormat) else "video"
    card = client.model(fields["model"]).card
    return "image" if card and card.kind == "image" else "video"
