"""Reads the start or the end of a user's video, as upright frames spaced like the model's."""

import math
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, dropwhile, pairwise, repeat
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter
from av.video.stream import VideoStream
from PIL import Image

from farm.spec import limits
from farm_worker.media.pictures import Size, open_picture

# Named, so that a playlist posing as a video can't make FFmpeg open other files or addresses.
CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpegts,gif", "protocol_whitelist": "file"}
MOST_FRAMES_EACH = 16
"""Frames of an input looked at for each frame that is wanted, whatever rate the file claims."""
TIME_ROUNDING_SECONDS = 0.002
"""Containers round their times, to a millisecond at worst."""
THREADS = 4
"""Each holds frames of its own, so a decoder's memory must not follow the machine's cores."""
HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
ZIPPED_FRAME = re.compile(r"(?i)(^|/)[^./][^/]*\.(png|jpe?g)$")
"""It leaves out hidden files: a zip from macOS has one for each frame."""


def beginning(path: Path, count: int, fps: float, shown_at: Size | None) -> Iterator[Image.Image]:
    """The first `count` frames, or as many as there are. Each is what is on the screen at its moment."""
    if zipfile.is_zipfile(path):
        yield from _zipped(path, slice(count))
        return
    most_decoded = MOST_FRAMES_EACH * count * max(1, 60 / fps)
    with _open(path) as container:
        converter = _Converter(container.streams.video[0], shown_at)
        made = 0
        for index, (frame, shown_until) in enumerate(_timed_frames(container, fps)):
            due = min(count, math.ceil((shown_until - TIME_ROUNDING_SECONDS) * fps))
            if due > made:
                yield from repeat(converter.picture(frame), due - made)
                made = due
            if made == count or index > most_decoded:
                return


def _timed_frames(container: InputContainer, fps: float) -> Iterator[tuple[av.VideoFrame, float]]:
    """Each frame, with the time when it leaves the screen, in seconds from the first."""
    stream = container.streams.video[0]
    period = 1 / float(stream.guessed_rate or fps)
    start = 0.0
    for index, (frame, following) in enumerate(pairwise(chain(container.decode(stream), [None]))):
        assert frame
        appears = index * period if frame.time is None else frame.time
        if index == 0:
            start = appears
        if following is None or following.time is None:
            yield frame, appears + period - start
        else:
            yield frame, following.time - start


def ending(path: Path, count: int, fps: float, shown_at: Size | None) -> Iterator[Image.Image]:
    """The last `count` frames. The end is decoded twice, first for its times, so that no frames pile up."""
    if zipfile.is_zipfile(path):
        yield from _zipped(path, slice(-count, None))
        return
    seek_to, times = _find_ending(path, count / fps)
    with _open(path) as container:
        stream = container.streams.video[0]
        frames_each = min(MOST_FRAMES_EACH, max(1, (stream.average_rate or fps) / fps))
        candidates = range(len(times))[-(int(count * frames_each) + 1) :]
        showings = Counter([candidates[-1]])
        for back in range(1, count):
            showings[_nearest(times, candidates, times[-1] - back / fps)] += 1
        converter = _Converter(stream, shown_at)
        for index, frame in enumerate(_decode_from(container, seek_to)):
            if index in showings:
                yield from repeat(converter.picture(frame), showings[index])


def _nearest(times: list[float], candidates: range, moment: float) -> int:
    return min(candidates, key=lambda index: abs(times[index] - moment))


def _find_ending(path: Path, seconds: float) -> tuple[float | None, list[float]]:
    """Where to seek for the last `seconds` (None for the start), and the times of the frames from there.

    A seek may land too late, as in a transport stream, which has no index of its keyframes. Then
    it is tried from further back.
    """
    start, end = _time_span(path)
    margin = 1
    while (seek_to := end - seconds - margin) > start:
        with suppress(av.FFmpegError):
            times = _frame_times(path, seek_to)
            if times and times[-1] - times[0] >= seconds:
                return seek_to, times
        margin *= 4
    return None, _frame_times(path, None)


def _time_span(path: Path) -> tuple[float, float]:
    with _open(path) as container:
        start = (container.start_time or 0) / av.time_base
        if container.duration:
            return start, start + container.duration / av.time_base
        # A browser's recording doesn't state its length.
        stream = container.streams.video[0]
        last_tick = max((packet.pts or 0 for packet in container.demux(stream)), default=0)
        return start, float(last_tick * (stream.time_base or 0))


def _frame_times(path: Path, seek_to: float | None) -> list[float]:
    with _open(path) as container:
        return [frame.time or 0 for frame in _decode_from(container, seek_to)]


def _decode_from(container: InputContainer, seek_to: float | None) -> Iterator[av.VideoFrame]:
    stream = container.streams.video[0]
    if seek_to is None:
        yield from container.decode(stream)
        return
    container.seek(int(seek_to * av.time_base))
    for packet in dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream)):
        yield from stream.decode(packet)


@contextmanager
def _open(path: Path) -> Iterator[InputContainer]:
    with av.open(path, options=CONTAINERS, metadata_errors="replace") as container:
        stream = container.streams.video[0]
        widening = max(1, stream.sample_aspect_ratio or 1)
        if stream.width * stream.height * widening > limits.INPUT_PIXELS:
            raise Image.DecompressionBombError
        stream.thread_type = "AUTO"
        stream.thread_count = THREADS
        yield container


class _Converter:
    """Makes pictures of one video's frames. It keeps its colour tables, which are slow to make."""

    def __init__(self, stream: VideoStream, shown_at: Size | None) -> None:
        self._reformatter = VideoReformatter()
        self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
        self._shown_at = shown_at

    def picture(self, frame: av.VideoFrame) -> Image.Image:
        """Upright, and no larger than covers the size that it is shown at."""
        width, height = self._useful_size(frame)
        is_hdr = frame.color_trc in HDR  # it looks washed out unless it is mapped to ordinary colours
        rgb = self._reformatter.reformat(
            frame,
            width=width,
            height=height,
            interpolation=Interpolation.LANCZOS,
            format="rgb24",
            dst_color_trc=ColorTrc.BT709 if is_hdr else None,
            dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
        )
        return Image.fromarray(np.rot90(rgb.to_ndarray(), frame.rotation // 90))

    def _useful_size(self, frame: av.VideoFrame) -> Size:
        width = frame.width * self._pixel_aspect
        scale = 1.0
        if self._shown_at:
            is_sideways = frame.rotation % 180 != 0
            shown_width, shown_height = self._shown_at[::-1] if is_sideways else self._shown_at
            scale = min(1, max(shown_width / width, shown_height / frame.height))
        return max(1, round(width * scale)), max(1, round(frame.height * scale))


def _zipped(path: Path, wanted: slice) -> Iterator[Image.Image]:
    """Frames from a zip. It has no rate, so it is taken to have the model's."""
    with zipfile.ZipFile(path) as archive:
        names = sorted(filter(ZIPPED_FRAME.search, archive.namelist()), key=_counting_order)
        for name in names[wanted]:
            yield open_picture(archive.open(name))


def _counting_order(name: str) -> str:
    """A sort key that puts 9.png before 10.png."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)
