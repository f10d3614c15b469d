"""Takes frames, sound or latents out of what a pipeline returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from farm.spec.card import Card
from farm.spec.errors import RenderFailed
from farm_worker.runners.runner import Output

FILTER_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")
Result = Mapping[str, Any]


def output_of(result: Result, card: Card, sample_rate: int | None) -> Output:
    if card.sound:
        return Output(sound=_sound_of(result), sample_rate=card.sound.sample_rate)
    has_soundtrack = bool(card.motion and sample_rate) and result.get("audio") is not None
    return Output(
        frames=_frames_of(result),
        sound=_sound_of(result) if has_soundtrack else None,
        sample_rate=sample_rate or 0,
        filtered=any(any(result.get(flag) or []) for flag in FILTER_FLAGS),
    )


def latents_of(result: Result) -> Output:
    latents = _first_field(result, "frames", "videos", "images", "audios", "video", "latents")
    if not isinstance(latents, torch.Tensor):
        raise RenderFailed("The pipeline can't return its latents.", code="unsupported_output")
    return Output(latents=latents)


def _first_field(result: Result, *names: str) -> Any:
    """A modular pipeline returns its inputs too, so the names of outputs must come first."""
    for name in names:
        if result.get(name) is not None:
            return result[name]
    raise RenderFailed(f"The pipeline returned none of: {', '.join(names)}.", code="unsupported_output")


def _sound_of(result: Result) -> torch.Tensor:
    samples = torch.as_tensor(_first_field(result, "audios", "audio")[0])
    sound: torch.Tensor = torch.atleast_2d(samples).float()
    return sound


def _frames_of(result: Result) -> torch.Tensor:
    frames = _first_field(result, "frames", "videos", "images", "video")[0]
    if not isinstance(frames, torch.Tensor):  # some ignore output_type="pt"
        frames = torch.from_numpy(np.asarray(frames)).movedim(-1, -3)
        if frames.dtype == torch.uint8:
            frames = frames / 255
    frames = frames.float().reshape(-1, *frames.shape[-3:])
    return frames[:, :3] if frames.shape[1] >= 3 else frames.repeat(1, 3, 1, 1)
