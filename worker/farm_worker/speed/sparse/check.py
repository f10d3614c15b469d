"""Decides how many blocks each head gets, from a sample of its rows that is also computed exactly."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from farm_worker.speed.sparse.heads import DENSE, SAMPLES, Blocks, Heads, Sampled
from farm_worker.speed.sparse.layout import Layout

DENSITIES = (0.08, 0.15, 0.3, 0.5)
"""The shares of its blocks that a head may get. Above a half, the dense kernel is about as fast."""
BOUND = 0.1
"""How far a head's output may be from the exact one: relative L2."""
STANDARD_ERRORS = 2
"""The margin on an estimate. It is wide where a few rows hold most of the error, as worse ones may be unseen."""
OUTLIERS = 16
"""This many of the samples are the queries least like their blocks, for which the blocks are chosen worst.

In trained heads, one such row in a hundred can hold three quarters of the error, and an even sample misses them.
"""
OUTLIERS_SHARE = 0.01
"""The share of a head's rows that the outliers stand for."""
TINY = 1e-30


class Verdicts(NamedTuple):
    """Each is rows by heads."""

    counts: Tensor
    """The blocks to compute for each block of queries, or `DENSE`."""
    errors: Tensor
    """What the sample showed at that count."""


def check(blocks: Blocks, heads: Heads, layout: Layout) -> Verdicts:
    """Give each head the fewest blocks that keep it within `BOUND`. This never waits for the GPU."""
    counts = _counts(layout.pooled_blocks, heads.query.device)
    squared_errors, margins = _estimate(blocks.sample(sampled_slots(blocks), counts))
    passes = squared_errors + margins <= BOUND**2
    passes &= (heads.key_counts > layout.last_pooled_token)[:, None, None]  # padding can't be pooled
    any_passes, first = passes.max(-1)
    errors = squared_errors.gather(-1, first[..., None])[..., 0].sqrt()
    return Verdicts(torch.where(any_passes, counts[first], DENSE), torch.where(any_passes, errors, 0))


def sampled_slots(blocks: Blocks) -> Tensor:
    """Rows by heads by samples: the worst outlier in each of `OUTLIERS` runs of slots, then an even spread."""
    deviations = blocks.query_deviations()
    rows, heads, slots = deviations.shape
    run_starts, spread = _fixed_slots(slots, deviations.device)
    outliers = run_starts + deviations.unflatten(-1, (OUTLIERS, -1)).argmax(-1)
    return torch.cat([outliers, spread.expand(rows, heads, -1)], dim=-1)


def _estimate(sampled: Sampled) -> tuple[Tensor, Tensor]:
    """The squared relative error of each head at each count, and the margin on that."""
    by_row = sampled.errors / sampled.sizes[..., OUTLIERS:].mean(-1, keepdim=True).clamp_min(TINY)
    deviation, mean = torch.std_mean(by_row[..., OUTLIERS:], dim=-1)
    with_outliers = mean.lerp(by_row[..., :OUTLIERS].mean(-1), OUTLIERS_SHARE)
    return with_outliers, deviation * (STANDARD_ERRORS / math.sqrt(SAMPLES - OUTLIERS))


@lru_cache(16)
def _counts(blocks: int, device: torch.device) -> Tensor:
    """The number of blocks at each density, and then all of them, which is exact."""
    counts = [math.ceil(density * blocks) for density in DENSITIES]
    return torch.tensor([*counts, blocks], dtype=torch.int32, device=device)


@lru_cache(16)
def _fixed_slots(slots: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where the outliers' runs start, and the even spread. That is always the same, so that a call can be repeated."""
    count = SAMPLES - OUTLIERS
    within_run = torch.rand(count, generator=torch.Generator().manual_seed(0), device="cpu")
    spread = ((torch.arange(count, device="cpu") + within_run) * (slots / count)).long()
    return torch.arange(0, slots, slots // OUTLIERS, device=device), spread.to(device)
