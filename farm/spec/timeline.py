"""A job's timeline: where all of its time went, from its submission to its end."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from farm.spec.values import Value

Phase = Literal[
    "blocked",
    "queued",
    "loading",
    "preparing",
    "compiling",
    "paused",
    "rendering",
    "publishing",
    "running",
    "lost",
]

MEANINGS: dict[Phase, str] = {
    "blocked": "Waiting for another job's output",
    "queued": "Waiting for a worker",
    "loading": "A worker was fetching or loading its model",
    "preparing": "Fetching inputs, LoRAs and stored work",
    "compiling": "Compiling the model",
    "paused": "On a worker, while other work had the GPU",
    "rendering": "On the GPU",
    "publishing": "Encoding and storing what was rendered",
    "running": "On a worker that recorded no more than that",
    "lost": "On a worker that had gone silent",
}


class Span(Value):
    """A stretch of time in one phase."""

    phase: Phase
    started_at: datetime
    finished_at: datetime
    seconds: float
    workers: list[str] = Field(description="Those that had the job in this phase.")
    cause: str | None = Field(description="Of the setback that ended an attempt just before it, if one did.")


class Timeline(Value):
    id: str = Field(description="The job's.")
    request_id: str | None
    retry_of: str | None = Field(description="The job that it retries, which has a timeline of its own.")
    seconds: float = Field(description="From its submission to its end, or until now.")
    totals: dict[Phase, float] = Field(description="Seconds in each phase. They add up to `seconds`.")
    spans: list[Span] = Field(description="In order, with no gap and no overlap.")
