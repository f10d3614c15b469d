"""Takes a stretch of a user's video at the model's rate: what is on the screen at each moment."""

import math
import zipfile
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile, islice, repeat
from pathlib import Path

import av
from PIL import Image

from farm.spec.sizes import Size
from farm.spec.source_cuts import TIME_ROUNDING_SECONDS, frames_in
from farm.spec.source_fit import Measured
from farm_worker.media.clips import Clip, open_clip, start_of

MOST_FRAMES_EACH = 16
"""Frames of an input looked at for each frame that is wanted, whatever rate the file claims."""

Span = tuple[float, float]
"""When a frame appears, and when it leaves the screen."""


def measure(path: Path, zip_rate: float) -> Measured:
    clip = open_clip(path, zip_rate=zip_rate)
    _, spans = _find_ending(clip, seconds=0)
    _, end = spans[-1]
    return Measured(clip.size(), clip.rate(), end - start_of(clip))


def first_of(frames: Iterator[Image.Image]) -> Image.Image:
    first = next(frames, None)
    if first is None:
        raise EOFError("It has no frames.")
    return first


def beginning(path: Path, count: int, fps: float, shown_at: Size | None) -> Iterator[Image.Image]:
    """The first `count` frames, or as many as there are."""
    return between(path, range(count), fps, shown_at)


def between(path: Path, wanted: range, fps: float, shown_at: Size | None) -> Iterator[Image.Image]:
    """The frames with these numbers, or as many as there are."""
    clip = open_clip(path, shown_at, fps)
    origin = start_of(clip)
    since = origin + wanted.start / fps
    most_decoded = math.ceil(MOST_FRAMES_EACH * len(wanted) * max(1, 60 / fps))
    frames = dropwhile(lambda frame: frame.end <= since, clip.frames(_seek_before(clip, since, origin)))
    made = wanted.start
    for frame in islice(frames, most_decoded):
        due = min(wanted.stop, frames_in(frame.end - origin, fps))
        if due > made:
            yield from repeat(frame.picture(), due - made)
            made = due
        if made == wanted.stop:
            return


def _seek_before(clip: Clip, moment: float, origin: float) -> float | None:
    """Where to seek so as to see what is on the screen at a moment, or None for the start."""
    margin = 0
    while (seek_to := moment - margin) > origin:
        with suppress(av.FFmpegError):
            first = next(clip.frames(seek_to), None)
            if first and first.start <= moment:
                return seek_to
        margin = max(1, 4 * margin)
    return None


def ending(path: Path, count: int, fps: float, shown_at: Size | None) -> Iterator[Image.Image]:
    """The last `count` frames. The end is decoded twice, first for its times, so that no frames pile up."""
    clip = open_clip(path, shown_at, fps)
    if zipfile.is_zipfile(path):  # it goes on frame for frame, at whatever rate it plays
        fps = clip.rate()
        count = min(count, frames_in(clip.time_span()[1], fps))
    seek_to, spans = _find_ending(clip, count / fps)
    showings = _last_showings(spans, count, fps)
    for index, frame in enumerate(clip.frames(seek_to)):
        if index in showings:
            yield from repeat(frame.picture(), showings[index])


def _last_showings(spans: list[Span], count: int, fps: float) -> Counter[int]:
    """How many of the last `count` moments each frame is seen at. The last frame is always seen."""
    last_start, end = spans[-1]
    last_moment = max(last_start, end - 1 / fps) + TIME_ROUNDING_SECONDS
    starts = [start for start, _ in spans]
    moments = (last_moment - back / fps for back in range(count))
    return Counter(max(0, bisect_right(starts, moment) - 1) for moment in moments)


def _find_ending(clip: Clip, seconds: float) -> tuple[float | None, list[Span]]:
    """Where to seek for the last `seconds` (None for the start), and the times of the frames from there.

    A seek may land too late: the sound may outlast the picture, and a transport stream has no
    index of its keyframes. Then it is tried from further back.
    """
    start, end = clip.time_span()
    margin = 1
    while (seek_to := end - seconds - margin) > start:
        with suppress(av.FFmpegError):
            spans = _spans(clip, seek_to)
            if spans and spans[-1][0] - spans[0][0] >= seconds:
                return seek_to, spans
        margin *= 4
    return None, _spans(clip, None)


def _spans(clip: Clip, seek_to: float | None) -> list[Span]:
    return [(frame.start, frame.end) for frame in clip.frames(seek_to)]
