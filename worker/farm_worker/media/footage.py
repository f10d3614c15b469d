"""Reads the start or the end of a user's video, as upright frames spaced like the model's."""

import math
import re
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter
from PIL import Image

from farm.spec import limits
from farm_worker.media.pictures import Size, open_picture

# Named, so that a playlist posing as a video can't make FFmpeg open other files or addresses.
CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpegts,gif", "protocol_whitelist": "file"}
MOST_FRAMES_EACH = 16
"""Frames of an input looked at for each frame that is wanted, whatever rate the file claims."""
HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)


def beginning(path: Path, count: int, fps: float, shown_at: Size | None) -> Iterator[Image.Image]:
    """As many of the first frames as it has. Each is the one that is on the screen at its moment."""
    if zipfile.is_zipfile(path):
        yield from _zipped(path, slice(count))
        return
    with _opened(path) as container:
        stream = container.streams.video[0]
        develop = partial(_upright, VideoReformatter(), stream.sample_aspect_ratio, shown_at)
        period, made, start = 1 / float(stream.guessed_rate or fps), 0, None
        for index, (frame, following) in enumerate(pairwise(chain(container.decode(stream), [None]))):
            assert frame
            moment = index * period if frame.time is None else frame.time
            start = moment if start is None else start
            leaves = following.time if following and following.time is not None else moment + period
            # Containers round their times, to a millisecond at worst.
            showings = min(count, math.ceil((leaves - start - 0.002) * fps)) - made
            if showings > 0:
                yield from [develop(frame)] * showings
                made += showings
            if made == count or index > MOST_FRAMES_EACH * count * max(1, 60 / fps):
                return


def ending(path: Path, count: int, fps: float, shown_at: Size | None) -> Iterator[Image.Image]:
    if zipfile.is_zipfile(path):
        yield from _zipped(path, slice(-count, None))
        return
    with _opened(path) as container:
        stream = container.streams.video[0]
        lead = (container.duration or 0) / av.time_base - count / fps - 1
        # A transport stream has no index of its keyframes, so it is read from the start.
        if container.format.name != "mpegts" and lead > 0:
            container.seek((container.start_time or 0) + int(lead * av.time_base))
        faster = min(MOST_FRAMES_EACH, max(1, (stream.average_rate or fps) / fps))
        recent = deque(container.decode(stream), maxlen=int(count * faster) + 1)
        last = recent[-1]
        moments = [(last.time or 0) - back / fps for back in range(count - 1, 0, -1)]
        chosen = [min(recent, key=lambda frame: abs((frame.time or 0) - moment)) for moment in moments]
        yield from map(partial(_upright, VideoReformatter(), stream.sample_aspect_ratio, shown_at), [*chosen, last])


@contextmanager
def _opened(path: Path) -> Iterator[InputContainer]:
    with av.open(path, options=CONTAINERS, metadata_errors="replace") as container:
        stream = container.streams.video[0]
        if stream.width * stream.height * max(1, stream.sample_aspect_ratio or 1) > limits.INPUT_PIXELS:
            raise Image.DecompressionBombError
        stream.thread_type = "AUTO"
        yield container


def _upright(
    converter: VideoReformatter, pixel_shape: Fraction | None, shown_at: Size | None, frame: av.VideoFrame
) -> Image.Image:
    """No larger than covers `shown_at`. A video has one converter, since colour tables are slow to make."""
    width, height = frame.width * float(pixel_shape or 1), frame.height
    wide, high = (shown_at[::-1] if frame.rotation % 180 else shown_at) if shown_at else (width, height)
    scale = min(1, max(wide / width, high / height))
    mapped = frame.color_trc in HDR  # as phones film; it looks washed out unless it is mapped to ordinary colours
    plain = converter.reformat(
        frame,
        width=max(1, round(width * scale)),
        height=max(1, round(height * scale)),
        interpolation=Interpolation.LANCZOS,
        format="rgb24",
        dst_color_trc=ColorTrc.BT709 if mapped else None,
        dst_color_primaries=ColorPrimaries.BT709 if mapped else None,
    )
    return Image.fromarray(np.rot90(plain.to_ndarray(), frame.rotation // 90))


def _zipped(path: Path, wanted: slice) -> Iterator[Image.Image]:
    """A zip of frames has no rate, so it is taken to have the model's. Those of macOS have a hidden twin of each."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if re.search(r"(?i)(^|/)[^./][^/]*\.(png|jpe?g)$", name)]
        for name in sorted(names, key=_counting)[wanted]:
            yield open_picture(archive.open(name))


def _counting(name: str) -> str:
    """Puts 9.png before 10.png."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)
