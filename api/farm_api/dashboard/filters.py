"""How pages word figures. Most are Jinja filters."""

import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, get_args

from farm.server.queue.forecast import POSITION_LIMIT
from farm.spec.admin import Estimate
from farm.spec.job import BatchSummary, Job, Output, Status
from farm.spec.timeline import Phase, Timeline
from farm.spec.verdicts import percent

CAPTION_CHARACTERS = 300
CAPTION_SCENES = 100
"""Enough to fill a caption, however short their prompts."""


def duration(seconds: float) -> str:
    if seconds < 0.01:
        return "0 s"
    if seconds < 9.95:
        return f"{seconds:.2g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} days"
    units = [(hours, "h"), (minutes, "min")] if hours else [(minutes, "min"), (rest, "s")]
    return " ".join(f"{count} {unit}" for count, unit in units if count)


def ago(moment: datetime) -> str:
    """How long ago, or how far ahead. It is coarse, so that a page that stands open stays about right."""
    seconds = (datetime.now(UTC) - moment).total_seconds()
    if abs(seconds) < 60:
        return "just now" if seconds > -1 else f"in {round(-seconds)} s"
    unit = 60 if abs(seconds) < 3600 else 3600
    rounded = duration(abs(seconds) // unit * unit)
    return f"{rounded} ago" if seconds > 0 else f"in {rounded}"


def plain(value: Any) -> str:
    """A parameter as a person would type it."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return json.dumps(value, ensure_ascii=False)


def flat(request: dict[str, Any]) -> dict[str, Any]:
    """A request with its objects' members under the names that errors give them, such as `params.strength`."""
    groups = {name: value for name, value in request.items() if isinstance(value, dict)}
    members = {f"{group}.{name}": value for group, values in groups.items() for name, value in values.items()}
    return {name: value for name, value in request.items() if name not in groups} | members


def caption(job: Job) -> str:
    prompts = [scene["prompt"] for scene in job.request.get("scenes", [])] or [job.request.get("prompt", "")]
    parts = [job.request.get("name"), " → ".join(prompts).strip()]
    return " · ".join(filter(None, parts))[:CAPTION_CHARACTERS] or "Untitled"


def source_label(source: str) -> str:
    """An input's source, for a field that can't show it."""
    if source.startswith("job_"):
        return f"The output of {source}"
    return f"The upload {source}" if source.startswith("file_") else source


def status_line(job: Job) -> str:
    progress = job.progress
    if progress.stage == "loading":
        return "Loading the model"
    if job.status == "queued":
        return job.waiting or ("Next in line" if job.queue_position == 1 else "Waiting its turn")
    if progress.stage == "denoising" and progress.total_steps:
        return f"Step {progress.step:,} of {progress.total_steps:,}"
    return "Starting" if progress.stage == "queued" else progress.stage.capitalize()


def queue_place(job: Job) -> str:
    position = job.queue_position or 0
    if position <= 1:
        return ""
    if position >= POSITION_LIMIT:
        return f"Place {position:,}+"
    return f"Place {position:,}"


def tally(batch: BatchSummary) -> str:
    return ", ".join(f"{batch.counts[status]:,} {status}" for status in get_args(Status) if status in batch.counts)


def estimate_line(estimate: Estimate) -> str:
    facts = []
    if estimate.gpu_seconds is not None:
        facts.append(f"About {duration(estimate.gpu_seconds)} of GPU time")
    if estimate.eta_seconds is not None:
        facts.append(f"Done in {duration(estimate.eta_seconds)}")
    if estimate.budget_left_gpu_seconds is not None:
        facts.append(f"{duration(estimate.budget_left_gpu_seconds)} of budget left")
    return " · ".join(facts)


def medium(output: Output) -> str:
    """The element that can show it. Browsers play no ProRes."""
    family = output.content_type.partition("/")[0]
    return family if family in ("image", "audio") or output.content_type == "video/mp4" else "file"


def outline(timeline: Timeline, phase: Phase) -> str:
    """An SVG path with a box for each of a phase's spans, a unit wide for each second."""
    origin = timeline.spans[0].started_at
    return "".join(
        f"M{(span.started_at - origin).total_seconds()} 0h{span.seconds}v1h-{span.seconds}z"
        for span in timeline.spans
        if span.phase == phase
    )


FILTERS: list[Callable[..., str]] = [
    duration,
    ago,
    plain,
    caption,
    source_label,
    status_line,
    queue_place,
    tally,
    medium,
    outline,
    percent,
]
