"""Turns one input into the array that the engine reads. It runs in a decoder process."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from PIL import Image

from farm.server.storage import formats
from farm.spec import limits
from farm.spec.card import Card, InputKind
from farm.spec.frames import frame_rate
from farm.spec.plan import Plan
from farm.spec.request import SOUNDTRACK, JobRequest, param_of
from farm.spec.sizes import Size
from farm.spec.source_fit import Measured
from farm.spec.values import refused
from farm_worker.media import clips, footage, masks, own_sound, pictures, scratch, sound, soundtrack, tensors
from farm_worker.media.cut_short import is_cut_short
from farm_worker.media.unreadable import if_damaged
from farm_worker.workspace import Workspace

ASPECT_TOLERANCE = 0.03
SoundDecoder = Callable[[Path, int, int], Iterator[sound.Samples]]
"""It takes a file, a sample rate and the most samples to give."""


@dataclass(frozen=True)
class MainPicture:
    """The first picture or video of a job that was read."""

    name: str
    aspect: float
    fitted_size: Size
    """What every picture of the job is fitted to: the request's size, or else this one's own."""
    marking: masks.Marking | None = None
    """That of the mask that is being read."""


@dataclass(frozen=True)
class Conversion:
    request: JobRequest
    plan: Plan
    card: Card
    workspace: Workspace
    name: str
    source: Path
    main: MainPicture | None

    @property
    def param(self) -> str:
        return param_of(self.name)

    @property
    def _kind(self) -> InputKind:
        return formats.kind_of(self.name, self.card)

    @cached_property
    def _format(self) -> str:
        with self.source.open("rb") as file:
            return formats.format_of(file)

    @property
    def _fitted_size(self) -> Size | None:
        if self.main:
            return self.main.fitted_size
        if self.request.width and self.request.height:
            return self.request.width, self.request.height
        return None

    @property
    def _rendered_size(self) -> tuple[int | None, int | None]:
        return self.plan.width, self.plan.height

    def run(self) -> MainPicture | None:
        """Write the input to the workspace, and remove its source. Returns the job's main picture so far."""
        if self._holds_tensors():
            tensors.require_whole(self.source, self.param)
            self.source.rename(self.workspace.tensors(self.name))
            return self.main
        self._require_whole()
        main = self.main
        if self.name == SOUNDTRACK:
            self._write_soundtrack(sound.decode_blocks)
        elif self._kind == "audio":
            self._write_sound()
        else:
            main = self._write_frames()
            self._keep_own_sound()
        self.source.unlink()
        return main

    def measure(self, zip_rate: float) -> Measured:
        if self._holds_tensors():
            return Measured(tensors.latent_size(self.source))
        self._require_whole()
        with self._reading():
            if self._is_footage():
                return footage.measure(self.source, zip_rate)
            if self._format in formats.VIDEOS:
                return Measured(clips.open_clip(self.source).size())
            return Measured(self._still(shown_at=None).size)

    def _holds_tensors(self) -> bool:
        if self._kind == "tensor":
            return True
        return self._format == "safetensors" and formats.takes(self.card, self.name, self._format)

    def _require_whole(self) -> None:
        with self._reading():
            if is_cut_short(self.source):
                raise refused(self.param, "It is cut short. Copy or download it again.")

    def _write_sound(self) -> None:
        if self.card.sound is None:
            raise refused(self.param, f"{self.request.model} doesn't say at what sample rate it takes sound.")
        rate = self.card.sound.sample_rate
        most_samples = limits.INPUT_SECONDS * rate
        with self._reading():
            samples = sound.decode(self.source, rate, most_samples + 1)
        if samples.shape[1] > most_samples:
            raise refused(self.param, f"It is longer than the limit of {limits.INPUT_SECONDS} seconds. Cut it.")
        scratch.require_room(self.workspace.path, samples.nbytes, self.param)
        with self.workspace.decoded_input(self.name).open("wb") as file:
            _write_npy_header(file, samples.shape, samples.dtype)
            file.write(np.ascontiguousarray(samples).data)

    def _keep_own_sound(self) -> None:
        """A video that is redrawn keeps its sound, unless the job has a soundtrack."""
        is_redrawn = self.name == "video" and self.plan.opening != "video"
        if is_redrawn and self.card.motion and SOUNDTRACK not in self.request.inputs:
            self._write_soundtrack(own_sound.blocks)

    def _write_soundtrack(self, decode: SoundDecoder) -> None:
        """Write the job's soundtrack, a block at a time, and no more than the video needs."""
        wanted = soundtrack.length(self.plan.windows[-1].played.stop, frame_rate(self.request.fps or 1))
        self._write_array(self.workspace.decoded_input(SOUNDTRACK), wanted, self._sound_blocks(decode, wanted))

    def _sound_blocks(self, decode: SoundDecoder, most_samples: int) -> Iterator[sound.Samples]:
        """Decode the input's sound, into blocks of time by channels."""
        with self._reading():
            for block in decode(self.source, soundtrack.RATE, most_samples):
                yield block.T

    def _write_frames(self) -> MainPicture:
        with self._reading():
            expected, decoded = self._decode()
            first = footage.first_of(decoded)
            main = self.main or self._as_main(first)
            marked = replace(main, marking=self._marking(first)) if self._kind == "mask" else main
        self._write_array(
            self.workspace.decoded_input(self.name), expected, self._fit_all(chain([first], decoded), marked)
        )
        return main

    def _write_array(self, path: Path, expected_rows: int, blocks: Iterator[NDArray[Any]]) -> None:
        """Write a .npy file a block of rows at a time, so that memory doesn't grow with it. No blocks make no file."""
        first = next(blocks, None)
        if first is None:
            return
        row_shape = first.shape[1:]
        scratch.require_room(self.workspace.path, expected_rows * math.prod(row_shape) * first.itemsize, self.param)
        with path.open("wb") as file:
            _write_npy_header(file, (expected_rows, *row_shape), first.dtype)
            rows = 0
            for block in chain([first], blocks):
                file.write(block.tobytes())
                rows += len(block)
            file.seek(0)  # numpy pads a header so that this length can change
            _write_npy_header(file, (rows, *row_shape), first.dtype)

    def _decode(self) -> tuple[int, Iterator[Image.Image]]:
        """How many pictures the job needs of this input, and those pictures."""
        motion = self.card.motion
        if motion is None or not self._is_footage():
            return 1, iter([self._still(self._fitted_size)])
        window = self.plan.windows[0]
        if self.name == self.plan.opening:
            return window.overlap, footage.ending(self.source, window.overlap, motion.fps, self._fitted_size)
        return window.frames, self._first_window(motion.fps)

    def _is_footage(self) -> bool:
        """Whether it is read as frames in time. A video's mask may move, or be one picture."""
        if self._kind == "mask":
            return self._format in formats.VIDEOS or clips.moves(self.source)
        return self._kind == "video"

    def _still(self, shown_at: Size | None) -> Image.Image:
        """Read the input as one picture. Of a video that is the last frame, or the first if the job ends on it."""
        if self._format not in formats.VIDEOS:
            with self.source.open("rb") as file:
                return pictures.open_picture(file, shown_at)
        read = footage.beginning if self.name.endswith("last_image") else footage.ending
        return footage.first_of(read(self.source, 1, clips.USUAL_RATE, shown_at))

    def _first_window(self, fps: float) -> Iterator[Image.Image]:
        window = self.plan.windows[0]
        needed = window.overlap + len(window.fresh)
        count = 0
        for picture in footage.beginning(self.source, window.frames, fps, self._fitted_size):
            count += 1
            yield picture
        if count < needed:
            cause = f"It has {count} frames at the model's {fps:g} a second, and the job renders {needed}."
            raise refused(self.param, f"{cause} Ask for no more with num_frames, or give a longer video.")
        # The rest of the window is rendered only to be trimmed.
        yield from repeat(picture, window.frames - count)

    def _as_main(self, picture: Image.Image) -> MainPicture:
        most_pixels = self.card.limits.pixels or limits.PIXELS
        if self._fitted_size is None and picture.width * picture.height > most_pixels:
            raise refused(self.param, f"It sets the size, and is over {most_pixels} pixels. Scale it down.")
        return MainPicture(self.name, picture.width / picture.height, self._fitted_size or picture.size)

    def _fit_all(self, decoded: Iterator[Image.Image], main: MainPicture) -> Iterator[NDArray[np.uint8]]:
        """Crop each picture to the output's shape, and pad it to the size that the model renders."""
        width, height = main.fitted_size
        rendered_width, rendered_height = self._rendered_size
        padding = [_margins(height, rendered_height), _margins(width, rendered_width), (0, 0)]
        with self._reading():
            for picture in decoded:
                if self._kind == "mask" and main.marking:
                    self._require_aspect(picture, main)
                    fitted = masks.as_mask(picture, main.marking, main.fitted_size)
                else:
                    fitted = pictures.as_colour(picture, main.fitted_size)
                yield np.pad(np.asarray(fitted, np.uint8), padding, "edge")[None]

    def _marking(self, first: Image.Image) -> masks.Marking:
        """Find how a mask is marked. One that moves and may be transparent is read again, so no frames pile up."""
        if first.has_transparency_data and self._is_footage():
            _, frames = self._decode()
            return masks.marking_of(frames)
        return masks.marking_of([first])

    def _require_aspect(self, mask: Image.Image, main: MainPicture) -> None:
        if abs(mask.width / mask.height / main.aspect - 1) > ASPECT_TOLERANCE:
            cause = f"It has another aspect ratio than inputs.{main.name}, so it would cover the wrong place."
            raise refused(self.param, f"{cause} Save it at the same size.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Refuse the input if a library can't read it. Nothing is written in here."""
        expected = formats.EXPECTED[self._kind]
        try:
            with if_damaged(lambda cause: refused(self.param, f"It is damaged, or not {expected} ({cause}).")):
                yield
        except Image.DecompressionBombError:
            cause = f"It has more than the limit of {limits.INPUT_PIXELS} pixels."
            raise refused(self.param, f"{cause} Scale it down.") from None


def _margins(length: int, padded_length: int | None) -> tuple[int, int]:
    extra = (padded_length or length) - length
    return extra // 2, extra - extra // 2


def _write_npy_header(file: IO[bytes], shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """Begin a .npy file, whose values the caller writes: `np.save` reports a full disk with no errno."""
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
