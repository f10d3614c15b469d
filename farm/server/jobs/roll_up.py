"""Adds up what a job's parts report, so that the job has one progress and one set of metrics."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from farm.server.jobs.parts import Part
from farm.spec.job import RENDERING_SHARE, Approximation, Metrics, Progress, Stage

STAGES_BY_PRECEDENCE: tuple[Stage, ...] = ("denoising", "preparing", "decoding", "publishing")
"""The job shows the first that any of its parts is in."""
LEAST_LEFT = 0.2
"""A part with less of itself left is no measure of how long a whole one takes."""


def never_backwards(before: Progress, now: Progress) -> Progress:
    """Merge a report into a job's progress. While a resumed or slowed job catches up, the figures stand still."""
    etas = [eta for eta in (before.eta_seconds, now.eta_seconds) if eta is not None]
    return Progress(
        fraction=max(before.fraction, now.fraction),
        stage=now.stage,
        step=max(before.step, now.step),
        total_steps=now.total_steps or before.total_steps,
        eta_seconds=min(etas, default=None),
    )


def progress(parts: Sequence[Part]) -> Progress:
    total_steps = next(filter(None, map(_job_steps, parts)), None)
    done_share = sum(part.share or 0 for part in parts if part.done)
    fraction = RENDERING_SHARE * done_share
    step = round(done_share * (total_steps or 0))
    for part in parts:
        if part.share and not part.done:
            own = _progress_of(part)
            fraction += part.share * own.fraction
            step += own.step
    return Progress(
        fraction=round(fraction, 4),
        stage=_stage(parts),
        step=step,
        total_steps=total_steps,
        eta_seconds=_eta(parts),
    )


def _progress_of(part: Part) -> Progress:
    return Progress(**part.progress or {})


def _job_steps(part: Part) -> int | None:
    """The whole job's steps, if this part has counted its own."""
    own = _progress_of(part).total_steps
    return round(own / part.share) if own and part.share else None


def _stage(parts: Sequence[Part]) -> Stage:
    stages = {_progress_of(part).stage if part.metrics else "preparing" for part in parts if part.is_held}
    stage: Stage = next((stage for stage in STAGES_BY_PRECEDENCE if stage in stages), "preparing")
    if stage == "publishing" and any(part.waits for part in parts):
        return "decoding"
    return stage


def _eta(parts: Sequence[Part]) -> float | None:
    """The seconds left: for the slowest part under way, then for those that wait, in rounds of as many parts."""
    held = [part for part in parts if part.is_held]
    etas = [_progress_of(part).eta_seconds if part.metrics else None for part in held]
    known = [eta for eta in etas if eta is not None]
    if not known or len(known) < len(held):
        return None
    waiting = sum(part.waits for part in parts)
    if not waiting:
        return max(known)
    job_seconds = []  # how long the whole job would take at each part's pace
    for part, eta in zip(held, known, strict=True):
        left = 1 - _progress_of(part).fraction
        if part.share and left >= LEAST_LEFT:
            job_seconds.append(eta / (left * part.share))
    if not job_seconds:
        return None
    waiting_share = max(0, 1 - sum(part.share or 0 for part in parts if not part.waits))
    part_seconds = statistics.mean(job_seconds) * waiting_share / waiting
    return round(max(known) + math.ceil(waiting / len(held)) * part_seconds, 1)


def held_seconds(parts: Sequence[Part]) -> float:
    """The GPU time of the attempts that are open."""
    return sum(Metrics(**part.metrics or {}).gpu_seconds for part in parts if part.is_held)


def metrics(parts: Sequence[Part], before: dict[str, Any] | None) -> Metrics:
    """Those of each part's last attempt, together. `before` are the job's so far, which remember its most GPUs."""
    reported = [Metrics(**part.metrics) for part in parts if part.metrics]
    stage_seconds: dict[str, float] = defaultdict(float)
    for own in reported:
        for stage, seconds in own.stage_seconds.items():
            stage_seconds[stage] += seconds
    held = [part for part in parts if part.is_held]
    helpers = {helper for part in held for helper in Metrics(**part.metrics or {}).helpers}
    workers = helpers | {part.worker for part in held}
    return Metrics(
        stage_seconds={stage: round(seconds, 3) for stage, seconds in stage_seconds.items()},
        gpu_seconds=round(sum(own.gpu_seconds for own in reported), 4),
        peak_memory_mb=max((own.peak_memory_mb for own in reported), default=0),
        computed_calls=sum(own.computed_calls for own in reported),
        replayed_calls=sum(own.replayed_calls for own in reported),
        cached_calls=sum(own.cached_calls for own in reported),
        reused_windows=sum(own.reused_windows for own in reported),
        max_batch=max((own.max_batch for own in reported), default=0),
        max_gpus=max(Metrics(**before or {}).max_gpus, len(workers), *(own.max_gpus for own in reported)),
        helpers=sorted(helpers),
        helper_seconds=round(sum(own.helper_seconds for own in reported), 4),
        saved_seconds=round(sum(own.saved_seconds for own in reported), 4),
        compiled=any(own.compiled for own in reported),
        approximation=_mean([own.approximation for own in reported if own.approximation]),
    )


def _mean(measured: Sequence[Approximation]) -> Approximation | None:
    """Each figure over the parts that have it."""
    if not measured:
        return None
    means = {}
    for name in Approximation.model_fields:
        if figures := [figure for own in measured if (figure := getattr(own, name)) is not None]:
            means[name] = statistics.mean(figures)
    return Approximation(**means)
