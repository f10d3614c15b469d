"""What passes from one window to the next."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from farm.spec.plan import Window
from farm_worker.engine.render import colour
from farm_worker.engine.render.outputs import to_pixels
from farm_worker.runners.runner import Pixels


@dataclass(frozen=True)
class Carry:
    tail: Pixels
    """The last frames so far, uncropped and never through a lossy codec."""
    anchor: torch.Tensor | None = None
    """The colour levels that the next window should keep to."""
    holds_colour: bool = False
    """Whether the render began with its colours held. It ends as it began."""

    def save(self, path: Path) -> None:
        np.savez(path, tail=self.tail, anchor=np.asarray(self.anchor), holds_colour=self.holds_colour)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            holds_colour = saved.get("holds_colour", True)  # earlier releases always held them, and stored no flag
            return cls(saved["tail"], torch.from_numpy(saved["anchor"]), bool(holds_colour))


def ending_on_last(frames: torch.Tensor, window: Window) -> torch.Tensor:
    """Drop the spare frames of a length that was rounded up, evenly.

    Trimming the end would cut off `last_image`.
    """
    kept = torch.linspace(len(frames) - 1, window.overlap, len(window.fresh)).round().int().flip(0).tolist()
    return frames[[*range(window.overlap), *kept]]


def cross_fade(frames: torch.Tensor, window: Window, carry: Carry | None) -> tuple[Pixels, Carry]:
    """For a model that can't go on from frames: fade in from those that the last window rendered ahead."""
    kept = len(window.fresh)
    frames = frames[: kept + window.ahead]
    if carry:
        earlier = torch.from_numpy(carry.tail[:kept]).to(frames.device).permute(0, 3, 1, 2) / 255
        weights = torch.arange(1, len(earlier) + 1, device=frames.device) / (len(carry.tail) + 1)
        frames[: len(earlier)] = torch.lerp(earlier, frames[: len(earlier)].float(), weights[:, None, None, None])
    pixels = to_pixels(frames)
    return pixels[:kept], Carry(pixels[kept:], anchor=torch.empty(0))


def advance(
    frames: torch.Tensor,
    window: Window,
    carry: Carry | None,
    history: int,
    *,
    hold_colour: bool,
    ends_on_picture: bool = False,
) -> tuple[Pixels, Carry]:
    """The frames that a window adds, and what the next window needs.

    The seam's measured error is always removed. `hold_colour` also eases the window back to its scene's levels, as
    does a carry that was made so, unless the user's picture sets the look that it ends on.
    """
    holds_colour = hold_colour or (carry is not None and carry.holds_colour)
    frames = frames[: window.overlap + len(window.fresh)]
    if not window.overlap:
        carry = None
    given = None
    anchor = None
    if carry:
        given = torch.from_numpy(carry.tail[-1:]).to(frames.device).permute(0, 3, 1, 2) / 255
        if holds_colour and carry.anchor is not None and not (window.opens_scene or ends_on_picture):
            anchor = carry.anchor.to(frames.device)
    anchor = colour.steady(frames, window.overlap, given, anchor)
    pixels = to_pixels(frames[window.overlap :])
    earlier = carry.tail if carry else pixels[:0]
    tail = np.concatenate([earlier, pixels[-history:]])[-history:]
    return pixels, Carry(tail, anchor.cpu(), holds_colour)
