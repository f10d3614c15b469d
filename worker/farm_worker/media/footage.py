"""Takes the start or the end of a user's video at the model's rate: what is on the screen at each moment."""

import math
import re
import zipfile
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import repeat
from pathlib import Path

import av
from PIL import Image

from farm.spec.sizes import Size
from farm_worker.media.clips import Clip, open_clip
from farm_worker.media.pictures import open_picture

MOST_FRAMES_EACH = 16
"""Frames of an input looked at for each frame that is wanted, whatever rate the file claims."""
TIME_ROUNDING_SECONDS = 0.002
"""Containers round their times, to a millisecond at worst."""
ZIPPED_FRAME = re.compile(r"(?i)(^|/)[^./][^/]*\.(png|jpe?g)$")
"""It leaves out hidden files: a zip from macOS has one for each frame."""

Span = tuple[float, float]
"""When a frame appears, and when it leaves the screen."""


def size(path: Path) -> Size:
    """Upright, and with square pixels."""
    if zipfile.is_zipfile(path):
        return first_of(_zipped(path, slice(1))).size
    return open_clip(path, shown_at=None).size()


def first_of(frames: Iterator[Image.Image]) -> Image.Image:
    first = next(frames, None)
    if first is None:
        raise EOFError("It has no frames.")
    return first


def beginning(path: Path, count: int, fps: float, shown_at: Size | None) -> Iterator[Image.Image]:
    """The first `count` frames, or as many as there are."""
    if zipfile.is_zipfile(path):
        yield from _zipped(path, slice(count))
        return
    most_decoded = MOST_FRAMES_EACH * count * max(1, 60 / fps)
    made = 0
    start = 0.0
    for index, frame in enumerate(open_clip(path, shown_at).frames()):
        if index == 0:
            start = frame.start
        due = min(count, math.ceil((frame.end - start - TIME_ROUNDING_SECONDS) * fps))
        if due > made:
            yield from repeat(frame.picture(), due - made)
            made = due
        if made == count or index > most_decoded:
            return


def ending(path: Path, count: int, fps: float, shown_at: Size | None) -> Iterator[Image.Image]:
    """The last `count` frames. The end is decoded twice, first for its times, so that no frames pile up."""
    if zipfile.is_zipfile(path):
        yield from _zipped(path, slice(-count, None))
        return
    clip = open_clip(path, shown_at)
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


def _zipped(path: Path, wanted: slice) -> Iterator[Image.Image]:
    """Frames from a zip. It has no rate, so it is taken to have the model's."""
    with zipfile.ZipFile(path) as archive:
        names = sorted(filter(ZIPPED_FRAME.search, archive.namelist()), key=_counting_order)
        for name in names[wanted]:
            with archive.open(name) as file:
                yield open_picture(file)


def _counting_order(name: str) -> str:
    """A sort key that puts 9.png before 10.png."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)
