"""The size of a job that starts from a picture and names no size: that picture's shape, at the model's area."""

import math

from farm.spec import limits
from farm.spec.card import Card
from farm.spec.request import JobRequest

Size = tuple[int, int]
"""A width and a height."""
SHAPING_INPUTS = (
    "image",
    "scenes.0.image",
    "video",
    "control_image",
    "control_video",
    "conditioning_frames",
    "last_image",
)
"""Those that fill the output's frame, as a reference picture does not. The first that a job has counts."""


def usual_size(card: Card) -> Size | None:
    """What a model draws by default, unless it leaves that to its pipeline."""
    width = card.parameters.get("width")
    height = card.parameters.get("height")
    if width and height and width.default and height.default:
        return width.default, height.default
    return card.sizes[0] if card.sizes else None


def shaping_input(request: JobRequest, card: Card) -> str | None:
    """The input whose shape the job takes, if any. The request is as it was asked for, not resolved."""
    if request.width or request.height or usual_size(card) is None:
        return None
    if card.sizes and len(card.sizes) == 1:
        return None
    sources = request.sources
    return next((name for name in SHAPING_INPUTS if name in sources), None)


def shaped_like(picture: Size, request: JobRequest, card: Card) -> JobRequest:
    """Give a resolved request the picture's shape, in place of its default size and at that size's area."""
    assert request.width and request.height
    area = request.width * request.height
    if card.sizes:
        candidates = sorted(card.sizes, key=lambda size: abs(math.prod(size) - area))
    else:
        multiple = math.lcm(card.size_multiple, 2 if card.motion else 1)  # H.264 needs even sides
        candidates = _sizes_of_area(picture, area, multiple)
    width, height = min(candidates, key=lambda size: _mismatch(size, picture))
    return request.model_copy(update={"width": width, "height": height})


def _sizes_of_area(picture: Size, area: int, multiple: int) -> list[Size]:
    """Round one side down, and give the other the rest of the area, as Wan2.2's `best_output_size` does."""

    def round_down(side: float) -> int:
        longest = min(limits.SIDE, area // multiple)
        return max(1, int(min(side, longest) // multiple)) * multiple

    def fills_area(width: int, height: int) -> bool:
        is_rounded = round_down(width) == width and round_down(height) == height
        return is_rounded and (round_down(area / width) == height or round_down(area / height) == width)

    if fills_area(*picture) and math.prod(picture) <= area:  # an earlier job's output keeps its size
        return [picture]
    aspect = picture[0] / picture[1]
    width = round_down(math.sqrt(area * aspect))
    height = round_down(math.sqrt(area / aspect))
    return [(round_down(area / height), height), (width, round_down(area / width))]


def _mismatch(size: Size, picture: Size) -> float:
    """How far two aspect ratios are apart: 1 if they are equal, and otherwise more."""
    ratio = (size[0] * picture[1]) / (size[1] * picture[0])
    return max(ratio, 1 / ratio)
