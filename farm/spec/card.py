"""What is known of a model: the options that an admin gives, and the card that a worker publishes."""

from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, computed_field, model_validator

from farm.spec import limits as bounds
from farm.spec.values import FreeForm, Input, Label, Name, Prompt, Value, refusal, storable

Dtype = Literal["float32", "float16", "bfloat16"]
Count = Annotated[int, Field(ge=1, le=bounds.FRAMES)]
JsonType = Literal["boolean", "integer", "number", "string", "array"]
InputKind = Literal["image", "mask", "video", "audio", "tensor"]
Offload = Literal["none", "model", "group", "sequential"]
Source = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(storable)]


def _falling(values: list[float]) -> list[float]:
    if any(later >= earlier for earlier, later in pairwise(values)):
        raise ValueError("Give one for each step, from the noisiest down.")
    return values


Schedule = Annotated[
    list[Annotated[float, Field(gt=0, le=1e6)]], Field(min_length=1, max_length=bounds.STEPS), AfterValidator(_falling)
]


class Continuation(Input):
    """How a video model goes on from frames that exist."""

    style: Literal["image", "video", "masked_video", "native"]
    history: Count = Field(1, description="Frames that one window takes over from the last.")
    pipeline: Name | None = Field(None, description="A sibling pipeline class that takes them, on the same weights.")


class Limits(Input):
    """The most that one job may ask of a model, where that is less than the farm's own limit."""

    pixels: int | None = Field(None, ge=1, le=bounds.PIXELS, description="Of one frame.")
    frames: Count | None = None
    steps: int | None = Field(None, ge=1, le=bounds.STEPS)
    outputs: int | None = Field(None, ge=1, le=bounds.OUTPUTS)


class Configured(Input):
    """One of diffusers' classes, and the arguments to make it with."""

    name: Name
    config: FreeForm = {}


class BoundLora(Input):
    """A LoRA that is part of a model, and so of every job."""

    source: Source = Field(description="owner/name/file.safetensors on the Hub, or the file's absolute path.")
    revision: Label | None = None
    expert: Literal["high", "low"] | None = Field(None, description="Which denoiser, if the model has two.")
    scale: float = Field(1, ge=-10, le=10)


class Memory(Input):
    """The size of a model's weights once they are loaded on a GPU worker. It is known before the download."""

    weights_gb: float = Field(ge=0)
    largest_part_gb: float = Field(ge=0)


class Options(Input):
    """Each has a default from the pipeline's family, or from the pipeline itself."""

    about: Prompt | None = None
    download_gb: float | None = Field(None, ge=0)
    memory: Memory | None = None
    revision: Label | None = None
    variant: Name | None = None
    pipeline: Name | None = Field(None, description="The class to load, in place of the one that the index names.")
    runner: Name | None = Field(None, description="An installed runner, for a model that isn't a diffusers pipeline.")
    runner_options: FreeForm = Field({}, description="Whatever that runner takes.")
    config: Label | None = Field(None, description="For a single file: the Hub id or folder with its parts' configs.")
    low_noise: Label | None = Field(None, description="For a single file of a high-noise expert: the other's file.")
    left_out: list[Name] = Field([], description="Optional components that are neither downloaded nor loaded.")
    scheduler: Configured | None = None
    timesteps: Schedule | None = Field(None, description="Those of every job, one a step. No shift is applied.")
    sigmas: Schedule | None = Field(None, description="The noise levels of every job, likewise.")
    loras: list[BoundLora] = Field([], max_length=bounds.LORAS)
    dtype: Dtype | None = None
    component_dtypes: dict[Name, Dtype] = {}
    quantization: dict[Name, Configured] = Field({}, description="A quantization config for each part named.")
    offload: Offload | None = Field(None, description="By default, a model that doesn't fit is streamed.")
    vae_tiling: bool = False
    vae_slicing: bool = False
    attention: Label | None = Field(None, description="A diffusers attention backend. By default, the fastest.")
    block_cache: Configured | None = Field(None, description="A diffusers cache config, for `fast` jobs.")
    fp8: bool = Field(True, description="Whether `fast` jobs compute in FP8, where the GPU can.")
    fp8_attention: bool = Field(True, description="Whether that includes attention over many tokens.")
    sparse_attention: bool = Field(True, description="Whether `fast` jobs may use sparse attention, on large videos.")
    compile: bool = True
    limits: Limits = Limits()
    defaults: FreeForm = {}
    refused: list[Name] = Field([], description="Arguments that the pipeline takes, but ignores or leaks.")
    needs: dict[Name, list[Name]] = Field({}, description="For an argument: others without which it has no effect.")
    sizes: list[tuple[Count, Count]] | None = None
    size_multiple: Count | None = None
    fps: float | None = Field(None, ge=1, le=bounds.FPS)
    min_frames: Count | None = None
    window: Count | None = None
    continuation: Continuation | None = None

    @model_validator(mode="after")
    def _one_schedule(self) -> Self:
        if self.timesteps and self.sigmas and len(self.timesteps) != len(self.sigmas):
            raise refusal("sigmas", "Give as many as there are timesteps.")
        return self


class Parameter(Value):
    types: list[JsonType]
    default: Any


class Motion(Value):
    """A video model renders 1 + k * `frame_step` frames a call, from `min_frames` up to `window`."""

    fps: float
    frame_step: int
    min_frames: int
    window: int
    continuation: Continuation | None


class Sound(Value):
    """A model that makes sound alone."""

    sample_rate: int
    seconds: float
    """The length that it makes by default."""
    most_seconds: float | None


class Filter(Value):
    """A model that turns a video of any length into another, with no prompt."""

    scale: int
    """How many times as wide and high its output is."""
    interpolates: bool
    """Whether it makes frames between its source's."""


class Abilities(Value):
    """What the probe saw the pipeline do with unchanged results."""

    interleaves: bool
    stacks: bool
    resumes: bool


class Card(Value):
    revision: str
    pipeline: str
    kind: Literal["image", "video", "audio"]
    parameters: dict[str, Parameter]
    inputs: list[str]
    required_inputs: list[str]
    sizes: list[tuple[int, int]] | None
    size_multiple: int
    motion: Motion | None
    abilities: Abilities
    input_kinds: dict[str, InputKind] = {"image": "image", "video": "video"}
    input_sets: list[list[str]] = []
    """Each is what one pipeline takes together, so a job's inputs must all be in one. Empty: any go together."""
    input_defaults: list[dict[str, Any]] = []
    """For each of `input_sets`: the defaults in which its pipeline differs from `parameters`."""
    input_needs: dict[str, list[str]] = {}
    """For an input or a parameter: the inputs or parameters without which it has no effect."""
    thresholds: dict[str, tuple[str, float]] = {}
    """For an input or a parameter: another parameter, and the value that it must pass for the first to have effect."""
    ignored: list[str] = []
    """Parameters that have no effect with these weights or this scheduler, and so may only keep their defaults."""
    sound: Sound | None = None
    filter: Filter | None = None
    loras: Literal["none", "single", "experts"] = "none"
    """`experts`: it has two denoisers, so each file of a LoRA must say which one it is for."""
    schedulers: list[str] = []
    """Those that a request may choose in place of the model's own."""
    outputs_latents: bool = False
    limits: Limits = Limits()
    weights_mb: int = 0


class NewModel(Input):
    name: Name
    source: Source
    options: Options = Options()


class Model(Value):
    name: str
    default: bool
    about: str | None
    download_gb: float | None
    memory: Memory | None = None
    card: Card | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def id(self) -> str:
        """The name again, where OpenAI's clients look for it."""
        return self.name
