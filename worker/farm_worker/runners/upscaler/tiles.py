"""Upscales a frame tile by tile, so that the network's memory doesn't grow with the frame."""

from collections.abc import Callable
from itertools import product

from torch import Tensor

MARGIN = 32
"""The pixels around a tile that the network sees too. It is a multiple of the windows that transformers attend in."""


def in_tiles(upscale: Callable[[Tensor], Tensor], frame: Tensor, scale: int, side: int) -> Tensor:
    """`frame` is 1 by RGB by height by width. Each margin's result is cut away, so nothing is blended."""
    height, width = frame.shape[2:]
    if height * width <= (side + 2 * MARGIN) ** 2:
        return upscale(frame)
    result = frame.new_empty(1, 3, height * scale, width * scale)
    for top, left in product(range(0, height, side), range(0, width, side)):
        above = min(top, MARGIN)
        before = min(left, MARGIN)
        seen = frame[..., top - above : top + side + MARGIN, left - before : left + side + MARGIN]
        kept = upscale(seen)[..., _span(above, side, scale), _span(before, side, scale)]
        result[..., _span(top, side, scale), _span(left, side, scale)] = kept
    return result


def _span(start: int, length: int, scale: int) -> slice:
    return slice(start * scale, (start + length) * scale)
