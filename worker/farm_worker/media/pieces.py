"""Reads pieces back. A piece is one window of a job, encoded; it may have been in the bucket since."""

import io
import os
import wave
from pathlib import Path
from zipfile import ZipFile

from PIL import Image

from farm_worker.media.transport_stream import HAS_ADAPTATION, PACKET_BYTES, STARTS_PAYLOAD
from farm_worker.media.video import frame_packets, open_encoded

TS_CLOCK_BYTES = 7


def count_frames(piece: Path) -> int:
    """How many whole frames a clip, a zip or a picture holds."""
    if piece.suffix in (".ts", ".mov"):
        return _count_in_clip(piece)
    if piece.suffix == ".zip":
        with ZipFile(piece) as archive:
            return 0 if archive.testzip() else len(archive.namelist())
    with Image.open(piece) as picture:
        if picture.format == "PNG":
            picture.verify()  # by its checksums, which is quicker
        else:
            picture.load()
    return 1


def _count_in_clip(clip: Path) -> int:
    with open_encoded(clip) as source:
        if clip.suffix == ".ts" and not _surely_ends_whole(clip):
            source.streams.video[0].codec_context.options = {"err_detect": "explode"}
            return sum(not frame.is_corrupt for frame in source.decode(video=0))
        return sum(not packet.is_corrupt for packet in frame_packets(source))


def _surely_ends_whole(segment: Path) -> bool:
    """Whether a transport stream's last frame is known to be whole, without decoding it.

    Its frames don't state their length, so half of one would count as a packet. But a frame's last
    188 bytes are padded unless it happens to fill them, and those in its middle are not,
    except in a segment's first frame.
    """
    if segment.stat().st_size % PACKET_BYTES:
        raise EOFError("It ends inside a packet.")
    with segment.open("rb") as file:
        file.seek(-PACKET_BYTES, os.SEEK_END)
        _, payload_flags, _, adaptation_flags, adaptation_bytes = file.read(5)
    if not adaptation_flags & HAS_ADAPTATION:
        return False
    if not payload_flags & STARTS_PAYLOAD:
        return True
    # In a frame's first packet the same field also holds a clock, so only a longer one is padding.
    return adaptation_bytes > TS_CLOCK_BYTES


def measure_wav(path: Path) -> tuple[int, int]:
    """How many samples a WAV really holds, whatever its header says, and their rate."""
    with wave.open(str(path)) as wav:
        content = wav.readframes(wav.getnframes())
        return len(content) // (wav.getsampwidth() * wav.getnchannels()), wav.getframerate()


def first_picture(piece: Path) -> Image.Image:
    if piece.suffix in (".ts", ".mov"):
        with open_encoded(piece) as clip:
            return Image.fromarray(next(clip.decode(video=0)).to_ndarray(format="rgb24"))
    if piece.suffix == ".zip":
        with ZipFile(piece) as archive:
            return Image.open(io.BytesIO(archive.read(archive.namelist()[0])))
    return Image.open(io.BytesIO(piece.read_bytes()))
