"""Checks what a runner made, refuses what only looks like a result, and turns the rest into arrays."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from farm.spec.card import Motion
from farm.spec.errors import RenderFailed
from farm.spec.plan import Window
from farm_worker.runners.runner import Output, Pixels


@dataclass(frozen=True)
class Sound:
    samples: NDArray[np.float32]
    """Channels by time."""
    rate: int


def checked_latents(output: Output) -> torch.Tensor:
    return _finite(output.latents, "latents").cpu().contiguous()


def checked_sound(output: Output) -> Sound:
    return Sound(_finite(output.sound, "sound").cpu().numpy(), output.sample_rate)


def checked_frames(output: Output, count: int, width: int | None, height: int | None) -> torch.Tensor:
    if output.filtered:
        message = "The model's content filter blocked the result. Change the prompt or the seed."
        raise RenderFailed(message, code="content_filtered")
    frames = _finite(output.frames, "frames")
    made, _, made_height, made_width = frames.shape
    if made < count or made_width < (width or 0) or made_height < (height or 0):
        raise RenderFailed(
            f"The pipeline made {made} frames of {made_width}x{made_height}, short of {count} of {width}x{height}. "
            "Ask for another size, or set the model's size_multiple.",
            code="wrong_size",
        )
    return frames


def soundtrack(output: Output, window: Window, motion: Motion | None) -> Sound | None:
    """The stretch that goes with the frames kept. Silence makes up what the model left short."""
    if output.sound is None or motion is None:
        return None
    sound = checked_sound(output)
    start = round(window.overlap / motion.fps * sound.rate)
    stop = round((window.overlap + len(window.fresh)) / motion.fps * sound.rate)
    shortfall = max(0, stop - sound.samples.shape[1])
    return Sound(np.pad(sound.samples, [(0, 0), (0, shortfall)])[:, start:stop], sound.rate)


def to_pixels(frames: torch.Tensor) -> Pixels:
    """Round as diffusers does for PIL, but on the device, where it is several times as fast.

    It goes frame by frame, since a second copy of five seconds at 720p would take 1.3 GB.
    """
    channels_last = frames.permute(0, 2, 3, 1)
    pixels = torch.empty(channels_last.shape, dtype=torch.uint8, device=frames.device)
    for frame, rounded in zip(channels_last, pixels, strict=True):
        rounded.copy_(frame.mul(255).round_().clamp_(0, 255).byte())
    return pixels.cpu().numpy()


def crop(pixels: Pixels, width: int | None, height: int | None) -> Pixels:
    """The middle of each frame."""
    _, made_height, made_width, _ = pixels.shape
    height = height or made_height
    width = width or made_width
    top = (made_height - height) // 2
    left = (made_width - width) // 2
    return pixels[:, top : top + height, left : left + width]


def _finite(values: torch.Tensor | None, name: str) -> torch.Tensor:
    if values is None:
        raise RenderFailed(f"The model returned no {name}.", code="unsupported_output")
    if not values.sum(dtype=torch.float32).isfinite():
        message = "The model produced non-finite values (NaN). Lower the guidance, or give the model a wider dtype."
        raise RenderFailed(message, code="non_finite_output")
    return values
