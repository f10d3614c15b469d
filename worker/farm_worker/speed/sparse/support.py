"""Whether sparse attention can run on a GPU: which ones it is made for, and a trial of its kernels."""

from functools import cache
from importlib.util import find_spec

import torch

from farm_worker.calls.device import nvidia_capability
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.sparse import check
from farm_worker.speed.sparse.checked import blocks_of
from farm_worker.speed.sparse.heads import Heads
from farm_worker.speed.sparse.layout import Grid, layout_of
from farm_worker.speed.sparse.reference import ReferenceBlocks

TOLERANCE = 0.05
"""Relative L2 against the reference. Weights in FP8 account for 0.03, and one wrong block for over 0.2."""
TRIAL_GRID = Grid(3, 16, 20)
TRIAL_TEXT_TOKENS = 40


def runs_on(device: torch.device) -> bool:
    return nvidia_capability(device) >= (8, 0) and find_spec("triton") is not None


@cache
def try_kernels(device: torch.device, dtype: torch.dtype, channels: int) -> None:
    """Compare the kernels with the reference before their first use, and raise if they differ.

    The check on each head couldn't tell, since its exact rows come from the same kernels.
    """
    error = distance_from_reference(trial_heads(device, dtype, channels), TRIAL_GRID)
    if not error < TOLERANCE:
        raise RuntimeError(f"Its kernels' result is {error:.0%} off on this GPU.")


def trial_heads(device: torch.device, dtype: torch.dtype, channels: int) -> Heads:
    """Two rows of two random heads. The second row's prompt is padded."""
    tokens = TRIAL_GRID.tokens + TRIAL_TEXT_TOKENS
    values = torch.randn(3, 2, tokens, 2, channels, generator=torch.Generator().manual_seed(0))
    query, key, value = values.to(device, dtype)
    ones = torch.ones(2, 2, device=device)
    key_counts = torch.tensor([tokens, tokens - TRIAL_TEXT_TOKENS // 2], dtype=torch.int32, device=device)
    return Heads(
        query,
        key,
        value,
        ones * channels**-0.5,
        ones / 2,
        key_counts,
        mean_value=value[:, :1].float().contiguous() / 50,
    )


def distance_from_reference(heads: Heads, grid: Grid) -> float:
    """The worst relative L2 of the kernels' results."""
    device = heads.query.device
    layout = layout_of(grid, heads.query.shape[1], device)
    levels = torch.tensor([2, 5, layout.pooled_blocks], dtype=torch.int32, device=device)
    counts = levels[torch.arange(heads.score_scale.numel(), device=device) % len(levels)].view_as(heads.score_scale)
    found = blocks_of(heads, layout)
    wanted = ReferenceBlocks(heads, layout)
    slots = check.sampled_slots(found)
    distances = [
        relative_l2(found.query_deviations(), wanted.query_deviations()),
        *map(relative_l2, found.sample(slots, levels), wanted.sample(slots, levels)),
        relative_l2(found.attend(counts), wanted.attend(counts)),
    ]
    return float(torch.tensor(distances).max())  # Python's `max` would pass over a NaN
