"""Turns a resolved request into windows: the pipeline calls to make, and which frames of each to keep."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from farm.spec.card import Card, Motion
from farm.spec.request import JobRequest, output_seed

MOST_PARTS = 64
"""Each has a row, and an attempt in the job's record. With more shots than this, a part has several."""


@dataclass(frozen=True)
class Window:
    prompt: str | None
    frames: int
    """How many the pipeline renders."""
    overlap: int
    """How many of the first only repeat the frames before, and are dropped."""
    fresh: range
    """The place of the frames kept, counted at the model's rate from the start of the video."""
    played: range
    """The frames of the output that show them."""
    opens_scene: bool
    passes: int
    """How many times the pipeline runs through its steps: more than once, if it makes long video by itself."""

    @property
    def opens_shot(self) -> bool:
        return self.fresh.start == 0


@dataclass(frozen=True)
class Plan:
    """A job renders these windows once for each output. A window's `number` counts them all, output after output.

    A shot is a run of windows of which each goes on from the one before. No shot depends on another.
    """

    width: int | None
    height: int | None
    windows: list[Window]
    outputs: int
    seed: int
    stride: Fraction
    """Rendered frames for each played one."""
    opening: str | None = None
    """The input that the first window goes on from. Every other input is an argument of the pipeline's."""

    @property
    def total_windows(self) -> int:
        return self.outputs * len(self.windows)

    @cached_property
    def shots(self) -> list[range]:
        """The numbers of each shot's windows, in every output."""
        starts = [number for number in range(self.total_windows) if self.window(number).opens_shot]
        return [range(start, stop) for start, stop in pairwise([*starts, self.total_windows])]

    def window(self, number: int) -> Window:
        return self.windows[number % len(self.windows)]

    def part(self, part: int, parts: int) -> range:
        """The windows of one of so many parts, each of about as many whole shots."""
        first = part * len(self.shots) // parts
        last = (part + 1) * len(self.shots) // parts - 1
        return range(self.shots[first].start, self.shots[last].stop)

    def part_with(self, number: int, parts: int) -> int:
        return next(part for part in range(parts) if number in self.part(part, parts))

    def shot_with(self, number: int) -> range:
        return self.shots[bisect_right(self.shots, number, key=lambda shot: shot.start) - 1]

    def shots_in(self, part: range) -> list[range]:
        return [shot for shot in self.shots if shot.start in part]

    def passes(self, numbers: Iterable[int]) -> int:
        """How much work some windows are."""
        return sum(self.window(number).passes for number in numbers)

    def seed_of(self, number: int) -> int:
        output, index = divmod(number, len(self.windows))
        seed = output_seed(self.seed, output)
        if index == 0:
            return seed
        return int.from_bytes(hashlib.sha256(f"{seed}/{index}".encode()).digest()[:7])

    def picks(self, window: Window) -> list[int]:
        """For each played frame, which of the window's fresh frames it shows."""
        return [math.floor(frame * self.stride) - window.fresh.start for frame in window.played]


def count_parts(request: JobRequest) -> int:
    """How many parts of a job may render at once, each on a GPU of its own."""
    return min(request.n, request.gpus or MOST_PARTS, MOST_PARTS)


class FrameCounts(NamedTuple):
    rendered: int
    """At the model's rate."""
    played: int


@lru_cache
def frame_rate(fps: float) -> Fraction:
    """23.976, 29.97 and 59.94 stand for the broadcast rates, such as 30000/1001."""
    broadcast = Fraction(round(fps) * 1000, 1001)
    if fps > 20 and abs(broadcast - fps) < 0.005:
        return broadcast
    return Fraction(fps).limit_denominator(1000)


def _stride(request: JobRequest, motion: Motion) -> Fraction:
    """Rendered frames for each played one. A length in frames plays every frame, at whatever rate."""
    if not request.duration:
        return Fraction(1)
    return frame_rate(motion.fps) / frame_rate(request.fps or motion.fps)


def frame_counts(request: JobRequest, motion: Motion) -> FrameCounts:
    played = request.num_frames or round((request.duration or 0) * frame_rate(request.fps or motion.fps))
    rendered = math.floor((played - 1) * _stride(request, motion)) + 1
    return FrameCounts(rendered, played)


def scene_ends(request: JobRequest, motion: Motion) -> list[int]:
    """For each scene, how many frames have been rendered by its end."""
    rendered = frame_counts(request, motion).rendered
    cuts = accumulate(scene.seconds for scene in (request.scenes or [])[:-1])
    return [*(min(round(cut * motion.fps), rendered) for cut in cuts), rendered]


def opening_input(request: JobRequest, motion: Motion | None) -> str | None:
    """The input that the video goes on from. Only a model that continues from its own frames has one.

    A video that comes with a mask is repainted instead.
    """
    if not (motion and motion.continuation) or "mask" in request.inputs:
        return None
    return next((name for name in ("video", "image") if name in request.inputs), None)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def call_frames(wanted: int, motion: Motion) -> int:
    """The length of a call that yields as many of the wanted frames as one call can."""
    native = motion.continuation and motion.continuation.style == "native"
    needed = max(wanted if native else min(wanted, motion.window), motion.min_frames)
    return _round_up(needed - 1, motion.frame_step) + 1


def make_plan(request: JobRequest, card: Card) -> Plan:
    width, height = (side and _round_up(side, card.size_multiple) for side in (request.width, request.height))
    seed = request.seed or 0
    if card.motion is None:
        whole = Window(request.prompt, frames=1, overlap=0, fresh=range(1), played=range(1), opens_scene=True, passes=1)
        return Plan(width, height, [whole], request.n, seed, Fraction(1))
    windows = _chain(request, card.motion)
    stride = _stride(request, card.motion)
    return Plan(width, height, windows, request.n, seed, stride, opening_input(request, card.motion))


def _chain(request: JobRequest, motion: Motion) -> list[Window]:
    history = motion.continuation.history if motion.continuation else 0
    prompts = [scene.prompt for scene in request.scenes] if request.scenes else [request.prompt]
    stride = _stride(request, motion)
    played = frame_counts(request, motion).played
    windows: list[Window] = []
    start = 0
    for prompt, end in zip(prompts, scene_ends(request, motion), strict=True):
        scene_start = start
        while start < end:
            overlap = history if start or opening_input(request, motion) == "video" else 0
            frames = call_frames(overlap + end - start, motion)
            stop = min(end, start + frames - overlap)
            window = Window(
                prompt=prompt,
                frames=frames,
                overlap=overlap,
                fresh=range(start, stop),
                played=range(math.ceil(start / stride), min(played, math.ceil(stop / stride))),
                opens_scene=start == scene_start,
                passes=1 + max(0, math.ceil((frames - motion.window) / max(1, motion.window - history))),
            )
            windows.append(window)
            start = stop
    return windows
