"""What a job takes from its source, where it doesn't say: its size, and for video to video its rate and length.

Only a worker reads files. So a job is queued with those fields open, and each attempt measures the source.
"""

from dataclasses import dataclass
from typing import Any

from farm.spec import limits, sizes
from farm.spec.card import Card, Filter
from farm.spec.filters import SOURCE_FPS, USUAL_FPS
from farm.spec.frames import frame_rate, running_inputs
from farm.spec.request import JobRequest
from farm.spec.resolve import needs_one_window, resolve
from farm.spec.sizes import Size
from farm.spec.values import refused


@dataclass(frozen=True)
class Measured:
    size: Size | None
    """Upright. None for latents that don't show their shape."""
    fps: float | None = None
    """None if the file states no rate."""
    seconds: float | None = None


def input_to_measure(asked: JobRequest, card: Card) -> str | None:
    """The input that the request's open fields come from, if it has any."""
    if card.filter or _takes_length(asked, card):
        return next(name for name in sizes.SHAPING_INPUTS if name in asked.inputs and name != "last_image")
    return sizes.shaping_input(asked, card)


def reading_rate(asked: JobRequest, card: Card) -> float:
    """The rate that a zip of frames is taken to have, unless it states one."""
    if card.filter and not card.filter.interpolates:
        return asked.fps or USUAL_FPS
    return _asked_source_fps(asked) or (card.motion.fps if card.motion else USUAL_FPS)


def resolve_open(asked: JobRequest, card: Card) -> JobRequest:
    """Resolve a request, but for the fields that its source will give."""
    resolved = resolve(asked, card)
    fields = []
    if card.filter:
        _check_source_fps(asked)
        fields = ["width", "height", "fps", "num_frames"]
    if sizes.shaping_input(asked, card):
        fields += ["width", "height"]
    if _takes_length(asked, card):
        fields += ["num_frames"]
    return resolved.model_copy(update={name: getattr(asked, name) for name in fields}) if fields else resolved


def resolve_by(source: Measured, asked: JobRequest, card: Card) -> JobRequest:
    """Resolve a request whose source has been measured. Doing so again changes nothing."""
    if card.filter:
        fields = _filtered_size(source, asked, card.filter) | _filtered_timing(source, asked, card.filter)
        return resolve(asked.model_copy(update=fields), card)
    if _takes_length(asked, card):
        asked = asked.model_copy(update={"seconds": _whole_length(source)})
    request = resolve(asked, card)
    if source.size and sizes.shaping_input(asked, card):
        return sizes.shaped_like(source.size, request, card)
    return request


def _takes_length(asked: JobRequest, card: Card) -> bool:
    """Whether a pipeline is to redraw the whole of a video."""
    if card.motion is None or asked.duration or asked.num_frames:
        return False
    return bool(running_inputs(asked, card.motion)) and not needs_one_window(asked, card.motion)


def _check_source_fps(asked: JobRequest) -> None:
    fps = asked.params.get(SOURCE_FPS)
    if fps is not None and not 1 <= fps <= limits.FPS:
        raise refused(f"params.{SOURCE_FPS}", f"Give from 1 to {limits.FPS}.")


def _asked_source_fps(asked: JobRequest) -> float | None:
    _check_source_fps(asked)
    return asked.params.get(SOURCE_FPS)


def _whole_length(source: Measured) -> float:
    assert source.seconds is not None
    if source.seconds > limits.SECONDS:
        raise refused("inputs.video", f"It is longer than the limit of {limits.SECONDS} seconds. Give `seconds`.")
    return round(source.seconds, 6)


def _filtered_size(source: Measured, asked: JobRequest, video_filter: Filter) -> dict[str, Any]:
    """A filter's width and height. One that isn't named follows the source's shape, and is even for a video codec."""
    assert source.size
    width, height = source.size
    scale: float = video_filter.scale
    if asked.width:
        scale = asked.width / width
    elif asked.height:
        scale = asked.height / height
    multiple = 2 if "video" in asked.inputs and asked.format != "frames" else 1

    def scaled(side: int) -> int:
        return max(1, round(side * scale) // multiple) * multiple

    return {"width": asked.width or scaled(width), "height": asked.height or scaled(height)}


def _filtered_timing(source: Measured, asked: JobRequest, video_filter: Filter) -> dict[str, Any]:
    """A filter's rate and length. By default they are its source's, but an interpolator doubles the rate."""
    if "video" not in asked.inputs:
        return {}
    own_fps = min(max(1, source.fps or USUAL_FPS), limits.FPS)
    fields: dict[str, Any] = {"seconds": None, "fps": asked.fps or own_fps}
    if video_filter.interpolates:
        source_fps = _asked_source_fps(asked) or own_fps
        fields["fps"] = asked.fps or min(2 * source_fps, limits.FPS)
        fields["params"] = asked.params | {SOURCE_FPS: source_fps}
    if not asked.num_frames:
        seconds = asked.seconds or _whole_length(source)
        fields["num_frames"] = max(1, round(seconds * frame_rate(fields["fps"])))
    return fields
