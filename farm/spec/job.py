"""A job as users see it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from farm.spec import limits
from farm.spec.request import Event, Format
from farm.spec.values import Input, Value

Status = Literal["queued", "running", "succeeded", "failed", "canceled"]
Stage = Literal["queued", "loading", "preparing", "denoising", "decoding", "publishing", "done"]
Setback = Literal["lost", "crashed", "errored", "out_of_memory", "released"]
"""The ways in which an attempt can end while its job goes on."""
Outcome = Literal["succeeded", "failed", "canceled", Setback]
FINAL: frozenset[Status] = frozenset({"succeeded", "failed", "canceled"})

RENDERING_SHARE = 0.99
"""Of a job's progress. The rest stands for publishing."""

FILE_TYPES: dict[Format, tuple[str, str]] = {
    "mp4": (".mp4", "video/mp4"),
    "mov": (".mov", "video/quicktime"),
    "frames": (".zip", "application/zip"),
    "png": (".png", "image/png"),
    "jpeg": (".jpg", "image/jpeg"),
    "webp": (".webp", "image/webp"),
    "wav": (".wav", "audio/wav"),
    "latents": (".safetensors", "application/octet-stream"),
}
"""Each format's file suffix and content type."""

FAILURE_CODES = (
    "content_filtered",
    "deadline_exceeded",
    "engine_crashed",
    "invalid_request",
    "model_unavailable",
    "non_finite_output",
    "not_found",
    "out_of_memory",
    "over_budget",
    "render_failed",
    "too_large",
    "unreachable",
    "unsupported_output",
    "upstream_failed",
    "weights_missing",
    "worker_lost",
    "worker_unfit",
    "wrong_size",
)
"""Those that the farm gives a failed job. A user's own runner may raise others."""


class Failure(Value):
    code: str
    message: str


class Progress(Value):
    fraction: float = 0
    stage: Stage = "queued"
    step: int = 0
    total_steps: int | None = None
    eta_seconds: float | None = None


class Approximation(Value):
    """What `fast` measured of its own errors on a job. Each is null where it wasn't used."""

    cache_error: float | None = Field(None, description="How far the step cache's predictions were off: relative L2.")
    attention_error: float | None = Field(None, description="How far sparse attention's heads were off: relative L2.")
    attention_density: float | None = Field(None, description="The share of attention's blocks that was computed.")


class Metrics(Value):
    stage_seconds: dict[str, float] = {}
    gpu_seconds: float = Field(0, description="Its share of the engine's time.")
    peak_memory_mb: int = 0
    computed_calls: int = 0
    replayed_calls: int = 0
    cached_calls: int = 0
    reused_windows: int = Field(0, description="Those taken from the job that `reuse` names.")
    max_batch: int = 0
    max_gpus: int = Field(1, description="The most GPUs that worked on it at once.")
    helpers: list[str] = Field([], description="The idle workers that helped with its latest step.")
    helper_seconds: float = Field(0, description="The part of `gpu_seconds` that helpers spent.")
    saved_seconds: float = Field(0, description="How much longer its own GPU would have taken with no helpers.")
    compiled: bool = False
    approximation: Approximation | None = None


class Media(Value):
    """The facts of a finished file."""

    content_type: str
    bytes: int
    sha256: str
    width: int | None = None
    height: int | None = None
    num_frames: int | None = None
    fps: float | None = None
    seconds: float | None = None
    sample_rate: int | None = None


class Output(Media):
    url: str
    url_expires_at: datetime
    poster_url: str | None = None


class Attempt(Value):
    worker: str
    started_at: datetime
    finished_at: datetime | None
    outcome: Outcome | None
    cause: str | None
    part: int | None = Field(None, description="Which part it rendered, if the job has several.")


class Job(Value):
    id: str
    status: Status
    model: str
    batch: str | None
    retry_of: str | None
    request_id: str | None = Field(None, description="The X-Request-Id of the call that made it.")
    request: dict[str, Any]
    metadata: dict[str, Any]
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None
    queue_position: int | None
    waiting: str | None = Field(None, description="Why a queued job can't start, if it isn't just waiting its turn.")
    error: Failure | None
    progress: Progress
    outputs: list[Output]
    segments: int
    stream_url: str | None
    preview_url: str | None = None
    attempts: list[Attempt]
    finished_parts: tuple[Attempt, ...] = Field((), description="The attempts that finished a part, but not the job.")
    metrics: Metrics | None
    gpu_seconds: float | None = Field(None, description="Its whole cost so far, in all of its attempts.")

    @property
    def done(self) -> bool:
        return self.status in FINAL


class JobChange(Input):
    priority: int = Field(ge=-limits.PRIORITY, le=limits.PRIORITY)


class JobPage(Value):
    data: list[Job]
    has_more: bool
    last_id: str | None


class BatchSummary(Value):
    id: str
    counts: dict[Status, int]
    fraction: float = Field(0, description="A job that has ended counts as whole, however it ended.")
    gpu_seconds: float = Field(0, description="Used so far.")
    estimated_gpu_hours: float | None = Field(None, description="In all; null until its models have been timed.")


class Batch(BatchSummary):
    jobs: list[Job]
    submitted: list[str] | None = Field(
        None,
        description="In the reply to a submission with an Idempotency-Key: the ids of the jobs that it made, "
        "in the order of the request, deleted ones included.",
    )


class DeliveryTry(Value):
    at: datetime
    status_code: int | None
    error: str | None


class Delivery(Value):
    id: str
    type: Literal[Event, "batch.finished"]
    status: Literal["pending", "delivered", "failed"]
    created_at: datetime
    next_try_at: datetime | None
    tries: list[DeliveryTry]
