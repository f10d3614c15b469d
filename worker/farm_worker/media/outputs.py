"""Encodes each window of a job as a piece in the job's format, and assembles an output's pieces into one file."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from farm.spec.errors import InvalidRequest, RenderFailed
from farm.spec.frames import frame_rate
from farm.spec.job import FILE_TYPES, Media
from farm.spec.plan import Plan
from farm.spec.request import SOUNDTRACK, Format, JobRequest
from farm.spec.resolve import DEFAULT_CRF
from farm_worker.blame import DamagedPiece
from farm_worker.media import frame_zips, pieces, segments, sound, soundtrack, tensors, video
from farm_worker.media.pictures import encode_picture
from farm_worker.media.sound import SoundExcerpt
from farm_worker.media.unreadable import if_damaged
from farm_worker.workspace import Workspace

PICTURE_OPTIONS = {"quality": 95, "subsampling": 0} | frame_zips.PNG_OPTIONS
POSTER_QUALITY = 85
HASH_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Encoder:
    request: JobRequest
    plan: Plan
    workspace: Workspace
    check: Callable[[], None] = lambda: None
    """Called for every frame. It may raise to stop the work."""

    @property
    def format(self) -> Format:
        return self.request.format or "png"

    @property
    def rate(self) -> Fraction:
        return frame_rate(self.request.fps or 1)

    @property
    def cuts(self) -> list[float] | None:
        """The seconds at which an output has cuts. None if it is no video, or they aren't known."""
        if not self.request.fps or self.plan.cuts is None:
            return None
        return [round(float(frame / self.rate), 6) for frame in self.plan.cuts if frame < self._planned_frames]

    def piece(self, number: int) -> Path:
        if self.format == "mp4":
            return self.segment(number)
        suffix, _ = FILE_TYPES[self.format]
        return self.segment(number).with_suffix(suffix)

    def segment(self, number: int) -> Path:
        return self.workspace.path / f"window-{number}.ts"

    def is_streamed(self, number: int) -> bool:
        """Whether a window is in the HLS stream, which shows a long video's first output."""
        windows = len(self.plan.windows)
        return windows > 1 and number < windows

    def encode(self, number: int) -> None:
        """Turn what the engine left for a window into its piece."""
        raw_sound = self.workspace.sound(number)
        if self.format == "latents":
            self.workspace.latents(number).rename(self.piece(number))
            raw_sound.unlink(missing_ok=True)
        elif self.format == "wav":
            sound.fit_to_seconds(raw_sound, self.request.seconds or 0)
            sound.write_wav(self.piece(number), SoundExcerpt(*sound.read_sound(raw_sound), start=0))
            raw_sound.unlink()
        else:
            self._encode_frames(number)

    def _encode_frames(self, number: int) -> None:
        rendered = np.load(self.workspace.frames(number), mmap_mode="r")
        frames = [rendered[index] for index in self.plan.picks(self.plan.window(number))]
        if not frames:  # at a low frame rate a short window may have none to show, and leaves no piece
            self.workspace.sound(number).unlink(missing_ok=True)
        elif self.request.fps:
            self._encode_video(number, frames)
        else:
            picture = Image.fromarray(frames[0])
            self.piece(number).write_bytes(encode_picture(picture, self.format, **PICTURE_OPTIONS))
        self.workspace.frames(number).unlink()

    def _encode_video(self, number: int, frames: Sequence[NDArray[np.uint8]]) -> None:
        played = self.plan.window(number).played
        raw_sound = self.workspace.sound(number)
        if raw_sound.exists():
            sound.fit_to_frames(raw_sound, played, self.rate)
        if self.format == "mp4" or self.is_streamed(number):
            codec = video.h264(self.request.crf or DEFAULT_CRF)
            video.encode_clip(self.segment(number), frames, self.rate, codec, check=self.check)
        if self.is_streamed(number):
            self._fit_into_stream(number)
        if self.format == "mov":
            video.encode_clip(self.piece(number), frames, self.rate, video.PRORES_HQ, check=self.check)
        if self.format == "frames":
            frame_zips.write(self.piece(number), frames, played, self.check)

    def adopt(self, number: int) -> None:
        """Fit a window that another job encoded to its place in this one, without encoding its frames again."""
        played = self.plan.window(number).played
        if played and self.workspace.sound(number).exists():
            sound.fit_to_frames(self.workspace.sound(number), played, self.rate)
        if played and self.is_streamed(number):
            self._fit_into_stream(number)

    def _fit_into_stream(self, number: int) -> None:
        """Give a window's segment its place in time, and its sound."""
        played = self.plan.window(number).played
        segment = self.segment(number)
        clip = segment.rename(segment.with_stem("unplaced"))
        segments.write(segment, clip, played, self.rate, self._sound_of(number, segments.MARGIN_SAMPLES))
        clip.unlink()

    def _sound_of(self, number: int, margin: int = 0) -> SoundExcerpt | None:
        """The job's soundtrack during a window, with a margin; or else the model's own sound, if it made any."""
        played = self.plan.window(number).played
        if self.workspace.decoded_input(SOUNDTRACK).exists():  # the user's, or that of a video that is redrawn
            return soundtrack.excerpt(self.workspace.decoded_input(SOUNDTRACK), played, self.rate, margin)
        if not self.workspace.sound(number).exists():
            return None
        samples, sample_rate = sound.read_sound(self.workspace.sound(number))
        span = sound.span_of(played, self.rate, sample_rate)
        return SoundExcerpt(samples, sample_rate, span.start)

    def verify(self, number: int) -> None:
        """Raise DamagedPiece unless a window's piece, and its sound if it has one, hold what the plan says."""
        self.check()
        if not self.plan.window(number).played:
            return
        with if_damaged(lambda cause: DamagedPiece(number, f"is missing or can't be read ({cause})")):
            if self.format == "latents":
                self._verify_latents(number)
            elif self.format == "wav":
                samples, sample_rate = pieces.measure_wav(self.piece(number))
                planned = round((self.request.seconds or 0) * sample_rate)
                _require_count(number, "samples", samples, planned)
            else:
                self._verify_frames(number)

    def _verify_latents(self, number: int) -> None:
        try:
            tensors.require_whole(self.piece(number), "latents")
        except InvalidRequest:
            raise DamagedPiece(number, "is no whole safetensors file") from None

    def _verify_frames(self, number: int) -> None:
        played = self.plan.window(number).played
        planned = len(played) if self.request.fps else 1
        _require_count(number, "frames", pieces.count_frames(self.piece(number)), planned)
        if self.request.fps and self.workspace.sound(number).exists():
            samples, sample_rate = sound.read_sound(self.workspace.sound(number))
            planned_samples = len(sound.span_of(played, self.rate, sample_rate))
            _require_count(number, "samples", samples.shape[1], planned_samples)

    def assemble(self, output: int) -> tuple[Path, Media, Path | None]:
        """Make an output's file. Returns it, its facts and, for a video, its poster."""
        windows = len(self.plan.windows)
        all_numbers = range(output * windows, (output + 1) * windows)
        numbers = [number for number in all_numbers if self.plan.window(number).played]
        has_sound = any(self.workspace.sound(number).exists() for number in numbers)
        for number in numbers:
            self.verify(number)
            if has_sound and not self.workspace.sound(number).exists():
                raise DamagedPiece(number, "has lost its sound")
        if self.request.fps and self.format not in ("latents", "wav"):
            return self._assemble_video(output, numbers)
        piece = self.piece(numbers[0])
        return piece, self._describe(piece, **self._facts_of_piece(piece)), None

    def _assemble_video(self, output: int, numbers: Sequence[int]) -> tuple[Path, Media, Path]:
        suffix, _ = FILE_TYPES[self.format]
        path = self.workspace.path / f"output-{output}{suffix}"
        clips = [self.piece(number) for number in numbers]
        sounds = filter(None, map(self._sound_of, numbers))
        if self.format == "frames":
            frames = frame_zips.join(path, clips, sounds, self.rate, self.check)
        else:
            frames = video.join_clips(path, clips, sounds, self.rate, self.check)
        if frames != self._planned_frames:
            raise RenderFailed(f"The output has {frames} frames of {self._planned_frames}. Retry the job.")
        first = pieces.first_picture(clips[0])
        poster = self.workspace.path / f"poster-{output}.jpg"
        poster.write_bytes(encode_picture(first, "jpeg", quality=POSTER_QUALITY))
        facts = self._describe(path, width=first.width, height=first.height, **self._timing(frames))
        return path, facts, poster

    @property
    def _planned_frames(self) -> int:
        return self.plan.windows[-1].played.stop

    def _timing(self, frames: int) -> dict[str, Any]:
        return {"num_frames": frames, "fps": self.request.fps, "seconds": round(float(frames / self.rate), 6)}

    def _facts_of_piece(self, piece: Path) -> dict[str, Any]:
        """For an output that is one piece as it stands: a picture, a WAV or latents."""
        facts: dict[str, Any] = {"width": self.request.width, "height": self.request.height}
        if self.request.fps:
            facts |= self._timing(self._planned_frames)
        if self.format == "wav":
            samples, sample_rate = pieces.measure_wav(piece)
            facts |= {"sample_rate": sample_rate, "seconds": round(samples / sample_rate, 6)}
        elif self.format != "latents":
            picture = pieces.first_picture(piece)
            facts |= {"width": picture.width, "height": picture.height}
        return facts

    def _describe(self, path: Path, **facts: Any) -> Media:
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(HASH_BLOCK_BYTES):
                self.check()
                digest.update(block)
        _, content_type = FILE_TYPES[self.format]
        return Media(content_type=content_type, bytes=path.stat().st_size, sha256=digest.hexdigest(), **facts)


def _require_count(number: int, unit: str, counted: int, planned: int) -> None:
    if counted != planned:
        raise DamagedPiece(number, f"holds {counted} {unit} where {planned} were rendered")
