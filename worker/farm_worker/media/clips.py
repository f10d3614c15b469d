"""Opens a user's video or animated picture as frames, each with the time for which it is on the screen."""

import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile, islice
from pathlib import Path
from statistics import median
from typing import Protocol

import av
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideData
from av.stream import Disposition
from av.video.stream import VideoStream
from PIL import Image, UnidentifiedImageError

from farm.spec import limits
from farm.spec.sizes import Size
from farm_worker.media import colours, frame_zips, pictures

# Named, so that a playlist posing as a video can't make FFmpeg open other files or addresses.
CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpegts,gif", "protocol_whitelist": "file"}
THREADS = 4
"""Each holds frames of its own, so a decoder's memory must not follow the machine's cores."""
USUAL_RATE = 25
RATE_FRAMES = 50
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
"""FFmpeg's own decoders leave out a WebM's transparency."""
ANIMATED = ("WEBP", "PNG", "AVIF")
SHORTEST_DELAY_MS = 10
USUAL_DELAY_MS = 100
"""As in browsers, it stands in for a delay that is no longer than the shortest."""
ZIPPED_FRAME = re.compile(r"(?i)(^|/)[^./][^/]*\.(png|jpe?g)$")
"""It leaves out hidden files: a zip from macOS has one for each frame."""


@dataclass(frozen=True)
class TimedFrame:
    start: float
    end: float
    picture: Callable[[], Image.Image]
    """Converts it, which is slow. Call it before asking for the next frame."""


class Clip(Protocol):
    def size(self) -> Size:
        """Upright, and with square pixels."""

    def rate(self) -> float:
        """Frames a second, or the usual number if that varies."""

    def time_span(self) -> tuple[float, float]:
        """About when it starts and ends, as places to seek between."""

    def frames(self, seek_to: float | None = None) -> Iterator[TimedFrame]:
        """In the order in which they show, from the start or from a keyframe near `seek_to`."""


def open_clip(path: Path, shown_at: Size | None = None, zip_rate: float = USUAL_RATE) -> Clip:
    """Open a video, an animated picture or a zip of frames.

    Its pictures may be scaled down, but still cover the size `shown_at`. `zip_rate` is for a zip that states none.
    """
    if zipfile.is_zipfile(path):
        return _ZippedFrames(path, zip_rate)
    return _Animation(path) if _is_animation(path) else _Video(path, shown_at)


def start_of(clip: Clip) -> float:
    """When its first frame appears."""
    for frame in clip.frames():
        return frame.start
    raise EOFError("It has no frames.")


def moves(path: Path) -> bool:
    """Whether a picture has several frames in time, as a TIFF's pages are not."""
    return _is_animation(path, (*ANIMATED, "GIF"))


def _is_animation(path: Path, formats: tuple[str, ...] = ANIMATED) -> bool:
    with suppress(UnidentifiedImageError), Image.open(path, formats=formats) as picture:
        return bool(getattr(picture, "is_animated", False))
    return False


class _ZippedFrames:
    """The zip stays open for as long as this lives, since reading a long one's directory is slow."""

    def __init__(self, path: Path, usual_rate: float) -> None:
        self._archive = zipfile.ZipFile(path)
        self._rate = frame_zips.stated_rate(self._archive) or usual_rate
        self._names = sorted(filter(ZIPPED_FRAME.search, self._archive.namelist()), key=_counting_order)

    def size(self) -> Size:
        for frame in self.frames():
            return frame.picture().size
        raise EOFError("It has no frames.")

    def rate(self) -> float:
        return self._rate

    def time_span(self) -> tuple[float, float]:
        return 0, len(self._names) / self._rate

    def frames(self, seek_to: float | None = None) -> Iterator[TimedFrame]:
        for index in range(int((seek_to or 0) * self._rate), len(self._names)):
            picture = partial(_unzip, self._archive, self._names[index])
            yield TimedFrame(index / self._rate, (index + 1) / self._rate, picture)


def _unzip(archive: zipfile.ZipFile, name: str) -> Image.Image:
    with archive.open(name) as file:
        return pictures.open_picture(file)


def _counting_order(name: str) -> str:
    """A sort key that puts 9.png before 10.png."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)


@dataclass(frozen=True)
class _Animation:
    """Read by Pillow, since FFmpeg has no decoder for an animated WebP."""

    path: Path

    def size(self) -> Size:
        with self.path.open("rb") as file:
            return pictures.open_picture(file).size

    def rate(self) -> float:
        return round(1 / median(frame.end - frame.start for frame in islice(self.frames(), RATE_FRAMES)), 3)

    def time_span(self) -> tuple[float, float]:
        return 0, 0  # each frame is drawn over the last, so there is no seeking

    def frames(self, seek_to: float | None = None) -> Iterator[TimedFrame]:
        with self.path.open("rb") as file, Image.open(file, formats=ANIMATED) as animation:
            pictures.require_within_limit(animation.size)
            tags = colours.tags_of_picture(animation, file)
            first = 1 if animation.info.get("default_image") else 0  # an APNG's still, for old viewers
            start_ms = 0.0
            for index in range(first, getattr(animation, "n_frames", 1)):
                animation.seek(index)
                animation.load()
                delay_ms = animation.info.get("duration") or 0
                end_ms = start_ms + (delay_ms if delay_ms > SHORTEST_DELAY_MS else USUAL_DELAY_MS)
                yield TimedFrame(start_ms / 1000, end_ms / 1000, lambda: pictures.tidy(animation.copy(), tags))
                start_ms = end_ms


@dataclass(frozen=True)
class _Video:
    path: Path
    shown_at: Size | None

    def size(self) -> Size:
        with self._open() as (container, stream):
            for frame in _decode_from(container, stream, seek_to=None):
                return _Converter(stream, frame, shown_at=None).upright_size(frame)
        raise EOFError("It has no frames.")

    def rate(self) -> float:
        with self._open() as (_, stream):
            # For a recording whose frames come unevenly, FFmpeg may guess the rate of its clock.
            rates = (stream.guessed_rate, stream.average_rate)
            return float(next((rate for rate in rates if rate and rate <= limits.FPS), USUAL_RATE))

    def time_span(self) -> tuple[float, float]:
        with self._open() as (container, stream):
            start = (container.start_time or 0) / av.time_base
            if container.duration:
                return start, start + container.duration / av.time_base
            # A browser's recording doesn't state its length.
            last_tick = max((packet.pts or 0 for packet in container.demux(stream)), default=0)
            return start, float(last_tick * (stream.time_base or 0))

    def frames(self, seek_to: float | None = None) -> Iterator[TimedFrame]:
        with self._open() as (container, stream):
            converter = None
            held = None  # until the next frame shows when this one ends
            for frame, start, own_end in _with_times(stream, _decode_from(container, stream, seek_to)):
                converter = converter or _Converter(stream, frame, self.shown_at)
                if held:
                    yield replace(held, end=start)
                held = TimedFrame(start, own_end, partial(converter.picture, frame))
            if held:
                yield held

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        with av.open(self.path, options=CONTAINERS) as container:
            moving = [video for video in container.streams.video if Disposition.attached_pic not in video.disposition]
            stream = moving[0]
            coded = stream.codec_context
            widening = max(1, stream.sample_aspect_ratio or 1)
            pictures.require_within_limit((round(coded.width * widening), coded.height))
            yield container, stream


def _decode_from(container: InputContainer, stream: VideoStream, seek_to: float | None) -> Iterator[av.VideoFrame]:
    decoder = _decoder(stream)
    packets = container.demux(stream)
    if seek_to is not None:
        container.seek(int(seek_to * av.time_base))
        packets = dropwhile(lambda packet: not packet.is_keyframe, packets)
    for packet in packets:
        yield from decoder.decode(packet)


def _decoder(stream: VideoStream) -> av.VideoCodecContext:
    decoder = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" and value == "1" for key, value in stream.metadata.items())
    if has_alpha and ALPHA_DECODERS.get(decoder.name) in av.codecs_available:
        decoder = av.Codec(ALPHA_DECODERS[decoder.name], "r").create("video")
    decoder.thread_type = "AUTO"
    decoder.thread_count = THREADS
    return decoder


def _with_times(stream: VideoStream, frames: Iterator[av.VideoFrame]) -> Iterator[tuple[av.VideoFrame, float, float]]:
    """Each frame, with when it starts and when its own duration ends. Time never runs backwards."""
    tick = float(stream.time_base or 0)
    period = 1 / float(stream.guessed_rate or USUAL_RATE)
    # AVI states only when a frame is decoded, which is another order than they show in.
    by_decoding_time = stream.container.format.name == "avi"
    start = end = None
    for frame in frames:
        ticks = frame.dts if by_decoding_time else frame.pts
        if start is None or end is None:
            start = (ticks or 0) * tick
        else:
            start = ticks * tick if ticks is not None and ticks * tick >= start else end
        end = start + (frame.duration * tick or period)
        yield frame, start, end


class _Converter:
    """Makes pictures of one video's frames: upright, with square pixels, and in sRGB."""

    def __init__(self, stream: VideoStream, first: av.VideoFrame, shown_at: Size | None) -> None:
        self._colours = colours.ColourConverter()
        self._pixel_aspect = float(stream.sample_aspect_ratio or 1)
        # Reading a frame's side data ties it in a cycle, so that of other frames would make them pile up.
        matrix = first.side_data.get(SideData.DISPLAYMATRIX)
        self._turns = _turns(bytes(matrix)) if matrix else []
        profile = first.side_data.get(SideData.ICC_PROFILE)
        self._profile = bytes(profile) if profile and colours.Tags.of_frame(first).is_ordinary else None
        self._covers = self._turned(shown_at) if shown_at else None

    def upright_size(self, frame: av.VideoFrame) -> Size:
        return self._turned(self._scaled_size(frame, covers=None))

    def picture(self, frame: av.VideoFrame) -> Image.Image:
        has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
        # swscale would blend the colours of transparent pixels into their neighbours.
        size = self._scaled_size(frame, None if has_alpha else self._covers)
        picture = self._colours.picture(frame, size, with_alpha=has_alpha)
        for turn in self._turns:
            picture = picture.transpose(turn)
        picture.info["icc_profile"] = self._profile
        return picture

    def _turned(self, size: Size) -> Size:
        return size[::-1] if Image.Transpose.TRANSPOSE in self._turns else size

    def _scaled_size(self, frame: av.VideoFrame, covers: Size | None) -> Size:
        width = frame.width * self._pixel_aspect
        scale = min(1, max(covers[0] / width, covers[1] / frame.height)) if covers else 1
        return max(1, round(width * scale)), max(1, round(frame.height * scale))


def _turns(display_matrix: bytes) -> list[Image.Transpose]:
    """What a display matrix does to a picture. It moves the point (x, y) to (ax + cy, bx + dy)."""
    a, b, _, c, d = struct.unpack_from("=5i", display_matrix)
    is_sideways = abs(b) > abs(a)
    across, down = (c, b) if is_sideways else (a, d)
    turns = [Image.Transpose.TRANSPOSE] if is_sideways else []
    if across < 0:
        turns.append(Image.Transpose.FLIP_LEFT_RIGHT)
    if down < 0:
        turns.append(Image.Transpose.FLIP_TOP_BOTTOM)
    return turns
