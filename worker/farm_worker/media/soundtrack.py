"""The sound that a user puts under a whole video. It is decoded once, and read from the disk a window at a time."""

from fractions import Fraction
from pathlib import Path

import numpy as np

from farm_worker.media import sound
from farm_worker.media.sound import SoundExcerpt

RATE = 48_000


def length(frames: int, frame_rate: Fraction) -> int:
    """How many samples go under so many frames."""
    return len(sound.span_of(range(frames), frame_rate, RATE))


def excerpt(path: Path, played: range, frame_rate: Fraction, margin: int = 0) -> SoundExcerpt:
    """What plays during some frames, with so many samples more on each side. Past its end it is silent.

    The file is a .npy of float32, time by channels.
    """
    span = sound.span_of(played, frame_rate, RATE)
    start = max(0, span.start - margin)
    stop = span.stop + margin
    found = np.load(path, mmap_mode="r")[start:stop].T
    return SoundExcerpt(np.pad(found, [(0, 0), (0, stop - start - found.shape[1])]), RATE, start)
