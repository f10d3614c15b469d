"""Turns a resolved request into windows: the pipeline calls to make, and which frames of each to keep."""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from farm.spec import source_cuts
from farm.spec.card import Card, Motion
from farm.spec.filters import card_for
from farm.spec.frames import frame_counts, frame_rate, opening_input, running_inputs, scene_ends, source_rate, stride_of
from farm.spec.request import JobRequest, output_seed, rejoin_name
from farm.spec.shots import Shot, count_shots, ending_of, shots_of

MOST_PARTS = 64
"""Each has a row, and an attempt in the job's record. With more shots than this, a part has several."""
MOST_FADED_FRAMES = 8
FILTER_WINDOW_SECONDS = 4
FILTER_WINDOW_PIXELS = 2**26
"""In all of a window's frames, each of which the engine holds in 12 bytes."""


@dataclass(frozen=True)
class Window:
    prompt: str | None
    frames: int
    """How many the pipeline renders."""
    overlap: int
    """How many of the first only repeat the frames before, and are dropped."""
    fresh: range
    """The place of the frames kept, counted at the model's rate from the start of its shot."""
    played: range
    """The frames of the output that show them."""
    opens_scene: bool
    passes: int
    """How many times the pipeline runs through its steps: more than once, if it makes long video by itself."""
    seed: int
    """The job's, or that of the last scene in its shot that had its own."""
    seed_uses: int = 0
    """How many windows of its shot have drawn on that seed before."""
    negative_prompt: str | None = None
    """Its scene's own."""
    opening: str | None = None
    """Which of the job's inputs it goes on from, in place of the window before."""
    inputs: Mapping[str, str] = field(default_factory=dict)
    """For each other input that the model is given, which of the job's `sources` it is."""
    shot_start: int = 0
    """The frame of the output at which its shot begins."""
    source: range | None = None
    """The frames that it is given of each of the plan's `excerpted` inputs."""
    ahead: int = 0
    """How many frames after those kept are rendered too, for the next window to fade in from."""
    phase: Fraction = Fraction(0)
    """Where among its `source` frames a filter's first frame lies."""
    after_cut: bool = False
    """Whether the picture changes to another shot at its first frame."""
    rejoins: str | None = None
    """The input with the frames at which it rejoins the reused job. The next window has that as its `opening`."""

    @property
    def opens_shot(self) -> bool:
        """Whether it needs nothing of the window before."""
        return self.fresh.start == 0 or self.after_cut or self.opening is not None


@dataclass(frozen=True)
class Plan:
    """A job renders these windows once for each output. A window's `number` counts them all, output after output.

    A shot is a run of windows of which each goes on from the one before. No shot depends on another.
    """

    width: int | None
    height: int | None
    windows: list[Window]
    outputs: int
    stride: Fraction
    """Rendered frames for each played one."""
    opening: str | None = None
    """Which of the request's own inputs the first window goes on from."""
    excerpted: tuple[str, ...] = ()
    """The inputs that are decoded a window at a time."""
    source_fps: float = 1
    """The rate at which those are read."""
    knows_cuts: bool = True
    """False if it follows a video whose cuts nobody has named."""

    @property
    def cuts(self) -> list[int] | None:
        """The frames of an output that are the first after a cut, if that is known."""
        if not self.knows_cuts:
            return None
        return sorted({window.played.start for window in self.windows if window.after_cut})

    @property
    def total_windows(self) -> int:
        return self.outputs * len(self.windows)

    @cached_property
    def cross_fades(self) -> bool:
        """Whether windows fade into each other. Each is then rendered with nothing of the one before."""
        return any(window.ahead for window in self.windows)

    @cached_property
    def shots(self) -> list[range]:
        """The numbers of each shot's windows, in every output."""
        starts = [number for number in range(self.total_windows) if self.window(number).opens_shot]
        return [range(start, stop) for start, stop in pairwise([*starts, self.total_windows])]

    def window(self, number: int) -> Window:
        return self.windows[number % len(self.windows)]

    def part(self, part: int, parts: int) -> range:
        """The windows of one of so many parts, each of about as many whole shots.

        A plan that cross-fades may have more parts than shots. They then have about as many windows.
        """
        if parts > len(self.shots):
            return range(part * self.total_windows // parts, (part + 1) * self.total_windows // parts)
        first = part * len(self.shots) // parts
        last = (part + 1) * len(self.shots) // parts - 1
        return range(self.shots[first].start, self.shots[last].stop)

    def part_with(self, number: int, parts: int) -> int:
        return next(part for part in range(parts) if number in self.part(part, parts))

    def shot_with(self, number: int) -> range:
        return self.shots[bisect_right(self.shots, number, key=lambda shot: shot.start) - 1]

    def shots_in(self, part: range) -> list[range]:
        """As much of each as the part has."""
        overlaps = (range(max(shot.start, part.start), min(shot.stop, part.stop)) for shot in self.shots)
        return [overlap for overlap in overlaps if overlap]

    def lead_in(self, part: range, finished: Container[int]) -> int | None:
        """Another part's window that this one must render too, for the frames that it fades in from."""
        if part.start in finished or self.window(part.start).opens_shot:
            return None
        return part.start - 1

    def passes(self, numbers: Iterable[int]) -> int:
        """How much work some windows are."""
        return sum(self.window(number).passes for number in numbers)

    def sources_of(self, numbers: Iterable[int]) -> set[str]:
        """Which of the job's `sources` some windows need."""
        windows = [self.window(number) for number in numbers]
        return {name for window in windows for name in (window.opening, *window.inputs.values()) if name}

    def seed_of(self, number: int) -> int:
        window = self.window(number)
        seed = output_seed(window.seed, number // len(self.windows))
        if not window.seed_uses:
            return seed
        return int.from_bytes(hashlib.sha256(f"{seed}/{window.seed_uses}".encode()).digest()[:7])

    def picks(self, window: Window) -> list[int]:
        """For each played frame, which of the window's fresh frames it shows."""
        in_shot = (frame - window.shot_start for frame in window.played)
        return [math.floor(frame * self.stride) - window.fresh.start for frame in in_shot]


class _Call(NamedTuple):
    """The fields of a `Window` that follow from the model's limits."""

    frames: int
    overlap: int
    fresh: range
    ahead: int
    passes: int


def count_parts(request: JobRequest) -> int:
    """How many parts of a job may render at once, each on a GPU of its own."""
    return min(request.n * count_shots(request), request.gpus or MOST_PARTS, MOST_PARTS)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def call_frames(wanted: int, motion: Motion) -> int:
    """The length of a call that yields as many of the wanted frames as one call can."""
    makes_any_length = motion.continuation is not None and motion.continuation.style == "native"
    if not makes_any_length:
        wanted = min(wanted, motion.window)
    needed = max(wanted, motion.min_frames)
    return _round_up(needed - 1, motion.frame_step) + 1


def make_plan(request: JobRequest, card: Card) -> Plan:
    if card.filter:
        return _filter_plan(request, card)
    width = _round_up(request.width, card.size_multiple) if request.width else None
    height = _round_up(request.height, card.size_multiple) if request.height else None
    if card.motion is None:
        return Plan(width, height, [_only_window(request)], request.n, Fraction(1))
    windows: list[Window] = []
    for shot in shots_of(request):
        shot_start = windows[-1].played.stop if windows else 0
        windows += _windows_of_shot(request, shot, card.motion, shot_start)
    stride = stride_of(request, card.motion)
    plan = Plan(width, height, windows, request.n, stride, opening_input(request, card.motion))
    running = running_inputs(request, card.motion)
    if not running:
        return plan
    plan = replace(plan, knows_cuts=request.source_cuts is not None)
    if len(windows) == 1:
        return plan
    cuts = [window.fresh.start for window in windows if window.after_cut]
    windows = [_with_source(window, cuts) for window in windows]
    return replace(plan, windows=windows, excerpted=running, source_fps=card.motion.fps)


def _with_source(window: Window, cuts: Sequence[int]) -> Window:
    """Give a window its stretch of the source. One that would reach past a cut gets less, and holds the last frame."""
    first = window.fresh.start - window.overlap
    next_cut = bisect_right(cuts, window.fresh.start)
    stop = min([first + window.frames, *cuts[next_cut : next_cut + 1]])
    return replace(window, source=range(first, stop))


def _filter_plan(request: JobRequest, card: Card) -> Plan:
    """Plan a filter's job. No window of it depends on another, so each is a shot of its own."""
    name = "video" if card_for(request, card).motion else "image"
    fps = request.fps or 1
    stride = frame_rate(source_rate(request)) / frame_rate(fps)
    source_fps = float(frame_rate(source_rate(request)))
    pixels = (request.width or 1) * (request.height or 1)
    length = min(round(FILTER_WINDOW_SECONDS * fps), FILTER_WINDOW_PIXELS // pixels)
    frames = request.num_frames or 1
    cuts = source_cuts.cut_frames(request.source_cuts, source_fps, math.floor((frames - 1) * stride) + 1)
    template = replace(_only_window(request), inputs={name: name}, seed=0)
    windows = [
        replace(
            template,
            frames=len(stretch.played),
            fresh=range(len(stretch.played)),
            played=stretch.played,
            shot_start=stretch.played.start,
            source=stretch.source,
            phase=stretch.played.start * stride - stretch.source.start,
            after_cut=stretch.after_cut,
        )
        for stretch in source_cuts.stretches(frames, stride, cuts, longest=length)
    ]
    plan = Plan(request.width, request.height, windows, outputs=1, stride=Fraction(1))
    return replace(plan, excerpted=(name,), source_fps=source_fps, knows_cuts=request.source_cuts is not None)


def _only_window(request: JobRequest) -> Window:
    """The one window of a job that makes a picture, or sound."""
    return Window(
        prompt=request.prompt,
        frames=1,
        overlap=0,
        fresh=range(1),
        played=range(1),
        opens_scene=True,
        passes=1,
        seed=request.seed or 0,
        inputs={name: name for name in request.inputs},
    )


def _calls(request: JobRequest, motion: Motion, scene: range, cuts: Sequence[int]) -> Iterator[_Call]:
    """The pipeline calls that render a scene's frames. `cuts` are those of the video that its shot redraws."""
    history = motion.continuation.history if motion.continuation else 0
    fades = bool(running_inputs(request, motion)) and motion.continuation is None
    faded = min(MOST_FADED_FRAMES, motion.window // 4) if fades else 0
    rendered = frame_counts(request, motion).rendered
    extends_a_video = opening_input(request, motion) == "video"
    start = scene.start
    while start < scene.stop:
        starts_afresh = start in cuts or (start == 0 and not extends_a_video)
        overlap = 0 if starts_afresh else history
        next_cut = next((cut for cut in cuts if cut > start), rendered)
        end = min(scene.stop, next_cut)
        is_last = end == next_cut and end - start <= motion.window
        ahead = 0 if is_last else faded
        frames = call_frames(overlap + end - start + ahead, motion)
        stop = min(end, start + frames - overlap - ahead)
        passes = 1 + max(0, math.ceil((frames - motion.window) / max(1, motion.window - history)))
        yield _Call(frames, overlap, range(start, stop), ahead, passes)
        start = stop


def _windows_of_shot(request: JobRequest, shot: Shot, motion: Motion, shot_start: int) -> list[Window]:
    """`shot_start` is the frame of the output at which the shot begins."""
    stride = stride_of(shot.request, motion)
    counts = frame_counts(shot.request, motion)
    opening = opening_input(shot.request, motion)
    inputs = {name: source for name, source in shot.names.items() if name != opening}
    cuts = source_cuts.cut_frames(request.source_cuts, motion.fps, counts.rendered)
    seed = request.seed or 0
    seed_uses = 0
    opening_name = shot.names[opening] if opening else None
    windows: list[Window] = []
    spans = pairwise([0, *scene_ends(shot.request, motion)])
    for index, (scene_start, scene_end) in zip(shot.scenes, spans, strict=True):
        scene = request.scenes[index] if request.scenes else None
        if scene and scene.seed is not None:
            seed = scene.seed
            seed_uses = 0
        ending = ending_of(request, index)
        for call in _calls(shot.request, motion, range(scene_start, scene_end), cuts):
            at_source_cut = call.fresh.start in cuts
            if at_source_cut:
                seed_uses = 0
            ends_scene = call.fresh.stop == scene_end
            is_cut_from_last_shot = shot_start > 0 and not windows
            final_input = {"last_image": ending} if ending and ends_scene else {}
            first_shown = math.ceil(call.fresh.start / stride)
            shown_until = min(counts.played, math.ceil(call.fresh.stop / stride))
            window = Window(
                **call._asdict(),
                prompt=scene.prompt if scene else request.prompt,
                played=range(shot_start + first_shown, shot_start + shown_until),
                opens_scene=call.fresh.start == scene_start or at_source_cut,
                seed=seed,
                seed_uses=seed_uses,
                negative_prompt=scene.negative_prompt if scene else None,
                opening=opening_name,
                inputs=inputs | final_input,
                shot_start=shot_start,
                after_cut=at_source_cut or is_cut_from_last_shot,
                rejoins=rejoin_name(index) if scene and scene.rejoin and ends_scene else None,
            )
            windows.append(window)
            opening_name = window.rejoins
            seed_uses += 1
    return windows
