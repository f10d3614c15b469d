"""Groups the tokens of one attention into blocks of neighbours."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BLOCK = 64
"""Tokens in a block."""
MOST_TEXT = 1 / 8
"""As a share of the grid. With more tokens beside it, such as those of a second picture, attention stays dense."""


class Grid(NamedTuple):
    """A video's or a picture's size in tokens, which run along the width first."""

    frames: int
    height: int
    width: int

    @property
    def tokens(self) -> int:
        return math.prod(self)

    def explains(self, tokens: int) -> bool:
        """Whether an attention over that many tokens is over this grid, and perhaps a prompt."""
        return 0 <= tokens - self.tokens <= MOST_TEXT * self.tokens


@dataclass(frozen=True)
class Layout:
    """The pooled blocks come first. The exact ones after them attend to every key, and every query to them."""

    order: Tensor
    """The token in each slot, for a multiple of `BLOCK` blocks. An empty slot holds the number of tokens."""
    pooled_blocks: int
    exact_blocks: int
    last_pooled_token: int

    @property
    def pooled_slots(self) -> int:
        return self.pooled_blocks * BLOCK


@lru_cache(16)
def layout_of(grid: Grid, tokens: int, device: torch.device) -> Layout:
    """Some models put the prompt's tokens before the grid's and some after, so that many stay exact at both ends.

    A prompt in front shifts the grid, which leaves neighbours together everywhere but along one seam.
    """
    text_tokens = tokens - grid.tokens
    pooled_blocks = (grid.tokens - text_tokens) // BLOCK
    pooled_end = text_tokens + pooled_blocks * BLOCK
    pooled = _by_neighbourhood(np.arange(text_tokens, pooled_end), grid)
    exact = np.concatenate([np.arange(text_tokens), np.arange(pooled_end, tokens)])
    empty = np.full(-tokens % (BLOCK * BLOCK), tokens)
    return Layout(
        order=torch.from_numpy(np.concatenate([pooled, exact, empty])).to(device, torch.int32),
        pooled_blocks=pooled_blocks,
        exact_blocks=math.ceil(len(exact) / BLOCK),
        last_pooled_token=pooled_end - 1,
    )


def _by_neighbourhood(tokens: NDArray[np.intp], grid: Grid) -> NDArray[np.intp]:
    """Halve the tokens across their longest side, and so on down to blocks.

    Unlike tiles or Morton's order, this gives compact blocks whatever the grid's sides are.
    """
    if len(tokens) <= BLOCK:
        return tokens
    places = np.stack(np.unravel_index(tokens, grid))
    shortest_side_first = np.ptp(places, axis=1).argsort(kind="stable")
    halves = np.split(tokens[np.lexsort(places[shortest_side_first])], [len(tokens) // BLOCK // 2 * BLOCK])
    return np.concatenate([_by_neighbourhood(half, grid) for half in halves])
