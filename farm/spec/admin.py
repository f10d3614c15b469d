"""Keys, accounts, workers and uploads as the API shows them."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from farm.spec import limits
from farm.spec.values import Input, Label, Value

WorkerState = Literal["starting", "idle", "loading", "rendering", "failing", "draining", "drained", "asleep", "stopped"]


class NewKey(Input):
    name: Label = Field(description="The account, which is made if it is new.")
    admin: bool = False


class Key(Value):
    id: str
    name: str
    admin: bool
    hint: str
    created_at: datetime
    revoked_at: datetime | None


class IssuedKey(Key):
    key: str


class Rotation(Input):
    grace_seconds: float = Field(86400, ge=0, le=30 * 86400, description="How long the old one keeps working.")


class AccountLimits(Input):
    max_priority: int | None = Field(None, ge=0, le=limits.PRIORITY)
    max_queued: int | None = Field(None, ge=0, le=10**9)
    max_running: int | None = Field(None, ge=0, le=10**9, description="Jobs at once; 0 for no cap.")
    requests_per_second: int | None = Field(None, ge=1, le=10**9)


class HeldModel(Value):
    place: Literal["device", "host"]
    load_seconds: float
    memory_mb: int


class Download(Value):
    model: str
    done_bytes: int
    total_bytes: int


class Worker(Value):
    id: str
    state: WorkerState
    device: str | None
    gpu_memory_mb: int
    model: str | None
    notes: list[str] = Field(description="Fallbacks that it took, and why it is failing.")
    unfit: dict[str, str] = Field(description="The models that it can't serve, each with the cause.")
    declined: dict[str, str] = Field({}, description="The models that it leaves to others, each with the reason.")
    models: dict[str, HeldModel] = Field({}, description="Those that it holds. `model` is the latest in use.")
    memory_mb: int = Field(0, description="In use on the device.")
    download: Download | None = None
    jobs: list[str] = []
    profiling: bool = False


class File(Value):
    id: str
    bytes: int
    expires_at: datetime | None
