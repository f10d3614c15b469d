"""Reads a mask, as editors save it, into white where to repaint and black where to keep."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import cast

import numpy as np
from PIL import Image, ImageOps, ImageStat

from farm.spec.sizes import Size

HALF = 128
FLAT_SPREAD = 12
"""The most that one colour's values vary, as a standard deviation, after lossy compression."""
WHITE = 224
MOST_EDGE_FOR_WHITE = 2 / 3
MOST_EDGE_FOR_COLOUR = 1 / 3
"""A layer of one colour that covers more of the picture's edge is a sheet with a hole, not strokes."""


class Marking(Enum):
    """How a mask shows where to repaint."""

    BRIGHTNESS = auto()
    HOLE = auto()
    """It was erased from a picture, or from a sheet of one colour."""
    STROKES = auto()
    """It was painted on a transparent layer."""


def marking_of(frames: Iterable[Image.Image]) -> Marking:
    """Judge a whole clip by its first frame that tells: a hole or a stroke may come and go."""
    marking = Marking.BRIGHTNESS
    for frame in frames:
        if not frame.has_transparency_data:
            break
        alpha = frame.getchannel("A")
        least_opaque, most_opaque = _extremes(alpha)
        if least_opaque >= HALF:
            continue
        if least_opaque < most_opaque:
            return Marking.STROKES if _is_painted(frame, alpha) else Marking.HOLE
        marking = Marking.HOLE
    return marking


def as_mask(picture: Image.Image, marking: Marking, size: Size) -> Image.Image:
    if marking is Marking.BRIGHTNESS or not picture.has_transparency_data:
        grey = picture.convert("L")
    elif marking is Marking.HOLE:
        grey = ImageOps.invert(picture.getchannel("A"))
    else:
        grey = _at_full_strength(picture.getchannel("A"))
    # A sharper filter would ring at the edges.
    return ImageOps.fit(grey, size, Image.Resampling.BILINEAR).convert("RGB")


def _is_painted(picture: Image.Image, alpha: Image.Image) -> bool:
    """Whether all that shows is one bright colour, with transparency around it."""
    shown = _at_full_strength(alpha).point(lambda value: 255 if value >= HALF else 0)
    statistics = ImageStat.Stat(picture, shown)
    colour = statistics.mean[:-1]
    if max(statistics.stddev[:-1]) > FLAT_SPREAD or max(colour) < HALF:
        return False
    covered = np.asarray(shown)
    edge = np.concatenate([covered[0], covered[-1], covered[:, 0], covered[:, -1]])
    most_edge = MOST_EDGE_FOR_WHITE if min(colour) >= WHITE else MOST_EDGE_FOR_COLOUR
    return bool(np.count_nonzero(edge) <= most_edge * len(edge))


def _at_full_strength(alpha: Image.Image) -> Image.Image:
    """Scale up a translucent brush, which pipelines would round to nothing."""
    _, most_opaque = _extremes(alpha)
    return alpha.point(lambda value: min(255, round(value * 255 / max(1, most_opaque))))


def _extremes(channel: Image.Image) -> tuple[int, int]:
    return cast(tuple[int, int], channel.getextrema())
