"""Says which denoiser calls may use sparse attention, and tells the operator inside them what it can't see."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from farm_worker.calls.approximation import AttentionTally
from farm_worker.calls.call import Call
from farm_worker.speed.sparse.layout import Grid

FROM_TOKENS = 12288
"""With fewer, attention is too small a part of a call."""
DENSE_SHARE_OF_STEPS = 1 / 5
"""The first steps lay the picture out, and their attention is the least sparse."""


class SparseAttentionFailed(Exception):
    """Raised from whatever the sparse path raised, so that no other speed-up is blamed for it."""


class Scope(NamedTuple):
    grid: Grid
    tally: AttentionTally


current: ContextVar[Scope | None] = ContextVar("sparse_scope", default=None)


@contextmanager
def sparse_over(grid: Grid) -> Iterator[AttentionTally]:
    """Let attention over a grid be sparse, and count what its checks find. Outside this, attention is dense."""
    tally = AttentionTally()
    token = current.set(Scope(grid, tally))
    try:
        yield tally
    finally:
        current.reset(token)


def grid_of(call: Call, denoiser: Any) -> Grid | None:
    """The grid of a call's tokens, or None if the call must stay dense."""
    position = call.position
    if not position.steps or position.step < DENSE_SHARE_OF_STEPS * position.steps or not call.shapes:
        return None
    is_packed = len(call.shapes[0]) == 3
    grid = _packed_grid(call) if is_packed else _patched_grid(call, getattr(denoiser, "config", {}))
    return grid if grid and grid.tokens >= FROM_TOKENS else None


def _packed_grid(call: Call) -> Grid:
    """For latents that come as rows by tokens by channels. With no sides given, blocks are runs of tokens."""
    tokens = call.shapes[0][1]
    sides: list[Any] = [call.kwargs.get(name) for name in ("num_frames", "height", "width")]
    if all(isinstance(side, int) for side in sides) and Grid(*sides).tokens == tokens:
        return Grid(*sides)
    return Grid(1, 1, tokens)


def _patched_grid(call: Call, config: Any) -> Grid | None:
    """For latents that the denoiser cuts into patches. Models differ in where they have the channels."""
    patch = config.get("patch_size")
    sides = list(call.shapes[0][1:])
    if not patch or len(sides) not in (3, 4):
        return None
    channels = config.get("in_channels")
    sides.remove(channels if channels in sides else sides[0])
    if isinstance(patch, int):
        patch = [config.get("patch_size_t") or 1, patch, patch]
    frames, height, width = [1, *sides][-3:]
    patch_frames, patch_height, patch_width = [1, 1, *patch][-3:]
    return Grid(frames // patch_frames, height // patch_height, width // patch_width)
