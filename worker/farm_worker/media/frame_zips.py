"""The format `frames`: a zip of numbered PNGs, and a WAV if there is sound. Its comment states its rate.

Entries are undated, so that equal frames give equal files.
"""

import re
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path
from zipfile import ZipFile, ZipInfo

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from farm_worker.media import sound
from farm_worker.media.pictures import encode_picture
from farm_worker.media.sound import SoundExcerpt

PNG_OPTIONS = {"compress_type": zlib.Z_RLE}
"""Photographs repeat little but runs. Looking only for those is a third quicker than level 3, for a smaller file."""
SOUND_MEMBER = "sound.wav"
RATE_COMMENT = re.compile(rb"fps=([1-9][0-9]{0,5})(?:/([1-9][0-9]{0,3}))?")


def _entry(number: int) -> ZipInfo:
    return ZipInfo(f"{number:06}.png")


def write(path: Path, frames: Sequence[NDArray[np.uint8]], numbers: range, check: Callable[[], None]) -> None:
    def encode(pixels: NDArray[np.uint8]) -> bytes:
        check()
        return encode_picture(Image.fromarray(pixels), "png", **PNG_OPTIONS)

    with ZipFile(path, "w") as archive, ThreadPoolExecutor() as pool:
        for number, png in zip(numbers, pool.map(encode, frames), strict=True):
            archive.writestr(_entry(number), png)


def join(
    path: Path, pieces: Sequence[Path], sounds: Iterator[SoundExcerpt], rate: Fraction, check: Callable[[], None]
) -> int:
    """Join zips, and return how many frames were written. They are numbered anew, as a reused one may have moved."""
    written = 0
    with ZipFile(path, "w") as archive:
        archive.comment = f"fps={rate}".encode()
        for piece in pieces:
            with ZipFile(piece) as source:
                for name in source.namelist():
                    check()
                    archive.writestr(_entry(written), source.read(name))
                    written += 1
        if first := next(sounds, None):
            wav_path = path.with_suffix(".wav")
            sound.write_wav(wav_path, first, sounds)
            with wav_path.open("rb") as wav, archive.open(ZipInfo(SOUND_MEMBER), "w") as member:
                shutil.copyfileobj(wav, member)
            wav_path.unlink()
    return written


def stated_rate(archive: ZipFile) -> float | None:
    stated = RATE_COMMENT.fullmatch(archive.comment)
    return int(stated[1]) / int(stated[2] or 1) if stated else None
