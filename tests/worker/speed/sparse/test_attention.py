"""The operator on the plain reference: what it computes, and how many blocks its check gives each kind of head."""

import pytest
import torch

from farm_worker.speed.distance import relative_l2
from farm_worker.speed.sparse import attention, check, scope
from farm_worker.speed.sparse.heads import DENSE
from farm_worker.speed.sparse.layout import BLOCK, Grid, layout_of
from farm_worker.speed.sparse.reference import ReferenceBlocks
from tests.support.video_heads import as_heads, errors_by_head, exact_attention, video_heads

GRID = Grid(4, 16, 24)
LOCAL = (1, 2, 2)
SCALE = 64**-0.5


def attend(query, key, value, grid=GRID, key_counts=None):
    with scope.sparse_over(grid) as tally:
        return attention.attend(query, key, value, scale=SCALE, kernel=None, key_counts=key_counts), tally


def blocks_of(query, key, value, grid=GRID):
    layout = layout_of(grid, query.shape[1], query.device)
    return ReferenceBlocks(as_heads(query, key, value), layout), layout


def verdicts_on(query, key, value, grid=GRID):
    blocks, layout = blocks_of(query, key, value, grid)
    return check.check(blocks, as_heads(query, key, value), layout)


def text(tokens, rows=1, heads=1):
    return torch.randn(3, rows, tokens, heads, 64, generator=torch.Generator().manual_seed(1))


def test_with_every_block_it_is_exact():
    heads = torch.cat([torch.stack(video_heads(GRID, [LOCAL])), text(50)], dim=2)
    blocks, layout = blocks_of(*heads)
    assert relative_l2(blocks.attend(torch.tensor([[layout.pooled_blocks]])), exact_attention(*heads)) < 1e-5


def test_a_pooled_term_is_exact_where_a_blocks_keys_are_equal():
    query, key, value = video_heads(GRID, [None])
    order = layout_of(GRID, GRID.tokens, key.device).order[: GRID.tokens]
    key[:, order] = key[:, order[::BLOCK]].repeat_interleave(BLOCK, dim=1)
    blocks, _ = blocks_of(query, key, value)
    assert relative_l2(blocks.attend(torch.tensor([[1]])), exact_attention(query, key, value)) < 1e-5


def test_a_tighter_bound_gives_a_head_more_blocks_and_then_all(monkeypatch):
    heads = video_heads(GRID, [(2, 4, 4)])
    counts = []
    for bound in (1, 0.02, 1e-6):
        monkeypatch.setattr(check, "BOUND", bound)
        counts.append(int(verdicts_on(*heads).counts))
    assert DENSE < counts[0] < counts[1]
    assert counts[2] == DENSE


def test_sparse_and_dense_heads_share_an_output_and_a_tally():
    heads = video_heads(GRID, [LOCAL, (8, 8, 8), None])
    local, wide, noise = verdicts_on(*heads).counts[0].tolist()
    assert DENSE not in (local, wide)
    assert noise == DENSE

    found, tally = attend(*heads)
    errors = errors_by_head(found, exact_attention(*heads))[0]
    assert errors.max() < check.BOUND
    assert errors[2] < 1e-5
    assert tally.error.value == pytest.approx(float(errors.mean()), rel=0.3)
    assert tally.density.value == pytest.approx((local / 24 + wide / 24 + 1) / 3, abs=1e-4)


def test_a_few_rows_unlike_their_blocks_are_found():
    query, key, value = video_heads(GRID, [LOCAL])
    odd_queries = torch.arange(7, GRID.tokens, 301)
    far_keys = (odd_queries + GRID.tokens // 2 + 12) % GRID.tokens
    secret = text(len(odd_queries))[0] * 2
    query[:, odd_queries] = secret
    key[:, far_keys] = secret / 2
    value[:, far_keys] *= 10
    found, _ = attend(query, key, value)
    assert relative_l2(found, exact_attention(query, key, value)) < check.BOUND


@pytest.mark.parametrize("text_first", [False, True])
def test_text_is_exact_before_or_after_the_video(text_first):
    parts = [text(40), torch.stack(video_heads(GRID, [LOCAL]))]
    heads = torch.cat(parts if text_first else parts[::-1], dim=2)
    place = slice(40) if text_first else slice(-40, None)
    found, tally = attend(*heads)
    assert tally.density.value < 0.7
    assert relative_l2(found[:, place], exact_attention(*heads)[:, place]) < 1e-5


def test_padding_is_ignored_and_a_row_that_hides_video_is_dense():
    video = torch.stack(video_heads(GRID, [LOCAL])).expand(-1, 2, -1, -1, -1)
    query, key, value = torch.cat([video, text(40, rows=2)], dim=2)
    value[:, -30:] = 1e6
    key_counts = torch.tensor([GRID.tokens + 10, GRID.tokens - 100], dtype=torch.int32)
    found, _ = attend(query, key, value, key_counts=key_counts)
    sparse_row, dense_row = errors_by_head(found, exact_attention(query, key, value, key_counts))
    assert 1e-3 < sparse_row < check.BOUND
    assert dense_row < 1e-5


def test_a_head_that_is_not_finite_is_left_to_the_dense_kernel():
    query, key, value = video_heads(GRID, [LOCAL, LOCAL])
    value[0, 5, 1] = torch.inf
    finite, overflowed = verdicts_on(query, key, value).counts[0]
    assert finite != DENSE
    assert overflowed == DENSE


def test_it_keeps_no_state_and_is_dense_outside_a_scope_or_over_another_grid():
    heads = video_heads(GRID, [LOCAL])
    first, _ = attend(*heads)
    attend(*video_heads(GRID, [None]))
    assert torch.equal(attend(*heads)[0], first)

    exact = exact_attention(*heads)
    assert torch.equal(attention.attend(*heads, scale=SCALE, kernel=None), exact)
    found, tally = attend(*heads, grid=Grid(2, 16, 24))
    assert torch.equal(found, exact)
    assert tally.density.value is None


def test_in_fp8_sparse_and_dense_heads_both_get_their_scales_and_means_back():
    query, key, value = video_heads(GRID, [LOCAL, None])
    query, key, value = (heads.bfloat16() for heads in (query * 4, key / 4 + 1, value * 50 + 10))
    with scope.sparse_over(GRID) as tally:
        found = attention.attend_in_fp8(query, key, value, scale=SCALE, kernel=None)
    assert 0.5 < tally.density.value < 0.8
    assert errors_by_head(found, exact_attention(query, key, value)).max() < 1.5 * check.BOUND


def test_checks_thin_out_while_they_gain_nothing_and_resume_when_one_does(monkeypatch):
    real_check = check.check
    checked_layers = []

    def counted_check(*arguments):
        checked_layers.append(layer)
        return real_check(*arguments)

    monkeypatch.setattr(check, "check", counted_check)
    noise = video_heads(GRID, [None])
    local = video_heads(GRID, [LOCAL])
    with scope.sparse_over(GRID) as tally:
        for layer in range(12):
            attention.attend(*(noise if layer < 9 else local), scale=SCALE, kernel=None)
    assert checked_layers == [0, 1, 4, 9, 10, 11]
    assert tally.density.count == 12
