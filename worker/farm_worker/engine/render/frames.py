"""Takes frames, sound or latents out of what a pipeline returns, and refuses those that only look like a result."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from farm.spec.card import Motion
from farm.spec.errors import RenderFailed
from farm.spec.plan import Window

Pixels = NDArray[np.uint8]
"""Frames by height by width by RGB."""
FILTER_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")


@dataclass(frozen=True)
class Sound:
    samples: NDArray[np.float32]
    """Channels by time."""
    rate: int


def _field(result: Any, *names: str) -> Any:
    """A modular pipeline returns its inputs too, so the names of outputs come first."""
    for name in names:
        if result.get(name) is not None:
            return result[name]
    raise RenderFailed(f"The pipeline returned none of: {', '.join(names)}.", code="unsupported_output")


def _require_finite(values: torch.Tensor) -> None:
    if not values.sum(dtype=torch.float32).isfinite():
        message = "The model produced non-finite values (NaN). Lower the guidance, or give the model a wider dtype."
        raise RenderFailed(message, code="non_finite_output")


def latents_of(result: Any) -> torch.Tensor:
    latents = _field(result, "frames", "videos", "images", "audios", "video", "latents")
    if not isinstance(latents, torch.Tensor):
        raise RenderFailed("The pipeline can't return its latents.", code="unsupported_output")
    _require_finite(latents)
    return latents.cpu().contiguous()


def sound_of(result: Any, rate: int) -> Sound:
    samples = torch.atleast_2d(torch.as_tensor(_field(result, "audios", "audio")[0])).float()
    _require_finite(samples)
    return Sound(samples.cpu().numpy(), rate)


def soundtrack(result: Any, window: Window, motion: Motion | None, rate: int | None) -> Sound | None:
    """The stretch that goes with the frames kept. Silence makes up what the model left short."""
    if not (rate and motion) or result.get("audio") is None:
        return None
    samples = sound_of(result, rate).samples
    start, stop = (round(frame / motion.fps * rate) for frame in (window.overlap, window.overlap + len(window.fresh)))
    return Sound(np.pad(samples, [(0, 0), (0, max(0, stop - samples.shape[1]))])[:, start:stop], rate)


def frames_of(result: Any) -> torch.Tensor:
    """Floats from 0 to 1, as frames by RGB by height by width, on the device where they were made."""
    frames = _field(result, "frames", "videos", "images", "video")[0]
    if not isinstance(frames, torch.Tensor):  # some ignore output_type="pt"
        frames = torch.from_numpy(np.asarray(frames)).movedim(-1, -3)
        frames = frames / 255 if frames.dtype == torch.uint8 else frames
    frames = frames.float().reshape(-1, *frames.shape[-3:])
    return frames[:, :3] if frames.shape[1] >= 3 else frames.repeat(1, 3, 1, 1)


def check(result: Any, frames: torch.Tensor, count: int, width: int | None, height: int | None) -> None:
    if any(any(result.get(flag) or []) for flag in FILTER_FLAGS):
        message = "The model's content filter blocked the result. Change the prompt or the seed."
        raise RenderFailed(message, code="content_filtered")
    _require_finite(frames)
    made, _, made_height, made_width = frames.shape
    if made < count or made_width < (width or 0) or made_height < (height or 0):
        raise RenderFailed(
            f"The pipeline made {made} frames of {made_width}x{made_height}, short of {count} of {width}x{height}. "
            "Ask for another size, or set the model's size_multiple.",
            code="wrong_size",
        )


def to_pixels(frames: torch.Tensor) -> Pixels:
    """Rounded as diffusers rounds for PIL, but on the device, where it is several times as fast."""
    return frames.mul(255).round_().clamp_(0, 255).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()


def crop(pixels: Pixels, width: int | None, height: int | None) -> Pixels:
    height, width = height or pixels.shape[1], width or pixels.shape[2]
    top, left = (pixels.shape[1] - height) // 2, (pixels.shape[2] - width) // 2
    return pixels[:, top : top + height, left : left + width]
