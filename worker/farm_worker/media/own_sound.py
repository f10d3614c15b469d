"""The sound that comes with a video, in step with its first frame."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np

from farm_worker.media import clips, sound
from farm_worker.media.frame_zips import SOUND_MEMBER


def blocks(path: Path, rate: int, most_samples: int) -> Iterator[sound.Samples]:
    """Decode a video's sound, a little at a time. There are no blocks if the video is silent."""
    if zipfile.is_zipfile(path):
        yield from _from_zip(path, rate, most_samples)
        return
    delay = _delay_seconds(path)
    if delay is None:
        return
    silence = min(most_samples, max(0, round(delay * rate)))
    to_skip = max(0, round(-delay * rate))
    for block in sound.decode_blocks(path, rate, most_samples - silence + to_skip):
        while silence:
            length = min(silence, rate)
            yield np.zeros((len(block), length), np.float32)
            silence -= length
        yield block[:, to_skip:]
        to_skip = max(0, to_skip - block.shape[1])


def _delay_seconds(path: Path) -> float | None:
    """How long after the picture the sound starts. None if there is no sound."""
    if clips.moves(path):
        return None
    with av.open(path, options=clips.CONTAINERS) as container:
        first = next(container.decode(audio=0), None) if container.streams.audio else None
        if first is None:
            return None
        return (first.time or 0) - clips.start_of(clips.open_clip(path))


def _from_zip(path: Path, rate: int, most_samples: int) -> Iterator[sound.Samples]:
    with zipfile.ZipFile(path) as archive:
        if SOUND_MEMBER in archive.namelist():
            with archive.open(SOUND_MEMBER) as member:
                yield from sound.decode_blocks(member, rate, most_samples)
