"""Divides a video that is filtered or redrawn at its cuts, so that no window sees two of its shots."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

TIME_ROUNDING_SECONDS = 0.002
"""Containers round their times, to a millisecond at worst."""
INTERPOLATION_MARGIN = 4
"""Source frames on each side of a window, by which motion and cuts are judged."""


@dataclass(frozen=True)
class Stretch:
    """What one window of a filter's makes, and from what."""

    played: range
    source: range
    after_cut: bool


def frames_in(seconds: float, fps: float) -> int:
    """How many frames at this rate fall within so many seconds."""
    return math.ceil((seconds - TIME_ROUNDING_SECONDS) * fps)


def cut_frames(cuts: Sequence[float] | None, fps: float, frames: int) -> list[int]:
    """Which of so many frames, read at this rate, are the first after a cut."""
    found = {frames_in(seconds, fps) for seconds in cuts or []}
    return sorted(frame for frame in found if 0 < frame < frames)


def stretches(frames: int, stride: Fraction, cuts: Sequence[int], longest: int) -> Iterator[Stretch]:
    """Divide a filter's output. `stride` is source frames for each of its own, and `cuts` are source frames.

    Each shot is divided from its own start, so that its windows stay the same when it moves.
    """
    margin = INTERPOLATION_MARGIN if stride < 1 else 0
    past_the_end = math.ceil(frames * stride) + margin
    for shot_start, shot_stop in pairwise([0, *cuts, past_the_end]):
        shown = range(math.ceil(shot_start / stride), min(frames, math.ceil(shot_stop / stride)))
        for offset in range(0, len(shown), longest):
            played = shown[offset : offset + longest]
            first = max(shot_start, math.floor(played.start * stride) - margin)
            stop = min(shot_stop, math.floor(played[-1] * stride) + 1 + margin)
            yield Stretch(played, range(first, stop), after_cut=shot_start > 0 and offset == 0)
