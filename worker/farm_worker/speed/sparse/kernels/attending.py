"""Computes the output of every head that passed the check."""

import triton
import triton.language as tl

from farm_worker.speed.sparse.kernels.constants import BLOCK, DENSE, HIDDEN, LOG2_BLOCK, LOG2_E, SIZES
from farm_worker.speed.sparse.kernels.softmax import add_tile, add_two_tiles, empty_softmax, padding_bias
from farm_worker.speed.sparse.kernels.tiles import tile_of, token_places


@triton.jit
def _block_of_program(all_heads, pooled_blocks, exact_blocks):
    """The exact blocks take longest, so they start first. Then comes a head at a time, whose tiles fit the cache."""
    program = tl.program_id(0)
    later = program - all_heads * exact_blocks
    head = tl.where(later < 0, program // tl.maximum(exact_blocks, 1), later // pooled_blocks)
    query_block = tl.where(later < 0, pooled_blocks + program % tl.maximum(exact_blocks, 1), later % pooled_blocks)
    return head, query_block


@triton.jit(do_not_specialize=SIZES)
def attend(
    query, key_tiles, value_tiles, score_scale, value_scale, key_counts, order, counts, chosen_blocks, left_out, output,
    tokens, heads, all_heads, blocks, pooled_blocks, exact_blocks, CHANNELS: tl.constexpr, IN_PAIRS: tl.constexpr,
):  # fmt: skip
    """One block of one head's queries: its chosen blocks, the exact ones, and a pooled key for each of the rest."""
    head, query_block = _block_of_program(all_heads, pooled_blocks, exact_blocks)
    count = tl.load(counts + head)
    if count == DENSE:
        return
    count = tl.where(query_block < pooled_blocks, count, pooled_blocks)
    token = tl.load(order + query_block * BLOCK + tl.arange(0, BLOCK))
    queries = tl.load(query + token_places(head, token, tokens, heads, CHANNELS), (token < tokens)[:, None], 0.0)
    scale = tl.load(score_scale + head) * LOG2_E
    key_count = tl.load(key_counts + head // heads)
    first_tile = tile_of(head, 0, blocks)
    row = (head * blocks + query_block).to(tl.int64) * (blocks // BLOCK) * BLOCK

    softmax = empty_softmax(BLOCK, CHANNELS)
    chosen_blocks += row
    if IN_PAIRS:
        done = count - count % 2
        for index in range(0, done, 2):
            first = first_tile + tl.load(chosen_blocks + index).to(tl.int32)
            second = first_tile + tl.load(chosen_blocks + index + 1).to(tl.int32)
            softmax = add_two_tiles(softmax, queries, scale, key_tiles, value_tiles, first, second)
    else:
        done = count
        for index in range(count):
            block = tl.load(chosen_blocks + index).to(tl.int32)
            softmax = add_tile(softmax, queries, scale, key_tiles, value_tiles, first_tile + block, None)
    for index in range(done, count + exact_blocks):
        block = tl.load(chosen_blocks + index).to(tl.int32)
        bias = padding_bias(order, block, key_count)
        softmax = add_tile(softmax, queries, scale, key_tiles, value_tiles, first_tile + block, bias)
    for group in range(tl.cdiv(pooled_blocks, BLOCK)):
        is_left_out = tl.load(left_out + row + group * BLOCK + tl.arange(0, BLOCK)) != 0
        bias = tl.where(is_left_out, LOG2_BLOCK, HIDDEN)[None, :]
        softmax = add_tile(softmax, queries, scale, key_tiles, value_tiles, first_tile + blocks + group, bias)

    _, total, weighted = softmax
    result = weighted * (tl.load(value_scale + head) / total)[:, None]
    tl.store(output + token_places(head, token, tokens, heads, CHANNELS), result, (token < tokens)[:, None])
