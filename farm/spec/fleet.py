"""What operators see of the fleet and tell it: commands, invites, the queue and usage."""

from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import Field

from farm.spec.values import Input, Label, Name, Value

Action = Literal["drain", "sleep", "wake", "preload", "unload", "start_profile", "stop_profile"]
Plain = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=_.-]+$", max_length=200)]


class WhichModel(Input):
    model: Name


class Command(Value):
    id: str
    worker: str
    action: Action
    model: str | None
    status: Literal["pending", "done", "failed"]
    error: str | None
    created_at: datetime
    finished_at: datetime | None
    trace_url: str | None = Field(None, description="Of `stop_profile`: a gzipped Chrome trace, kept for a week.")


class NewInvite(Input):
    name: Label = Field(description="Whom or what it is for.")
    host: Annotated[str, Field(pattern=r"^[A-Za-z0-9:._-]+$", max_length=253)] | None = Field(
        None, description="The address by which that machine reaches Postgres, Redis and S3, if it isn't the API's own."
    )
    s3_access_key: Plain | None = Field(None, description="For a store in which the farm can't make keys.")
    s3_secret_key: Plain | None = None


class Invite(Value):
    id: str
    name: str
    created_at: datetime


class IssuedInvite(Invite):
    env: str = Field(description="The text of the env file. It is shown this once.")


class Demand(Value):
    queued: int = Field(description="Ready to run.")
    blocked: int = Field(description="Waiting for the jobs that they take as input.")
    running: int
    backlog_gpu_seconds: float = Field(description="Of the queued jobs, and what is left of the running ones.")
    oldest_wait_seconds: float
    workers: int = Field(description="Those that are taking jobs.")
    wanted_workers: int


class ModelDemand(Demand):
    model: str
    paused: bool
    measured: bool = Field(description="False until one of its jobs has been timed; the backlog is a guess till then.")
    waiting: str | None = Field(description="Why its jobs can't start, if they can't.")


class Queue(Demand):
    helping_workers: int = Field(0, description="Those of `workers` that help with others' jobs. They are spare.")
    models: list[ModelDemand]


class Usage(Value):
    account: str
    model: str
    day: date = Field(description="In UTC.")
    gpu_seconds: float
    succeeded: int
