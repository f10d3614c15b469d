"""Keys, accounts, workers and uploads as the API shows them."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from farm.spec import limits
from farm.spec.values import Input, Label, Value

WorkerState = Literal["starting", "idle", "loading", "rendering", "failing", "draining", "drained", "asleep", "stopped"]
Restricted = Literal["model", "lora"]
ACCOUNT_PATHS = ("/v1/jobs", "/v1/batches", "/v1/files", "/v1/deliveries", "/v1/estimates")
"""The routes on which an admin may act for another account, by adding `account=NAME`."""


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
    budget_gpu_seconds: float | None = Field(
        None, ge=0, le=10**15, description="For each calendar month in UTC. A null removes the budget."
    )


class Account(Value):
    name: str
    max_priority: int
    max_queued: int
    max_running: int
    requests_per_second: int
    budget_gpu_seconds: float | None
    used_gpu_seconds: float = Field(description="This month, running jobs included.")
    committed_gpu_seconds: float = Field(description="What its unfinished jobs should need beyond that.")
    queued: int
    running: int
    erasing: bool


class Estimate(Value):
    gpu_seconds: float | None = Field(description="Null until the model has finished a job.")
    eta_seconds: float | None = Field(description="Until it would be done. Null too if it couldn't start now.")
    budget_left_gpu_seconds: float | None = Field(
        None, description="After the account's unfinished jobs, and before this one. Null with no budget."
    )


class Allowed(Input):
    accounts: list[Label] = Field(max_length=1000, description="Admins may use it too.")


class Restriction(Value):
    kind: Restricted
    name: str
    accounts: list[str]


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
    helping: str | None = Field(None, description="Another worker's job that it computes for while it is idle.")
    profiling: bool = False


class File(Value):
    id: str
    bytes: int
    expires_at: datetime | None
