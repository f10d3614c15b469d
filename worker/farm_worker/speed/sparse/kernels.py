"""The Triton kernels of sparse attention. `triton_blocks.py` launches them.

A tile is one block of a head's keys, or of its values transposed, as FP8 products need. Each head has a tile for
every block of the layout, and then tiles of pooled keys and values. Scores are in base 2.
"""

# Triton reads a kernel's annotations as its own types, so these functions can't have Python's.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import triton
import triton.language as tl

from farm_worker.speed.sparse import heads as sparse_heads
from farm_worker.speed.sparse import layout

BLOCK = tl.constexpr(layout.BLOCK)
SAMPLES = tl.constexpr(sparse_heads.SAMPLES)
DENSE = tl.constexpr(sparse_heads.DENSE)
LOG2_BLOCK = tl.constexpr(layout.BLOCK.bit_length() - 1.0)
LOG2_E = tl.constexpr(1.4426950408889634)
LOG2_LARGEST_WEIGHT = tl.constexpr(8.0)
"""Weights go up to 256 and not to 1, so that FP8 keeps the small ones."""
MOST_SPLITS = tl.constexpr(16)
NO_SCORE = tl.constexpr(-1e30)
HIDDEN = tl.constexpr(float("-inf"))
SIZES = ["tokens", "heads", "all_heads", "blocks", "pooled_blocks", "exact_blocks", "splits"]
"""Triton would compile again whenever one of these became, or stopped being, a multiple of 16."""


@triton.jit
def _places(head, token, tokens, heads, CHANNELS: tl.constexpr):
    """Where some tokens of a head are in the inputs and the output. `head` counts through all rows."""
    first = ((head // heads).to(tl.int64) * tokens + token) * heads + head % heads
    return first[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :]


@triton.jit
def _tile_of(head, index, blocks):
    return head * (blocks + blocks // BLOCK) + index


@triton.jit
def _tile_places(tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tile.to(tl.int64) * (ROWS * COLUMNS) + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _load_tile(tiles, tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    if isinstance(tiles, tl.tensor_descriptor):
        loaded = tiles.load([tile * ROWS, 0])
    else:
        loaded = tl.load(tiles + _tile_places(tile, ROWS, COLUMNS))
    return loaded


@triton.jit
def _in_operand_order(matrix):
    """Reorder the columns of an FP8 matrix, which are keys. Weights and values both are, so their product is the same.

    A thread holds scores in pairs of columns, but must give FP8 weights in fours. In this order it has them already.
    """
    if matrix.dtype.is_fp8():
        rows: tl.constexpr = matrix.shape[0]
        matrix = matrix.reshape(rows, BLOCK // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, BLOCK)
    return matrix


@triton.jit
def _operand_column(column, dtype: tl.constexpr):
    """Where `_in_operand_order` puts one column."""
    if dtype.is_fp8():
        column = (column & ~14) | (column & 6) << 1 | (column & 8) >> 2
    return column


@triton.jit(do_not_specialize=SIZES)
def arrange(
    query, key, value, key_counts, order, key_tiles, value_tiles, mean_queries, mean_keys, query_deviations,
    tokens, heads, blocks, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Gather one block of one head into its tiles, and pool it."""
    block = tl.program_id(0)
    head = tl.program_id(1)
    dtype: tl.constexpr = key.dtype.element_ty
    token = tl.load(order + block * BLOCK + tl.arange(0, BLOCK))
    places = _places(head, token, tokens, heads, CHANNELS)
    is_key = (token < tl.load(key_counts + head // heads))[:, None]
    queries = tl.load(query + places, (token < tokens)[:, None], 0.0)
    keys = tl.load(key + places, is_key, 0.0)
    values = tl.load(value + places, is_key, 0.0)

    tile = _tile_of(head, block, blocks)
    tl.store(key_tiles + _tile_places(tile, BLOCK, CHANNELS), keys)
    tl.store(value_tiles + _tile_places(tile, CHANNELS, BLOCK), _in_operand_order(values.T))

    channel = tl.arange(0, CHANNELS)
    mean_query = tl.sum(queries.to(tl.float32), 0) / BLOCK
    mean_key = tl.sum(keys.to(tl.float32), 0) / BLOCK
    mean_value = tl.sum(values.to(tl.float32), 0) / BLOCK
    deviation = queries.to(tl.float32) - mean_query[None, :]
    tl.store(query_deviations + (head * blocks + block) * BLOCK + tl.arange(0, BLOCK), tl.sum(deviation * deviation, 1))
    tl.store(mean_queries + (head * blocks + block) * CHANNELS + channel, mean_query)
    tl.store(mean_keys + (head * blocks + block) * CHANNELS + channel, mean_key)
    pooled = _tile_of(head, blocks + block // BLOCK, blocks).to(tl.int64) * BLOCK * CHANNELS
    tl.store(key_tiles + pooled + block % BLOCK * CHANNELS + channel, mean_key.to(dtype))
    tl.store(value_tiles + pooled + channel * BLOCK + _operand_column(block % BLOCK, dtype), mean_value.to(dtype))


@triton.jit
def _highest(scores, head, query_block, count, blocks, pooled_blocks, WIDTH: tl.constexpr):
    """Whether each pooled block is among the `count` that score highest for a block of queries.

    The lowest such score is found bit by bit. Its last bits are the block's number, so that no two are equal.
    """
    block = tl.arange(0, WIDTH)
    is_pooled = block < pooled_blocks
    row = scores + (head * blocks + query_block).to(tl.int64) * blocks
    bits = tl.load(row + block, is_pooled, 0.0).to(tl.int32, bitcast=True)
    ascending = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) >> 1) + (1 << 30)
    rank = tl.where(is_pooled, (ascending & -WIDTH) | block, -1)
    lowest = 0
    for bit in range(30, -1, -1):
        trial = lowest | (1 << bit)
        lowest = tl.where(tl.sum((rank >= trial).to(tl.int32)) >= count, trial, lowest)
    return rank >= lowest


@triton.jit(do_not_specialize=SIZES)
def choose_for_samples(scores, counts, sampled_slots, left_out, blocks, pooled_blocks, WIDTH: tl.constexpr):
    """Mark the blocks that one sampled query leaves out, at one of the counts."""
    sample = tl.program_id(0)
    level = tl.program_id(1)
    head = tl.program_id(2)
    query_block = tl.load(sampled_slots + head * SAMPLES + sample) // BLOCK
    chosen = _highest(scores, head, query_block, tl.load(counts + level), blocks, pooled_blocks, WIDTH)
    block = tl.arange(0, WIDTH)
    row = (head * tl.num_programs(1) + level) * SAMPLES + sample
    tl.store(left_out + row * WIDTH + block, (block < pooled_blocks) & ~chosen)


@triton.jit(do_not_specialize=SIZES)
def choose(scores, counts, chosen_blocks, left_out, blocks, pooled_blocks, WIDTH: tl.constexpr):
    """List the blocks that one block of queries computes, with the exact ones last, and mark those it leaves out."""
    query_block = tl.program_id(0)
    head = tl.program_id(1)
    count = tl.load(counts + head)
    if count == DENSE:
        return
    count = tl.where(query_block < pooled_blocks, count, pooled_blocks)
    chosen = _highest(scores, head, query_block, count, blocks, pooled_blocks, WIDTH)
    block = tl.arange(0, WIDTH)
    row = (head * blocks + query_block).to(tl.int64) * (blocks // BLOCK) * BLOCK
    tl.store(chosen_blocks + row + tl.cumsum(chosen.to(tl.int32)) - 1, block, chosen)
    is_exact = (block >= pooled_blocks) & (block < blocks)
    tl.store(chosen_blocks + row + count + block - pooled_blocks, block, is_exact)
    tl.store(left_out + row + block, (block < pooled_blocks) & ~chosen, block < blocks)


@triton.jit
def _empty_softmax(ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    """For each query: its highest score so far, the sum of its weights, and its weighted sum of values."""
    return tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, CHANNELS], tl.float32)


@triton.jit
def _scores(queries, key_tiles, tile):
    return tl.dot(queries, _load_tile(key_tiles, tile, BLOCK, queries.shape[1]).T)


@triton.jit
def _weights(scores, highest):
    return tl.exp2(scores - (highest - LOG2_LARGEST_WEIGHT)[:, None])


@triton.jit
def _add_values(output, weights, value_tiles, tile):
    values = _load_tile(value_tiles, tile, output.shape[1], BLOCK)
    return tl.dot(_in_operand_order(weights.to(values.dtype)), values.T, output)


@triton.jit
def _add_tile(softmax, queries, scale, key_tiles, value_tiles, tile, bias):
    """One step of the online softmax."""
    highest, total, output = softmax
    scores = _scores(queries, key_tiles, tile)
    if bias is None:  # scaling and shifting are then one instruction
        new_highest = tl.maximum(highest, tl.max(scores, 1) * scale)
        scores = scores * scale
    else:
        scores = scores * scale + bias
        new_highest = tl.maximum(highest, tl.max(scores, 1))
    weights = _weights(scores, new_highest)
    decay = tl.exp2(highest - new_highest)
    output = _add_values(output * decay[:, None], weights, value_tiles, tile)
    return new_highest, total * decay + tl.sum(weights, 1), output


@triton.jit
def _add_two_tiles(softmax, queries, scale, key_tiles, value_tiles, first, second):
    """One step for both, which rescales the output half as often."""
    highest, total, output = softmax
    first_scores = _scores(queries, key_tiles, first)
    second_scores = _scores(queries, key_tiles, second)
    new_highest = tl.maximum(highest, tl.max(tl.maximum(first_scores, second_scores), 1) * scale)
    decay = tl.exp2(highest - new_highest)
    first_weights = _weights(first_scores * scale, new_highest)
    output = _add_values(output * decay[:, None], first_weights, value_tiles, first)
    second_weights = _weights(second_scores * scale, new_highest)
    output = _add_values(output, second_weights, value_tiles, second)
    return new_highest, total * decay + tl.sum(first_weights + second_weights, 1), output


@triton.jit
def _padding_bias(order, block, key_count):
    token = tl.load(order + block * BLOCK + tl.arange(0, BLOCK))
    return tl.where(token < key_count, 0.0, HIDDEN)[None, :]


@triton.jit(do_not_specialize=SIZES)
def attend_samples(
    query, key_tiles, value_tiles, score_scale, key_counts, order, sampled_slots, left_out, outputs, log_totals,
    tokens, heads, blocks, pooled_blocks, exact_blocks, splits, CHANNELS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """One head's sampled queries at one of the counts, over every `splits`-th tile. Each has blocks of its own."""
    level = tl.program_id(0)
    split = tl.program_id(1)
    head = tl.program_id(2)
    sample = tl.arange(0, SAMPLES)
    token = tl.load(order + tl.load(sampled_slots + head * SAMPLES + sample))
    queries = tl.load(query + _places(head, token, tokens, heads, CHANNELS))
    scale = tl.load(score_scale + head) * LOG2_E
    key_count = tl.load(key_counts + head // heads)
    first_tile = _tile_of(head, 0, blocks)
    trial = head * tl.num_programs(0) + level
    left_out += (trial * SAMPLES + sample) * WIDTH

    softmax = _empty_softmax(SAMPLES, CHANNELS)
    for block in range(split, pooled_blocks, splits):
        bias = tl.where(tl.load(left_out + block) != 0, HIDDEN, 0.0)[:, None]
        softmax = _add_tile(softmax, queries, scale, key_tiles, value_tiles, first_tile + block, bias)
    for block in range(pooled_blocks + split, pooled_blocks + exact_blocks, splits):
        bias = _padding_bias(order, block, key_count)
        softmax = _add_tile(softmax, queries, scale, key_tiles, value_tiles, first_tile + block, bias)
    for group in range(split, tl.cdiv(pooled_blocks, BLOCK), splits):
        is_left_out = tl.load(left_out[:, None] + group * BLOCK + tl.arange(0, BLOCK)[None, :]) != 0
        bias = tl.where(is_left_out, LOG2_BLOCK, HIDDEN)
        softmax = _add_tile(softmax, queries, scale, key_tiles, value_tiles, first_tile + blocks + group, bias)

    highest, total, output = softmax
    total = tl.maximum(total, 1.0)  # a split may have held none of a query's keys
    place = (trial * SAMPLES + sample) * splits + split
    tl.store(outputs + place[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :], output / total[:, None])
    tl.store(log_totals + place, highest + tl.log2(total))


@triton.jit
def _joined(outputs, log_totals, trial, sample, splits, CHANNELS: tl.constexpr):
    """One sampled query's output, from those over each split of the keys."""
    split = tl.arange(0, MOST_SPLITS)
    place = (trial * SAMPLES + sample) * splits + split
    log_total = tl.load(log_totals + place, split < splits, HIDDEN)
    weight = tl.exp2(log_total - tl.max(log_total))
    parts = tl.load(outputs + place[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :], (split < splits)[:, None], 0)
    return tl.sum(parts * weight[:, None], 0) / tl.sum(weight)


@triton.jit(do_not_specialize=SIZES)
def compare_samples(outputs, log_totals, value_scale, mean_value, squares, splits, CHANNELS: tl.constexpr):
    """The squared length of one sampled query's error at one count. At the last count, that of its exact output."""
    sample = tl.program_id(0)
    level = tl.program_id(1)
    head = tl.program_id(2)
    last = tl.num_programs(1) - 1
    first_trial = head * tl.num_programs(1)
    scale = tl.load(value_scale + head)
    vector = _joined(outputs, log_totals, first_trial + level, sample, splits, CHANNELS) * scale
    if level < last:
        vector -= _joined(outputs, log_totals, first_trial + last, sample, splits, CHANNELS) * scale
    elif mean_value is not None:
        vector += tl.load(mean_value + head * CHANNELS + tl.arange(0, CHANNELS))
    tl.store(squares + (first_trial + level) * SAMPLES + sample, tl.sum(vector * vector))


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
    queries = tl.load(query + _places(head, token, tokens, heads, CHANNELS), (token < tokens)[:, None], 0.0)
    scale = tl.load(score_scale + head) * LOG2_E
    key_count = tl.load(key_counts + head // heads)
    first_tile = _tile_of(head, 0, blocks)
    row = (head * blocks + query_block).to(tl.int64) * (blocks // BLOCK) * BLOCK

    softmax = _empty_softmax(BLOCK, CHANNELS)
    chosen_blocks += row
    if IN_PAIRS:
        done = count - count % 2
        for index in range(0, done, 2):
            first = first_tile + tl.load(chosen_blocks + index).to(tl.int32)
            second = first_tile + tl.load(chosen_blocks + index + 1).to(tl.int32)
            softmax = _add_two_tiles(softmax, queries, scale, key_tiles, value_tiles, first, second)
    else:
        done = count
        for index in range(count):
            block = tl.load(chosen_blocks + index).to(tl.int32)
            softmax = _add_tile(softmax, queries, scale, key_tiles, value_tiles, first_tile + block, None)
    for index in range(done, count + exact_blocks):
        block = tl.load(chosen_blocks + index).to(tl.int32)
        bias = _padding_bias(order, block, key_count)
        softmax = _add_tile(softmax, queries, scale, key_tiles, value_tiles, first_tile + block, bias)
    for group in range(tl.cdiv(pooled_blocks, BLOCK)):
        is_left_out = tl.load(left_out + row + group * BLOCK + tl.arange(0, BLOCK)) != 0
        bias = tl.where(is_left_out, LOG2_BLOCK, HIDDEN)[None, :]
        softmax = _add_tile(softmax, queries, scale, key_tiles, value_tiles, first_tile + blocks + group, bias)

    _, total, weighted = softmax
    result = weighted * (tl.load(value_scale + head) / total)[:, None]
    tl.store(output + _places(head, token, tokens, heads, CHANNELS), result, (token < tokens)[:, None])
