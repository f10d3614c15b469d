"""Puts each of a job's inputs in its workspace, in the form that the engine reads."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from farm.server.storage import safetensors
from farm.spec import limits
from farm.spec.card import Card, InputKind
from farm.spec.plan import Plan
from farm.spec.request import JobRequest
from farm.spec.values import refused
from farm_worker.media import footage, pictures, sound
from farm_worker.media.pictures import Size
from farm_worker.protocol import Workspace

UNREADABLE = (OSError, ValueError, SyntaxError, IndexError, RuntimeError, EOFError, av.FFmpegError)
UNZIPPABLE = (zipfile.BadZipFile, zlib.error)
PICTURE = "a PNG, JPEG, WebP, AVIF, HEIC, TIFF, BMP or GIF picture"
EXPECTED: dict[InputKind, str] = {
    "image": PICTURE,
    "mask": PICTURE,
    "video": "an MP4, MOV, WebM, AVI, TS or GIF video, or a zip of frames",
    "audio": "a WAV, FLAC, MP3, Ogg, AAC, AIFF, CAF or video file with sound",
}
SHAPE_TOLERANCE = 0.03


class InputReader:
    def __init__(self, request: JobRequest, plan: Plan, card: Card, workspace: Workspace) -> None:
        self._request, self._plan, self._card, self._workspace = request, plan, card, workspace
        self._size: Size | None = (request.width, request.height) if request.width and request.height else None
        self._shapes: dict[str, float] = {}

    @property
    def names(self) -> list[str]:
        """In the order to read them: the main picture may set the size, and a mask is checked against it."""
        inputs = self._request.inputs
        return sorted(inputs, key=lambda name: (self._kind(name) == "mask", name not in ("image", "video"), name))

    def take(self, name: str, path: Path) -> None:
        """The file is used up."""
        kind, param = self._kind(name), f"inputs.{name}"
        read_start = partial(_read_start, path)
        # As a refiner does, an image-to-image pipeline may go on from latents in place of a picture.
        refines = name == "image" and self._card.kind == "image" and self._card.outputs_latents
        if kind == "tensor" or (refines and safetensors.begins_one(read_start(9))):
            safetensors.tensor_names(param, path.stat().st_size, read_start)
            path.rename(self._workspace.tensors(name))
            return
        with _blaming(param, EXPECTED[kind]):
            values = self._sound(param, path) if kind == "audio" else self._frames(name, path)
        np.save(self._workspace.opening(name), values)
        path.unlink()

    def _kind(self, name: str) -> InputKind:
        return self._card.input_kinds.get(name, "video" if name == "video" else "image")

    def _sound(self, param: str, path: Path) -> sound.Samples:
        if self._card.sound is None:
            raise refused(param, f"{self._request.model} doesn't say at what sample rate it takes sound.")
        rate = self._card.sound.sample_rate
        samples = sound.decode(path, rate, limits.INPUT_SECONDS * rate + 1)
        if samples.shape[1] > limits.INPUT_SECONDS * rate:
            raise refused(param, f"It is longer than the limit of {limits.INPUT_SECONDS} seconds. Cut it.")
        return samples

    def _frames(self, name: str, path: Path) -> NDArray[np.uint8]:
        """Cropped to the output's shape, and then padded to the size that the model renders."""
        fit = pictures.as_mask if self._kind(name) == "mask" else pictures.as_colour
        frames = []
        for picture in self._pictures(name, path):
            width, height = self._measure(name, picture)
            extra = (self._plan.height or height) - height, (self._plan.width or width) - width
            margins = [*((more // 2, more - more // 2) for more in extra), (0, 0)]
            frames.append(np.pad(np.asarray(fit(picture, (width, height)), np.uint8), margins, "edge"))
        return np.stack(frames)

    def _pictures(self, name: str, path: Path) -> Iterator[Image.Image]:
        kind, motion, window = self._kind(name), self._card.motion, self._plan.windows[0]
        if kind != "video" or motion is None:
            try:
                yield pictures.open_picture(path, self._size)
                return
            except UnidentifiedImageError:
                if kind != "mask" or motion is None:  # a video's mask may move
                    raise
        if name == self._plan.opening:
            yield from footage.ending(path, window.overlap, motion.fps, self._size)
            return
        count, needed = 0, window.overlap + len(window.fresh)
        for picture in footage.beginning(path, window.frames, motion.fps, self._size):
            count += 1
            yield picture
        if count < needed:
            have = f"It has {count} frames at the model's {motion.fps:g} a second, and the job renders {needed}."
            raise refused(f"inputs.{name}", f"{have} Ask for no more with num_frames, or give a longer video.")
        yield from [picture] * (window.frames - count)  # for frames that are rendered only to be trimmed

    def _measure(self, name: str, picture: Image.Image) -> Size:
        """The size to fit it to. With none in the request, that is the first picture's own."""
        shape = self._shapes[name] = picture.width / picture.height
        main = next(iter(self._shapes))
        if self._kind(name) == "mask" and abs(shape / self._shapes[main] - 1) > SHAPE_TOLERANCE:
            cause = f"It has another aspect ratio than inputs.{main}, so it would cover the wrong place."
            raise refused(f"inputs.{name}", f"{cause} Save it at the same size.")
        if self._size is None:
            if picture.width * picture.height > (most := self._card.limits.pixels or limits.PIXELS):
                raise refused(f"inputs.{name}", f"It sets the size, and is over {most} pixels. Scale it down.")
            self._size = picture.size
        return self._size


def _read_start(path: Path, count: int) -> bytes:
    with path.open("rb") as file:
        return file.read(count)


@contextmanager
def _blaming(param: str, expected: str) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise refused(param, f"It has more than the limit of {limits.INPUT_PIXELS} pixels. Scale it down.") from None
    except (*UNREADABLE, *UNZIPPABLE) as error:
        raise refused(param, f"It is damaged, or not {expected} ({type(error).__name__}).") from None
