"""What a user asks for, and the checks that need no knowledge of the model."""

import operator
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    HttpUrl,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from farm.spec import limits
from farm.spec.values import FreeForm, Input, Label, Name, Prompt, invalid, is_blank, refusal, storable

Quality = Literal["exact", "lossless", "fast"]
VideoFormat = Literal["mp4", "mov", "frames"]
ImageFormat = Literal["png", "jpeg", "webp"]
Format = Literal[VideoFormat, ImageFormat, "wav", "latents"]
FinalEvent = Literal["job.succeeded", "job.failed", "job.canceled"]
Event = Literal["job.started", "job.progress", "job.segment", FinalEvent]

Seconds = Annotated[float, Field(gt=0, le=limits.SECONDS)]
Side = Annotated[int, Field(ge=1, le=limits.SIDE)]

STORED = "stored"
"""The validation context of a request that the farm has accepted already."""
SOUNDTRACK = "soundtrack"
"""The input that goes under a whole video. The model never sees it."""
SCENE_PICTURES = ("image", "last_image")
BLANK = "It is blank. Describe what to make."


def _source(value: str) -> str:
    named = len(value) <= 8192 and value.startswith(("file_", "job_", "@", "https://", "http://"))
    if not (named or value.startswith("data:")):
        raise ValueError("Give a file id, a job id, a URL or a data URL. POST /v1/files uploads a local file.")
    return storable(value)


def too_long(frames: int, fps: float) -> str | None:
    """Why so many frames can't be played at this rate, if they can't."""
    seconds = frames / fps
    if seconds <= limits.SECONDS:
        return None
    return (
        f"At {fps:g} fps that is {seconds:g} seconds, and the limit is {limits.SECONDS}. "
        "Ask for fewer frames, or a higher fps."
    )


def output_seed(seed: int, output: int) -> int:
    """The seed of a job's output. After the largest seed comes 0."""
    return (seed + output) % (limits.SEED + 1)


def picture_name(scene: int, field: str) -> str:
    """What a scene's picture is called among a request's `sources`."""
    return f"scenes.{scene}.{field}"


def rejoin_name(scene: int) -> str:
    """What the frames at which a scene rejoins the reused job are called among the job's inputs."""
    return f"scenes.{scene}.rejoin"


def param_of(name: str) -> str:
    """Where a request gives one of its `sources`."""
    return name if name.startswith("scenes.") else f"inputs.{name}"


def is_well_formed(fields: Mapping[str, Any]) -> bool:
    """Whether a request that has not been validated has the shape that `sources_in` needs."""
    scenes = fields.get("scenes") or []
    has_plain_scenes = isinstance(scenes, list | tuple) and all(isinstance(scene, Mapping) for scene in scenes)
    return has_plain_scenes and isinstance(fields.get("inputs") or {}, Mapping)


def sources_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs of a request that is plain data, and then its scenes' pictures, by name."""
    found = dict(fields.get("inputs") or {})
    for index, scene in enumerate(fields.get("scenes") or []):
        found |= {picture_name(index, field): scene[field] for field in SCENE_PICTURES if scene.get(field)}
    return found


def with_sources_in(fields: Mapping[str, Any], sources: Mapping[str, Any]) -> dict[str, Any]:
    """A request that is plain data, with some of its sources replaced."""
    changed = dict(fields)
    if fields.get("inputs"):
        changed["inputs"] = {name: sources.get(name, source) for name, source in fields["inputs"].items()}
    if fields.get("scenes"):
        changed["scenes"] = [{**scene, **_pictures(index, sources)} for index, scene in enumerate(fields["scenes"])]
    return changed


def _pictures(scene: int, sources: Mapping[str, Any]) -> dict[str, Any]:
    return {field: sources[name] for field in SCENE_PICTURES if (name := picture_name(scene, field)) in sources}


def _is_none(value: object) -> bool:
    return value is None


Source = Annotated[str, AfterValidator(_source)]


class Scene(Input):
    """A field that isn't used is left out when it is stored, so that workers of earlier releases can read the rest."""

    prompt: Prompt
    seconds: Seconds
    cut: bool = Field(default=False, description="Start afresh, not from the last frame.", exclude_if=operator.not_)
    image: Source | None = Field(None, description="Start from this picture. It makes a cut.", exclude_if=_is_none)
    last_image: Source | None = Field(None, description="End on this picture.", exclude_if=_is_none)
    seed: int | None = Field(None, ge=0, le=limits.SEED, exclude_if=_is_none)
    negative_prompt: Prompt | None = Field(None, description="In place of the request's.", exclude_if=_is_none)
    rejoin: bool = Field(
        default=False,
        description="End where the next scene began in the job that `reuse` names, so that what follows is kept.",
        exclude_if=operator.not_,
    )

    @property
    def starts_afresh(self) -> bool:
        return self.cut or self.image is not None


class LoraUse(Input):
    name: Name
    scale: float = Field(1, ge=-10, le=10)


class Webhook(Input):
    url: HttpUrl
    events: list[Event] = Field(default=list(get_args(FinalEvent)), min_length=1, max_length=20)


class JobRequest(Input):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "a red circle moving left"}]})

    model: Name | None = None
    prompt: Prompt | None = None
    negative_prompt: Prompt | None = None
    scenes: list[Scene] | None = Field(None, min_length=1, max_length=limits.SCENES)
    width: Side | None = None
    height: Side | None = None
    num_frames: int | None = Field(None, ge=1, le=limits.FRAMES, description="Frames to render, played at `fps`.")
    seconds: Seconds | None = Field(None, description="Length at natural speed, whatever `fps` is.")
    fps: float | None = Field(None, ge=1, le=limits.FPS)
    num_inference_steps: int | None = Field(None, ge=1, le=limits.STEPS)
    guidance_scale: float | None = Field(None, ge=0, le=100)
    scheduler: Name | None = Field(None, description="One of those on the model's card. By default, the model's own.")
    seed: int | None = Field(None, ge=0, le=limits.SEED)
    n: int = Field(1, ge=1, le=limits.OUTPUTS, description="Output i uses seed + i.")
    gpus: int | None = Field(
        None, ge=1, le=limits.GPUS, description="The most GPUs that may work on it at once. By default, any idle ones."
    )
    reuse: Annotated[str, Field(pattern=r"^job_\w+$", max_length=100)] | None = Field(
        None, description="An earlier job's id. Windows that would come out the same are taken from it."
    )
    source_cuts: list[Annotated[float, Field(ge=0, le=limits.SECONDS)]] | None = Field(
        None,
        max_length=limits.SOURCE_CUTS,
        description="The seconds at which a video that is filtered or redrawn has cuts. By default, its job's.",
        exclude_if=_is_none,
    )
    generator_device: Literal["cpu", "cuda"] = "cpu"
    format: Format | None = None
    crf: int | None = Field(None, ge=1, le=51, description="H.264 quality; lower is better.")
    name: Label | None = Field(None, description="The name that the file downloads under.")
    inputs: dict[Name, Source] = Field(default_factory=dict, max_length=limits.INPUTS)
    params: FreeForm = Field(default_factory=dict, description="Other arguments, from those on the model's card.")
    loras: list[LoraUse] = Field(default_factory=list, max_length=limits.LORAS)
    quality: Quality = "lossless"
    compute_share: float | None = Field(
        None, ge=0.1, le=1, description="With `fast`: the share of denoiser calls to compute. The rest are predicted."
    )
    hold_colour: bool = Field(
        default=False,
        description="Ease a long scene back to its first window's levels.",
        exclude_if=operator.not_,  # so that workers of the previous release can read a request without it
    )
    previews: int = Field(0, ge=0, le=limits.PREVIEWS, description="Pictures to show of the render in progress.")
    priority: int = Field(0, ge=-limits.PRIORITY, le=limits.PRIORITY)
    deadline_seconds: float | None = Field(None, gt=0, le=limits.DEADLINE_SECONDS)
    metadata: FreeForm = Field(default_factory=dict)
    webhook: Webhook | None = None

    @field_validator("inputs", mode="before")
    @classmethod
    def _count_inputs(cls, inputs: Any) -> Any:
        """pydantic would validate every member of a dict before it counted them."""
        if isinstance(inputs, dict) and len(inputs) > limits.INPUTS:
            raise ValueError(f"A job takes at most {limits.INPUTS} inputs.")
        return inputs

    @classmethod
    def read(cls, stored: dict[str, Any]) -> Self:
        """Parse a stored request. It may not pass, if a newer farm wrote it."""
        try:
            return cls.model_validate(stored, context=STORED)
        except ValidationError as error:
            raise invalid(error) from None

    @property
    def duration(self) -> float | None:
        """The length asked for in seconds, unless it was given in frames."""
        return sum(scene.seconds for scene in self.scenes) if self.scenes else self.seconds

    @property
    def sources(self) -> dict[str, str]:
        """Every file that it names: its inputs, and then its scenes' pictures, such as `scenes.3.image`."""
        if not self.scenes:
            return self.inputs
        return sources_in({"inputs": self.inputs, "scenes": map(vars, self.scenes)})

    def with_sources(self, sources: Mapping[str, str]) -> Self:
        """A copy with some of its `sources` replaced."""
        inputs = {name: sources.get(name, source) for name, source in self.inputs.items()}
        scenes = [scene.model_copy(update=_pictures(index, sources)) for index, scene in enumerate(self.scenes or [])]
        return self.model_copy(update={"inputs": inputs, "scenes": scenes or None})

    @model_validator(mode="after")
    def _has_one_start_and_one_end(self) -> Self:
        if not self.scenes:
            return self
        last = len(self.scenes) - 1
        if self.scenes[0].image and self.inputs.keys() & {"image", "video"}:
            raise refusal("scenes.0.image", "The video already starts from one of its inputs. Give only one of them.")
        if self.scenes[last].last_image and "last_image" in self.inputs:
            raise refusal(f"scenes.{last}.last_image", "The video already ends on inputs.last_image. Give only one.")
        return self

    @model_validator(mode="after")
    def _can_rejoin(self) -> Self:
        scenes = self.scenes or []
        for index, scene in enumerate(scenes):
            if not scene.rejoin:
                continue
            if index + 1 == len(scenes) or scenes[index + 1].starts_afresh:
                raise refusal(rejoin_name(index), "No scene carries on from this one. Leave it out.")
            if scene.last_image:
                raise refusal(rejoin_name(index), "The scene already ends on its last_image. Give only one.")
            if self.n > 1:
                raise refusal(rejoin_name(index), "Only a job of one output can rejoin another. Leave out n.")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.num_frames and self.seconds:
            raise refusal("seconds", "Give seconds or num_frames, not both.")
        if self.scenes and (self.prompt or self.num_frames or self.seconds):
            raise refusal("scenes", "Scenes carry the prompts and the length. Drop prompt, seconds and num_frames.")
        if (self.duration or 0) > limits.SECONDS:
            raise refusal("scenes", f"The scenes add up to more than the limit of {limits.SECONDS} seconds.")
        if (self.width or 1) * (self.height or 1) > limits.PIXELS:
            raise refusal("width", f"The limit is {limits.PIXELS} pixels a frame.")
        if self.compute_share and self.quality != "fast":
            raise refusal("compute_share", "It applies to the quality `fast` only.")
        if len({lora.name for lora in self.loras}) < len(self.loras):
            raise refusal("loras", "Name each LoRA once.")
        return self

    @model_validator(mode="after")
    def _acceptable(self, info: ValidationInfo) -> Self:
        """Rules for new requests only, so that a job which was accepted without them still runs."""
        if info.context != STORED:
            self._check_prompts()
            self._check_flow_shift()
            if self.num_frames and self.fps and (why := too_long(self.num_frames, self.fps)):
                raise refusal("num_frames", why)
        return self

    def _check_prompts(self) -> None:
        """An empty prompt is allowed beside an input, which then says all that there is to say."""
        if self.prompt and is_blank(self.prompt):
            raise refusal("prompt", BLANK)
        if self.prompt == "" and not (self.inputs.keys() - {SOUNDTRACK} or self.scenes):
            raise refusal("prompt", BLANK)
        for index, scene in enumerate(self.scenes or []):
            if is_blank(scene.prompt):
                raise refusal(f"scenes.{index}.prompt", BLANK)

    def _check_flow_shift(self) -> None:
        shift = self.params.get("flow_shift")
        if isinstance(shift, int | float) and shift <= 0:
            raise refusal("params.flow_shift", "It must be greater than 0.")


class BatchRequest(Input):
    jobs: list[JobRequest] = Field(min_length=1, max_length=limits.BATCH_JOBS, fail_fast=True)
