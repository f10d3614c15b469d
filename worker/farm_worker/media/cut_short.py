"""Tells a video or a sound that has lost its end. FFmpeg reads what there is, and raises nothing."""

import os
import re
import struct
from collections.abc import Callable
from pathlib import Path
from typing import IO

from PIL import Image

from farm.server.storage import formats

MATROSKA_SEGMENT = re.compile(rb"\x18\x53\x80\x67([^\0].{7})", re.DOTALL)
RIFF_UNKNOWN_LENGTH = 0x7FFF0000
"""A program that writes to a pipe can't go back to state the length, and states this or more."""
TS_PACKET_BYTES = (188, 192, 204)


def is_cut_short(path: Path) -> bool:
    """Whether the file is shorter than it says. A recording that states no length passes."""
    with path.open("rb") as file:
        check = CHECKS.get(formats.format_of(file))
        return check is not None and check(file, os.fstat(file.fileno()).st_size)


def _mp4(file: IO[bytes], size: int) -> bool:
    """It is a row of boxes, each of which begins with its length. Phones add trailers that aren't."""
    position = 0
    while position + 16 <= size:
        file.seek(position)
        length, name, long_length = struct.unpack(">I4sQ", file.read(16))
        if length == 1:
            length = long_length
        if length < 8:  # 0 stands for the rest of the file
            return False
        position += length
        if position > size:
            return name in (b"mdat", b"moov", b"moof")
    return False


def _matroska(file: IO[bytes], size: int) -> bool:
    """All is in one segment. The leading zero bits of its length say how many more bytes that has."""
    segment = MATROSKA_SEGMENT.search(file.read(formats.HEAD_BYTES))
    if segment is None:
        return False
    width = 9 - segment[1][0].bit_length()
    unknown_length = (1 << 7 * width) - 1
    length = int.from_bytes(segment[1][:width]) & unknown_length
    return length != unknown_length and segment.start(1) + width + length > size


def _riff(file: IO[bytes], size: int) -> bool:
    """Its length leaves out the first 8 bytes, though some writers count them."""
    length = int.from_bytes(file.read(8)[4:], "little")
    return size < length < RIFF_UNKNOWN_LENGTH


def _transport_stream(file: IO[bytes], size: int) -> bool:
    begins_with_a_packet = b"G" in file.read(5)[::4]  # Blu-ray's have four bytes before the G
    return begins_with_a_packet and all(size % packet for packet in TS_PACKET_BYTES)


def _gif(file: IO[bytes], size: int) -> bool:
    """Some whole ones lack the closing semicolon, or go on after it. Pillow can tell, but slowly."""
    file.seek(size - 2)
    if file.read() == b"\0;":
        return False
    with Image.open(file, formats=["GIF"]) as gif:
        try:
            gif.seek(getattr(gif, "n_frames", 1) - 1)
            gif.load()
        except (OSError, IndexError, struct.error):
            return True
    return False


CHECKS: dict[str, Callable[[IO[bytes], int], bool]] = {
    "MP4": _mp4,
    "Matroska": _matroska,
    "AVI": _riff,
    "WAV": _riff,
    "WebP": _riff,
    "TS": _transport_stream,
    "GIF": _gif,
}
