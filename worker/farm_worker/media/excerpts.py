"""Cuts an input that runs along the whole output into one array a window. It runs in a decoder process."""

import hashlib
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from farm.spec.sizes import Size
from farm.spec.source_cuts import frames_in
from farm.spec.values import refused
from farm_worker.media import footage, masks
from farm_worker.media.conversion import Conversion, MainPicture


@dataclass(frozen=True)
class Excerpts(Conversion):
    def run(self) -> MainPicture:
        """Check the whole input, and take its sound. The file stays, for `write`."""
        self._require_whole()
        measured = self.measure(self.plan.source_fps)
        assert measured.size
        if measured.seconds is not None:
            self._require_length(measured.seconds)
        self._keep_own_sound()
        width, height = measured.size
        main = self.main or MainPicture(self.name, width / height, self._excerpt_size(measured.size))
        if self._kind != "mask":
            return main
        count = self._frames_needed
        with self._reading():
            return replace(main, marking=masks.marking_of(self._frames(range(count), count)))

    def write(self, number: int) -> str:
        """Write a window's frames, and return their hash. They appear under their name only when all are there."""
        digest = hashlib.sha256()
        path = self.workspace.excerpt(self.name, number)
        unfinished = path.with_suffix(".part")
        self._write_array(unfinished, self._count(number), self._hashed_frames(number, digest.update))
        unfinished.rename(path)
        return digest.hexdigest()

    def hash(self, number: int) -> str:
        """What `write` would return. Nothing is written."""
        digest = hashlib.sha256()
        deque(self._hashed_frames(number, digest.update), maxlen=0)
        return digest.hexdigest()

    def _hashed_frames(self, number: int, add_to_hash: Callable[[bytes], None]) -> Iterator[NDArray[np.uint8]]:
        wanted = self.plan.window(number).source
        assert wanted and self.main
        for pixels in self._fit_all(self._frames(wanted, self._count(number)), self.main):
            add_to_hash(repr(pixels.shape).encode())
            add_to_hash(pixels.tobytes())
            yield pixels

    def _count(self, number: int) -> int:
        """How many frames a window takes: for a filter as many as there are, for a pipeline as many as it renders."""
        window = self.plan.window(number)
        assert window.source
        return len(window.source) if self.card.filter else window.frames

    @property
    def _rendered_size(self) -> tuple[int | None, int | None]:
        return (None, None) if self.card.filter else super()._rendered_size

    @property
    def _frames_needed(self) -> int:
        """How many frames the whole job takes, at the rate that the input is read at."""
        last = self.plan.windows[-1]
        if not self.card.filter:
            return last.fresh.stop
        return math.floor((last.played.stop - 1) * self.plan.source_fps / (self.request.fps or 1)) + 1

    def _require_length(self, seconds: float) -> None:
        if frames_in(seconds, self.plan.source_fps) < self._frames_needed:
            cause = f"It lasts {seconds:.4g} seconds, and the job asks for more."
            raise refused(self.param, f"{cause} Leave out the job's length, or give a longer video.")

    def _excerpt_size(self, own: Size) -> Size:
        """The size to fit frames to. A filter gets its source's own scale, unless the output is smaller still."""
        assert self._fitted_size
        if not self.card.filter:
            return self._fitted_size
        width, height = self._fitted_size
        scale = min(1, own[0] / width, own[1] / height)
        return max(1, round(width * scale)), max(1, round(height * scale))

    def _frames(self, wanted: range, count: int) -> Iterator[Image.Image]:
        """The wanted frames. The last that there is, is held to make up the count."""
        if not self._is_footage():
            yield from repeat(self._still(self._fitted_size), count)
            return
        frames = footage.between(self.source, wanted, self.plan.source_fps, self._fitted_size)
        picture = footage.first_of(frames)
        yield picture
        for _ in range(count - 1):
            picture = next(frames, picture)
            yield picture
