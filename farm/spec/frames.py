"""How many frames a request asks for and at what rates, and what part its pictures and videos play in them."""

import math
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from farm.spec.card import Motion
from farm.spec.filters import SOURCE_FPS
from farm.spec.request import JobRequest

RUNNING_INPUTS = ("video", "control_video", "conditioning_frames", "mask")


class FrameCounts(NamedTuple):
    rendered: int
    """At the model's rate."""
    played: int


@lru_cache
def frame_rate(fps: float) -> Fraction:
    """A rate as a fraction. 23.976, 29.97 and 59.94 stand for the broadcast rates, such as 30000/1001."""
    broadcast = Fraction(round(fps) * 1000, 1001)
    if fps > 20 and abs(broadcast - fps) < 0.005:
        return broadcast
    return Fraction(fps).limit_denominator(1000)


def stride_of(request: JobRequest, motion: Motion) -> Fraction:
    """Rendered frames for each played one. A length in frames plays every frame, at whatever rate."""
    if not request.duration:
        return Fraction(1)
    return frame_rate(motion.fps) / frame_rate(request.fps or motion.fps)


def frame_counts(request: JobRequest, motion: Motion) -> FrameCounts:
    """Count one shot's frames. Each shot is rounded by itself, so none depends on the lengths of those before."""
    played = request.num_frames or round((request.duration or 0) * frame_rate(request.fps or motion.fps))
    rendered = math.floor((played - 1) * stride_of(request, motion)) + 1
    return FrameCounts(rendered, played)


def scene_ends(request: JobRequest, motion: Motion) -> list[int]:
    """For each scene of a shot, how many frames have been rendered by its end."""
    rendered = frame_counts(request, motion).rendered
    ends = accumulate(scene.seconds for scene in (request.scenes or [])[:-1])
    return [*(min(round(end * motion.fps), rendered) for end in ends), rendered]


def opening_input(request: JobRequest, motion: Motion | None) -> str | None:
    """The input that the video goes on from. Only a model that continues from its own frames has one.

    A video that comes with a mask is repainted instead.
    """
    if not (motion and motion.continuation) or "mask" in request.inputs:
        return None
    return next((name for name in ("video", "image") if name in request.inputs), None)


def running_inputs(request: JobRequest, motion: Motion) -> tuple[str, ...]:
    """The inputs that run along the whole output, of which each window redraws its own stretch."""
    if motion.continuation and motion.continuation.style != "masked_video":
        return ()
    opening = opening_input(request, motion)
    return tuple(name for name in RUNNING_INPUTS if name in request.inputs and name != opening)


def source_rate(request: JobRequest) -> float:
    """The rate at which a filter reads its source. Frames that the output has no room for are never decoded."""
    fps = request.fps or 1
    return min(fps, float(request.params.get(SOURCE_FPS) or fps))
