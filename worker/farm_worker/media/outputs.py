"""Turns a part's frames, sound or latents into pieces in the job's format, and an output's pieces into one file."""

import hashlib
import io
import shutil
import wave
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from farm.spec.job import FILE_TYPES, Media
from farm.spec.plan import Plan, frame_rate
from farm.spec.request import Format, JobRequest
from farm.spec.resolve import DEFAULT_CRF
from farm_worker.media import sound, video
from farm_worker.protocol import Workspace

QUALITY = 95


@dataclass(frozen=True)
class Encoder:
    request: JobRequest
    plan: Plan
    workspace: Workspace

    @property
    def format(self) -> Format:
        return self.request.format or "png"

    @property
    def rate(self) -> Fraction:
        return frame_rate(self.request.fps or 1)

    def piece(self, part: int) -> Path:
        return (
            self.segment(part) if self.format == "mp4" else self.segment(part).with_suffix(FILE_TYPES[self.format][0])
        )

    def segment(self, part: int) -> Path:
        return self.workspace.path / f"part-{part}.ts"

    def is_streamed(self, part: int) -> bool:
        """The stream shows a long video's first output."""
        return len(self.plan.windows) > 1 and part < len(self.plan.windows)

    def encode(self, part: int) -> None:
        noise = self.workspace.sound(part)
        if self.format == "latents":
            self.workspace.latents(part).rename(self.piece(part))
            noise.unlink(missing_ok=True)
        elif self.format == "wav":
            sound.fit_to_seconds(noise, self.request.seconds or 0)
            with self.piece(part).open("w+b") as wav:
                sound.write_wav(wav, [noise])
            noise.unlink()
        else:
            self._encode_frames(part)

    def _encode_frames(self, part: int) -> None:
        """At a low frame rate a short window may have no frame to show, and then leaves no piece."""
        window, raw, noise = self.plan.window(part), self.workspace.frames(part), self.workspace.sound(part)
        rendered = np.load(raw, mmap_mode="r")
        frames = [rendered[index] for index in self.plan.picks(window)]
        if not frames:
            noise.unlink(missing_ok=True)
        elif not self.request.fps:
            self.piece(part).write_bytes(_picture(frames[0], self.format))
        else:
            if noise.exists():
                sound.fit_to_frames(noise, window.played, self.rate)
            if self.format == "mp4" or self.is_streamed(part):
                codec = video.h264(self.request.crf or DEFAULT_CRF)
                heard = noise if noise.exists() and self.is_streamed(part) else None
                video.encode_clip(self.segment(part), frames, self.rate, codec, window.played.start, heard)
            if self.format == "mov":
                video.encode_clip(self.piece(part), frames, self.rate, video.PRORES_HQ, 0)
            if self.format == "frames":
                _zip_frames(self.piece(part), frames, window.played)
        raw.unlink()

    def assemble(self, output: int) -> tuple[Path, Media, Path | None]:
        """The file, its facts and, for a video, its poster."""
        count, (suffix, content_type) = len(self.plan.windows), FILE_TYPES[self.format]
        parts = [part for part in range(output * count, (output + 1) * count) if self.plan.window(part).played]
        path, poster = self.piece(parts[0]), None
        facts: dict[str, Any] = {"width": self.request.width, "height": self.request.height}
        if self.request.fps:
            frames = self.plan.windows[-1].played.stop
            facts |= {"num_frames": frames, "fps": self.request.fps, "seconds": round(float(frames / self.rate), 6)}
        if self.format == "wav":
            with wave.open(str(path)) as wav:
                facts |= {"sample_rate": wav.getframerate(), "seconds": round(wav.getnframes() / wav.getframerate(), 6)}
        elif self.format != "latents":
            opening = _first_picture(path)
            facts |= {"width": opening.width, "height": opening.height}
            if self.request.fps:
                self._join(path := self.workspace.path / f"output-{output}{suffix}", parts)
                opening.save(poster := path.with_name(f"poster-{output}.jpg"), quality=85)
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return path, Media(content_type=content_type, bytes=path.stat().st_size, sha256=digest, **facts), poster

    def _join(self, path: Path, parts: Sequence[int]) -> None:
        pieces = [self.piece(part) for part in parts]
        sounds = [noise if (noise := self.workspace.sound(part)).exists() else None for part in parts]
        if self.format == "frames":
            _join_zips(path, pieces, list(filter(None, sounds)))
        else:
            video.join_clips(path, zip(pieces, sounds, strict=True), self.rate)


def _picture(pixels: NDArray[np.uint8], kind: str = "png") -> bytes:
    Image.fromarray(pixels).save(encoded := io.BytesIO(), kind, quality=QUALITY, subsampling=0, compress_level=3)
    return encoded.getvalue()


def _zip_frames(path: Path, frames: Sequence[NDArray[np.uint8]], numbers: range) -> None:
    with zipfile.ZipFile(path, "w") as archive, ThreadPoolExecutor() as pool:
        for number, png in zip(numbers, pool.map(_picture, frames), strict=True):
            archive.writestr(zipfile.ZipInfo(f"{number:06}.png"), png)  # undated, so that equal frames give equal files


def _join_zips(path: Path, pieces: Sequence[Path], sounds: Sequence[Path]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for piece in pieces:
            with zipfile.ZipFile(piece) as source:
                for entry in source.infolist():
                    archive.writestr(zipfile.ZipInfo(entry.filename), source.read(entry))
        if sounds:
            with path.with_suffix(".wav").open("w+b") as wav, archive.open(zipfile.ZipInfo("sound.wav"), "w") as member:
                sound.write_wav(wav, sounds)
                wav.seek(0)
                shutil.copyfileobj(wav, member)


def _first_picture(piece: Path) -> Image.Image:
    if piece.suffix in (".ts", ".mov"):
        with av.open(piece) as clip:
            return Image.fromarray(next(clip.decode(video=0)).to_ndarray(format="rgb24"))
    if piece.suffix == ".zip":
        with zipfile.ZipFile(piece) as archive:
            return Image.open(io.BytesIO(archive.read(archive.namelist()[0])))
    return Image.open(io.BytesIO(piece.read_bytes()))
