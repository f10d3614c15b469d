"""Keeps colour and exposure from wandering as windows are chained.

A picture's levels are its dark, middle and bright quantiles in each channel. Unlike a mean, they hardly move when
things only move about or change in size.
"""

import torch

QUANTILES = (0.02, 0.5, 0.98)
DRIFT = 0.06
"""Levels that move less than this in one window are drifting.

A larger move is taken to be meant.
"""
RIDGE = 1e-3
"""Keeps the gain near 1 in a channel that has no contrast to measure it by."""


def levels(frames: torch.Tensor) -> torch.Tensor:
    """Channels by quantiles."""
    stride = max(1, min(frames.shape[-2:]) // 128)
    values = frames[:, :, ::stride, ::stride].transpose(0, 1).flatten(1)
    return values.quantile(values.new_tensor(QUANTILES), dim=1).T


def _correct(frames: torch.Tensor, found: torch.Tensor, wanted: torch.Tensor, strength: torch.Tensor) -> None:
    """Apply the gain and offset, for each channel, that best take one set of levels to the other."""
    centred = found - found.mean(1, keepdim=True)
    change = wanted - found
    gain = (centred * change).sum(1) / ((centred**2).sum(1) + RIDGE)
    offset = change.mean(1) - gain * found.mean(1)
    frames.mul_(1 + torch.outer(strength, gain)[..., None, None])
    frames.add_(torch.outer(strength, offset)[..., None, None])


def steady(frames: torch.Tensor, overlap: int, given: torch.Tensor | None, anchor: torch.Tensor | None) -> torch.Tensor:
    """Correct a window in place, and return the levels that the next one should keep to.

    `given` is the last frame before the window, which the model redrew as frame `overlap - 1`. Any difference
    between the two is error. Without an `anchor`, the window is free to change its look.
    """
    fresh = frames[overlap:]
    if given is not None:
        _correct(fresh, levels(frames[overlap - 1 : overlap]), levels(given), fresh.new_ones(len(fresh)))
    ending = levels(fresh[-4:])
    if anchor is None or (ending - anchor).abs().max() > DRIFT:
        return ending
    # From nothing at the seam to all at the end, as drift builds up.
    _correct(fresh, ending, anchor, torch.linspace(0, 1, len(fresh) + 1, device=fresh.device)[1:])
    return anchor
