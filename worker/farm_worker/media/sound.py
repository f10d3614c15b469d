"""Sound: a user's as an input, and a model's as a WAV or beside its frames."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import IO, Any

import av
import numpy as np
from av.container import OutputContainer
from numpy.typing import NDArray

Samples = NDArray[np.float32]
CONTAINERS = {"format_whitelist": "wav,w64,flac,mp3,ogg,aac,aiff,caf,mov,matroska,avi", "protocol_whitelist": "file"}


def decode(path: Path, rate: int, most: int) -> Samples:
    """Mono stays mono, and all else becomes stereo. Reading stops once there are `most` samples."""
    with av.open(path, options=CONTAINERS, metadata_errors="replace") as container:
        stream = container.streams.audio[0]
        resampler = av.AudioResampler("fltp", "mono" if stream.channels == 1 else "stereo", rate)
        pieces, length = [], 0
        for frame in chain(container.decode(stream), [None]):
            for resampled in resampler.resample(frame):
                pieces.append(resampled.to_ndarray())
                length += resampled.samples
            if length >= most:
                break
    # Mixing surround sound down can add up to more than full scale.
    return np.nan_to_num(np.concatenate(pieces, axis=1, dtype=np.float32), copy=False).clip(-1, 1)


def read_sound(path: Path) -> tuple[Samples, int]:
    with np.load(path) as saved:
        return saved["samples"], int(saved["rate"])


def fit_to_frames(path: Path, played: range, frame_rate: Fraction) -> None:
    """Make a window's sound last exactly as long as its frames play, counted from the start so as not to drift."""
    samples, rate = read_sound(path)
    length = round(played.stop / frame_rate * rate) - round(played.start / frame_rate * rate)
    have = samples.shape[1]
    places = np.arange(length) * (have / length if abs(have - length) > 1 else 1)
    fitted = np.stack([np.interp(places, np.arange(have), channel) for channel in samples])
    np.savez(path, samples=fitted.clip(-1, 1).astype(np.float32), rate=rate)


def fit_to_seconds(path: Path, seconds: float) -> None:
    """Models round a length to their own steps. Silence makes up what one left short."""
    samples, rate = read_sound(path)
    length = round(seconds * rate)
    fitted = np.pad(samples[:, :length], [(0, 0), (0, max(0, length - samples.shape[1]))])
    np.savez(path, samples=fitted.clip(-1, 1).astype(np.float32), rate=rate)


class SoundTrack:
    def __init__(self, container: OutputContainer, codec: str, like: Path, start_seconds: Fraction | int) -> None:
        samples, self._rate = read_sound(like)
        self._container, self._layout = container, "mono" if len(samples) == 1 else "stereo"
        self._stream: Any = container.add_stream(codec, self._rate, layout=self._layout)
        self._position = round(start_seconds * self._rate)

    def add(self, samples: Samples) -> None:
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples[:2]), "fltp", self._layout)
        frame.sample_rate, frame.time_base, frame.pts = self._rate, Fraction(1, self._rate), self._position
        self._position += samples.shape[1]
        self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        self._container.mux(self._stream.encode())


def write_wav(file: IO[bytes], sounds: Sequence[Path]) -> None:
    with av.open(file, "w", "wav") as container:
        track = SoundTrack(container, "pcm_s16le", sounds[0], 0)
        for sound in sounds:
            track.add(read_sound(sound)[0])
        track.close()
