"""Adds a small change to 16-bit values without losing it.

Rounding to the nearest value undoes every change of under half a step, which in bfloat16 is 0.2 to 0.4%.
So a LoRA that moves weights by 0.1% would keep only half of its strength.
"""

import torch
from torch import Tensor

DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
"""How many of float32's low bits each lacks."""
HASH_FACTOR = 0x2C1B3C6D
STRENGTH_TOLERANCE = 0.005


def round_fairly(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round float32 values up or down, with the odds that keep their mean.

    The draw is a hash of the value itself, so it is the same on every device, in every batch and on every run.
    """
    if dtype not in DROPPED_BITS:
        return values.to(dtype)
    dropped = 2 ** DROPPED_BITS[dtype] - 1
    bits = values.view(torch.int32)
    draw = ((bits * HASH_FACTOR) >> 16) & dropped
    rounded = ((bits + draw) & ~dropped).view(torch.float32)
    return torch.where(values.isnan(), values, rounded).to(dtype)  # a NaN's bits could carry over into a zero


def add_keeping_strength(weight: Tensor, change: Tensor) -> Tensor:
    """A weight plus a float32 change. It is rounded to the nearest, which adds less noise, if that loses nothing."""
    total = weight + change
    if weight.dtype not in DROPPED_BITS:
        return total
    nearest = total.to(weight.dtype)
    change = change.flatten()
    lost = torch.dot((total - nearest).flatten(), change)
    if lost.abs() <= STRENGTH_TOLERANCE * torch.dot(change, change):
        return nearest
    return round_fairly(total, weight.dtype)
