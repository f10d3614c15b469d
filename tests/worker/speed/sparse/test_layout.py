"""Every token gets one slot, blocks hold neighbours, and a prompt's tokens are never pooled."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from farm_worker.speed.sparse.layout import BLOCK, Grid, layout_of

CPU = torch.device("cpu")


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.builds(Grid, st.integers(1, 9), st.integers(16, 40), st.integers(16, 40)), st.floats(0, 1 / 8))
def test_each_token_has_one_slot_and_text_is_exact_at_either_end(grid, text_share):
    text_tokens = int(text_share * grid.tokens)
    tokens = grid.tokens + text_tokens
    assert grid.explains(tokens)
    layout = layout_of(grid, tokens, CPU)
    order = layout.order.tolist()

    assert sorted(order[:tokens]) == list(range(tokens))
    assert set(order[tokens:]) <= {tokens}
    assert 0 <= (layout.pooled_blocks + layout.exact_blocks) * BLOCK - tokens < BLOCK
    pooled = order[: layout.pooled_slots]
    assert text_tokens <= min(pooled)
    assert max(pooled) == layout.last_pooled_token < grid.tokens


@pytest.mark.parametrize("grid", [Grid(21, 30, 52), Grid(31, 22, 40), Grid(1, 127, 113)])
def test_a_block_is_about_as_compact_as_a_cube_or_a_square(grid):
    layout = layout_of(grid, grid.tokens, CPU)
    blocks = layout.order[: layout.pooled_slots].view(-1, BLOCK).numpy()
    longest_sides = np.ptp(np.unravel_index(blocks, grid), axis=2).max(0) + 1
    ideal = 4 if grid.frames > 1 else 8
    assert longest_sides.mean() < 1.5 * ideal
    assert longest_sides.max() <= 2 * ideal


def test_a_grid_explains_neither_fewer_tokens_nor_a_second_picture():
    grid = Grid(1, 128, 128)
    assert not grid.explains(grid.tokens - 1)
    assert not grid.explains(2 * grid.tokens)
