"""Sound: a user's as an input, and a model's as a WAV or beside its frames."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import IO, Any

import av
import numpy as np
from av.container import OutputContainer
from numpy.typing import NDArray

from farm_worker.media import scratch

Samples = NDArray[np.float32]
"""Channels by time."""
CONTAINERS = {
    "format_whitelist": "wav,w64,flac,mp3,ogg,aac,aiff,caf,mov,matroska,avi,mpegts",
    "protocol_whitelist": "file",
}


@dataclass(frozen=True)
class SoundExcerpt:
    """A stretch of a video's sound."""

    samples: Samples
    rate: int
    start: int
    """The place of its first sample in the whole."""


def decode(path: Path, rate: int, most_samples: int) -> Samples:
    """Read a user's sound, stopping at `most_samples`. Mono stays mono, and all else becomes stereo."""
    return np.concatenate(list(decode_blocks(path, rate, most_samples)), axis=1)


def decode_blocks(path: Path | IO[bytes], rate: int, most_samples: int) -> Iterator[Samples]:
    """Read a user's sound as `decode` does, a little at a time. There is at least one block."""
    length = 0
    with av.open(path, "r", options=CONTAINERS) as container:
        stream = container.streams.audio[0]
        resampler = av.AudioResampler("fltp", layout_of(stream.codec_context.channels), rate)
        for frame in chain(container.decode(stream), [None]):
            for resampled in resampler.resample(frame):
                # Mixing surround sound down can add up to more than full scale.
                yield np.nan_to_num(resampled.to_ndarray()).clip(-1, 1).astype(np.float32)
                length += resampled.samples
            if length >= most_samples:
                break
    if not length:
        raise EOFError("It has no sound.")


def layout_of(channels: int) -> str:
    return "mono" if channels == 1 else "stereo"


def read_sound(path: Path) -> tuple[Samples, int]:
    """A window's samples, and their rate."""
    with np.load(path) as saved:
        return saved["samples"], int(saved["rate"])


def _write_sound(path: Path, samples: NDArray[Any], rate: int) -> None:
    np.savez(path, samples=samples.clip(-1, 1).astype(np.float32), rate=rate)


def span_of(played: range, frame_rate: Fraction, rate: int) -> range:
    """The samples that go with these frames, counted from the video's start so as not to drift."""
    return range(round(played.start / frame_rate * rate), round(played.stop / frame_rate * rate))


def fit_to_frames(path: Path, played: range, frame_rate: Fraction) -> None:
    """Make a window's sound last exactly as long as its frames play."""
    samples, rate = read_sound(path)
    wanted = len(span_of(played, frame_rate, rate))
    made = samples.shape[1]
    step = made / wanted if abs(made - wanted) > 1 else 1
    places = np.arange(wanted) * step
    fitted = np.stack([np.interp(places, np.arange(made), channel) for channel in samples])
    _write_sound(path, fitted, rate)


def fit_to_seconds(path: Path, seconds: float) -> None:
    """Cut a sound to a length, or pad it with silence. Models round a length to their own steps."""
    samples, rate = read_sound(path)
    wanted = round(seconds * rate)
    missing = max(0, wanted - samples.shape[1])
    _write_sound(path, np.pad(samples[:, :wanted], [(0, 0), (0, missing)]), rate)


def frame_of(samples: Samples, rate: int, position: int) -> av.AudioFrame:
    """The first two channels, for an encoder."""
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[:2]), "fltp", layout_of(len(samples)))
    frame.sample_rate = rate
    frame.time_base = Fraction(1, rate)
    frame.pts = position
    return frame


class SoundStream:
    """A container's audio stream, with the rate and the channels of the excerpt that it is `like`."""

    def __init__(self, container: OutputContainer, codec: str, like: SoundExcerpt) -> None:
        self._container = container
        self._stream: Any = container.add_stream(codec, like.rate, layout=layout_of(len(like.samples)))

    def add(self, excerpt: SoundExcerpt) -> None:
        self._container.mux(self._stream.encode(frame_of(excerpt.samples, excerpt.rate, excerpt.start)))

    def close(self) -> None:
        self._container.mux(self._stream.encode())


def write_wav(path: Path, first: SoundExcerpt, rest: Iterable[SoundExcerpt] = ()) -> None:
    with scratch.open_container(path, "wav") as container:
        stream = SoundStream(container, "pcm_s16le", like=first)
        for excerpt in chain([first], rest):
            stream.add(excerpt)
        stream.close()
