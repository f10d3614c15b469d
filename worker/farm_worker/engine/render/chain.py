"""What passes from one window to the next, and how each style of pipeline takes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from farm.spec.card import Continuation
from farm.spec.plan import Window
from farm_worker.engine.render import colour
from farm_worker.engine.render.frames import Pixels, to_pixels


@dataclass(frozen=True)
class Carry:
    tail: Pixels
    """The last frames so far, uncropped and never through a lossy codec."""
    anchor: torch.Tensor | None = None

    def save(self, path: Path) -> None:
        np.savez(path, tail=self.tail, anchor=np.asarray(self.anchor))

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            return cls(saved["tail"], torch.from_numpy(saved["anchor"]))


def conditioning(carry: Carry, window: Window, continuation: Continuation | None) -> dict[str, Any]:
    """The arguments that start a window from the carried frames. Too short a history is held on its first frame."""
    pictures = [Image.fromarray(frame) for frame in carry.tail]
    pictures = pictures[:1] * (window.overlap - len(pictures)) + pictures
    style = continuation.style if continuation else "image"
    if style == "video":
        return {"video": [pictures]}
    if style == "masked_video":
        size, unknown = pictures[0].size, window.frames - len(pictures)
        mask = [Image.new("L", size, 0)] * len(pictures) + [Image.new("L", size, 255)] * unknown
        return {"video": pictures + [Image.new("RGB", size, (128, 128, 128))] * unknown, "mask": mask}
    return {"image": pictures[-1]}


def ending_on_last(frames: torch.Tensor, window: Window) -> torch.Tensor:
    """A length is rounded up to render. Trimming its end would cut off `last_image`, so the spare frames go evenly."""
    kept = torch.linspace(len(frames) - 1, window.overlap, len(window.fresh)).round().int().flip(0).tolist()
    return frames[[*range(window.overlap), *kept]]


def advance(frames: torch.Tensor, window: Window, carry: Carry | None, history: int) -> tuple[Pixels, Carry]:
    """The frames that a window adds, steadied, and what the next window needs."""
    frames = frames[: window.overlap + len(window.fresh)]
    given = anchor = None
    if carry and window.overlap:
        given = torch.from_numpy(carry.tail[-1:]).to(frames.device).permute(0, 3, 1, 2) / 255
        anchor = None if window.opens_scene or carry.anchor is None else carry.anchor.to(frames.device)
    anchor = colour.steady(frames, window.overlap, given, anchor)
    pixels = to_pixels(frames[window.overlap :])
    before = carry.tail if carry and window.overlap else pixels[:0]
    return pixels, Carry(np.concatenate([before, pixels[-history:]])[-history:], anchor.cpu())
