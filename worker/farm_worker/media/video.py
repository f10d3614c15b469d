"""Encodes a window as a clip of its own, and joins clips without encoding them again."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray

from farm_worker.media import scratch
from farm_worker.media.sound import SoundExcerpt, SoundStream

BT709 = 1
KEYFRAME_SECONDS = 2
LEAST_TICKS_A_SECOND = 10_000
SOUND_CODECS = {".mp4": "aac", ".mov": "pcm_s16le"}
PROBED_BYTES = 2**17
"""Enough to reach a clip's first frame behind any sound. FFmpeg would decode seven large ones to learn its format."""


@dataclass(frozen=True)
class Codec:
    name: str
    pixel_format: str
    options: dict[str, str]


def h264(crf: int) -> Codec:
    # With no B-frames and stitchable headers, clips of any length join by counting their packets.
    options = {"crf": str(crf), "preset": "veryfast", "x264-params": "bframes=0:stitchable=1"}
    return Codec("libx264", "yuv420p", options)


PRORES_HQ = Codec("prores_ks", "yuv422p10le", {"profile": "3", "vendor": "apl0"})


def encode_clip(
    path: Path, frames: Sequence[NDArray[np.uint8]], rate: Fraction, codec: Codec, *, check: Callable[[], None]
) -> None:
    """Write frames as a clip with no sound."""
    with scratch.open_container(path) as container:
        stream = _add_video_stream(container, codec, rate, frames[0])
        context = stream.codec_context
        reformatter = VideoReformatter()
        for index, pixels in enumerate(frames):
            check()
            frame = _to_yuv(reformatter, pixels[: context.height, : context.width], codec)
            frame.pts = index
            frame.time_base = 1 / rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _add_video_stream(container: OutputContainer, codec: Codec, rate: Fraction, like: NDArray[np.uint8]) -> Any:
    stream: Any = container.add_stream(codec.name, rate, dict(codec.options))
    height, width, _ = like.shape
    context = stream.codec_context
    context.width = width - width % 2  # colour is stored for pairs of pixels
    context.height = height - height % 2
    context.pix_fmt = codec.pixel_format
    context.colorspace = context.color_primaries = context.color_trc = BT709
    context.color_range = ColorRange.MPEG
    context.thread_type = "AUTO"
    context.gop_size = round(KEYFRAME_SECONDS * rate)
    return stream


def _to_yuv(reformatter: VideoReformatter, pixels: NDArray[np.uint8], codec: Codec) -> av.VideoFrame:
    frame = reformatter.reformat(
        av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24"),
        format=codec.pixel_format,
        dst_colorspace=Colorspace.ITU709,
        dst_color_range=ColorRange.MPEG,
    )
    frame.color_primaries = frame.color_trc = BT709
    return frame


def open_encoded(clip: Path) -> InputContainer:
    """Open a clip that was encoded here. A transport stream of a frame or two is too short for FFmpeg to recognise."""
    container_format = "mpegts" if clip.suffix == ".ts" else None
    return av.open(clip, format=container_format, container_options={"probesize": str(PROBED_BYTES)})


def frame_packets(clip: InputContainer) -> "Iterator[av.Packet[VideoStream]]":
    """One packet for each frame of a clip that was encoded here."""
    return (packet for packet in clip.demux(clip.streams.video[0]) if packet.size)


def retimed(
    packet: "av.Packet[VideoStream]", stream: VideoStream, number: int, rate: Fraction
) -> "av.Packet[VideoStream]":
    """Make a frame's packet that of frame `number` of another stream."""
    packet.stream = stream
    packet.time_base = 1 / rate
    packet.pts = packet.dts = number
    packet.duration = 1
    return packet


def join_clips(
    path: Path, clips: Sequence[Path], sounds: Iterator[SoundExcerpt], rate: Fraction, check: Callable[[], None]
) -> int:
    """Join clips, and return how many frames were written.

    `sounds` is empty, or has each clip's sound. That is encoded in one go, which leaves no gaps.
    """
    options = {"movflags": "+faststart+write_colr", "video_track_timescale": str(_timescale(rate))}
    written = 0
    track = None
    with scratch.open_container(path, options=options) as container:
        for index, clip in enumerate(clips):
            excerpt = next(sounds, None)
            with open_encoded(clip) as source:
                if index == 0:
                    stream = container.add_stream_from_template(source.streams.video[0], opaque=True)
                    if excerpt:
                        track = SoundStream(container, SOUND_CODECS[path.suffix], like=excerpt)
                for packet in frame_packets(source):
                    check()
                    container.mux(retimed(packet, stream, written, rate))
                    written += 1
            if track and excerpt:
                track.add(excerpt)
        if track:
            track.close()
    return written


def _timescale(rate: Fraction) -> int:
    """Ticks a second: a whole number for each frame, and fine enough for players that round."""
    return rate.numerator * math.ceil(LEAST_TICKS_A_SECOND / rate.numerator)
