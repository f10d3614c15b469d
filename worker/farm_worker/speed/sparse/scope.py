"""Says which denoiser calls may use sparse attention, and tells the operator inside them what it can't see."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from farm_worker.calls.approximation import AttentionTally
from farm_worker.calls.call import Call
from farm_worker.speed.sparse.layout import Grid

FROM_TOKENS = 12288
"""With fewer, attention is too small a part of a call."""
DENSE_SHARE_OF_STEPS = 1 / 5
"""The first steps lay the picture out, and their attention is the least sparse."""
MOST_SKIPPED_CHECKS = 4


class SparseAttentionFailed(Exception):
    """Raised from whatever the sparse path raised, so that no other speed-up is blamed for it."""


@dataclass
class Scope:
    """One denoiser call. Nothing in it outlives the call."""

    grid: Grid
    tally: AttentionTally = field(default_factory=AttentionTally)
    _fruitless_checks: int = 0
    """How many checks in a row have left every head dense."""
    _checks_to_skip: int = 0

    def record(self, errors: list[float], densities: list[float]) -> None:
        """Count what a check found of each head."""
        self.tally.error.add(sum(errors), len(errors))
        self.tally.density.add(sum(densities), len(densities))
        if min(densities) < 1:
            self._fruitless_checks = 0
            return
        self._checks_to_skip = min(2 * self._fruitless_checks, MOST_SKIPPED_CHECKS)
        self._fruitless_checks += 1

    def skips_check(self, heads: int) -> bool:
        """Whether the next attention runs dense without a check, as some do once two checks in a row gained nothing."""
        if not self._checks_to_skip:
            return False
        self._checks_to_skip -= 1
        self.tally.error.add(0, heads)
        self.tally.density.add(heads, heads)
        return True


current: ContextVar[Scope | None] = ContextVar("sparse_scope", default=None)


@contextmanager
def sparse_over(grid: Grid) -> Iterator[AttentionTally]:
    """Let attention over a grid be sparse, and count what its checks find. Outside this, attention is dense."""
    scope = Scope(grid)
    token = current.set(scope)
    try:
        yield scope.tally
    finally:
        current.reset(token)


def has_patches(denoiser: Any) -> bool:
    """Whether it is a transformer over patches. A UNet's attention has another grid at each depth."""
    return bool(getattr(denoiser, "config", {}).get("patch_size"))


def grid_of(call: Call, denoiser: Any) -> Grid | None:
    """The grid of a call's tokens, or None if the call must stay dense."""
    position = call.position
    if not position.steps or position.step < DENSE_SHARE_OF_STEPS * position.steps:
        return None
    return long_grid_of(call, denoiser)


def long_grid_of(call: Call, denoiser: Any) -> Grid | None:
    """The grid of a call's tokens, if they are enough for sparse attention at some step."""
    if not (call.shapes and has_patches(denoiser)):
        return None
    is_packed = len(call.shapes[0]) == 3
    grid = _packed_grid(call) if is_packed else _patched_grid(call, denoiser.config)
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
    patch = config["patch_size"]
    sides = list(call.shapes[0][1:])
    if len(sides) not in (3, 4):
        return None
    channels = config.get("in_channels")
    sides.remove(channels if channels in sides else sides[0])
    if isinstance(patch, int):
        patch = [config.get("patch_size_t") or 1, patch, patch]
    frames, height, width = [1, *sides][-3:]
    patch_frames, patch_height, patch_width = [1, 1, *patch][-3:]
    return Grid(frames // patch_frames, height // patch_height, width // patch_width)
