"""The model `smooth`: raises a video's frame rate by FFmpeg's motion interpolation, and never blends across a cut."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import chain, pairwise
from typing import Any

import av
import av.filter
import numpy as np
import torch
from PIL import Image

from farm.models import presets
from farm.spec.card import Options
from farm.spec.frames import frame_rate, source_rate
from farm_worker.calls import job_thread
from farm_worker.calls.steps import Steps
from farm_worker.protocol import Snapshot
from farm_worker.runners.runner import Output, Pixels, Runner, Sample, WindowRequest
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.recipe_book import Traits

INTERPOLATION = "mi_mode=mci:mc_mode=aobmc:me_mode=bidir:vsbmc=1:scd=none"
"""FFmpeg's own test for cuts misses one between two dark shots, so cuts are found here."""
LEAST_SIDE = 32
"""The filter needs two of its blocks each way."""
LOOKAHEAD = 2
"""It gives a frame only when it has seen so many more."""
CUT_RATIO = 2.5
"""A cut changes the picture so many times more than the frames around it do."""
LEAST_CUT_LEVELS = 0.5


class SmoothRunner(Runner):
    def __init__(self, snapshot: Snapshot, options: Options, device: torch.device, note: Callable[[str], None]) -> None:
        self.card = presets.SMOOTH_CARD
        self.options = options
        self.traits = Traits(weights_bytes=0)
        self.denoisers = {}
        self.library_versions = [av.__version__]

    def render(self, window: WindowRequest, recipe: Recipe, steps: Steps) -> Output:
        planned = window.window
        assert planned.source and window.request.fps and window.width and window.height
        source = np.load(window.inputs["video"], mmap_mode="r")
        stride = frame_rate(source_rate(window.request)) / frame_rate(window.request.fps)
        frames = torch.empty(len(planned.played), window.height, window.width, 3, dtype=torch.uint8)
        steps.begin(len(frames))
        knows_cuts = window.request.source_cuts is not None  # no window then has one inside it
        cuts = [] if knows_cuts else find_cuts(source)
        for index, pixels in enumerate(interpolate(source, planned.source.start, stride, planned.played, cuts)):
            resized = Image.fromarray(pixels).resize((window.width, window.height), Image.Resampling.LANCZOS)
            frames[index] = torch.from_numpy(np.array(resized))
            steps.advance()
            job_thread.pause()
        return Output(frames=frames.permute(0, 3, 1, 2) / 255)

    def render_sample(self, sample: Sample, recipe: Recipe, steps: Steps) -> Output:
        source = np.zeros((2, LEAST_SIDE, LEAST_SIDE, 3), np.uint8)
        frames = np.stack(list(interpolate(source, 0, Fraction(1, 2), range(2), cuts=[])))
        return Output(frames=torch.from_numpy(frames).permute(0, 3, 1, 2) / 255)

    def settings_of(self, window: WindowRequest) -> Mapping[str, Any]:
        return {"fps": window.request.fps, **window.request.params}

    def move_to_device(self) -> None:
        """It has no weights."""

    def move_to_host(self) -> None:
        """It has no weights."""


def interpolate(source: Pixels, first: int, stride: Fraction, wanted: range, cuts: Sequence[int]) -> Iterator[Pixels]:
    """The wanted frames. Frame n lies at n * `stride` among the source's, of which these are those from `first`.

    One that falls on a source frame, or between two that are equal, is that frame exactly. A shot's last frame is
    held until the cut. `cuts` count from `first`.
    """
    for start, stop in pairwise([0, *cuts, len(source)]):
        shown = range(math.ceil((first + start) / stride), math.ceil((first + stop) / stride))
        between = _motion_interpolated(source[start:stop], first + start, stride)
        for number in range(max(shown.start, wanted.start), min(shown.stop, wanted.stop)):
            place = number * stride - first
            before = source[math.floor(place)]
            if place > stop - 1 or np.array_equal(before, source[math.ceil(place)]):
                yield before
            else:
                yield _to_pixels(next(frame for frame in between if frame.pts == number), like=source[0])


def find_cuts(frames: Pixels) -> list[int]:
    """Guess which frames open a new shot.

    A change is measured against the second largest of the four around it, so that neither a shot of one frame
    nor animation that holds each drawing twice misleads.
    """
    changes = [np.abs(after.astype(np.int16) - before).mean() for before, after in pairwise(frames)]
    cuts = []
    for index, change in enumerate(changes):
        around = sorted([*changes[max(0, index - 2) : index], *changes[index + 1 : index + 3]])
        usual = around[-2] if len(around) == 4 else max(around, default=0)
        if change > max(CUT_RATIO * usual, LEAST_CUT_LEVELS):
            cuts.append(index + 1)
    return cuts


def _motion_interpolated(shot: Pixels, first: int, stride: Fraction) -> Iterator[av.VideoFrame]:
    """Each has its number in the output as its `pts`. For the filter, the output plays one frame a second."""
    tick = Fraction(1, stride.numerator)
    frames = map(_to_frame, chain(shot, [shot[-1]] * LOOKAHEAD))
    graph = None
    for number, frame in enumerate(frames, first):
        if graph is None:
            graph = av.filter.Graph()
            buffer = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=tick)
            graph.link_nodes(buffer, graph.add("minterpolate", f"fps=1:{INTERPOLATION}"), graph.add("buffersink"))
            graph.configure()
        frame.pts = number * stride.denominator
        frame.time_base = tick
        graph.vpush(frame)
        with suppress(av.BlockingIOError):
            while True:
                yield graph.vpull()


def _to_frame(pixels: Pixels) -> av.VideoFrame:
    height, width, _ = pixels.shape
    padded = np.pad(pixels, [(0, max(0, LEAST_SIDE - height)), (0, max(0, LEAST_SIDE - width)), (0, 0)], "edge")
    return av.VideoFrame.from_ndarray(padded).reformat(format="yuvj444p")


def _to_pixels(frame: av.VideoFrame, like: Pixels) -> Pixels:
    height, width, _ = like.shape
    return np.asarray(frame.to_ndarray(format="rgb24")[:height, :width], np.uint8)
