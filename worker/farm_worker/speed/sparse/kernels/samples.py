"""Computes the check's sampled queries at each count of blocks, and compares them with the exact ones."""

import triton
import triton.language as tl

from farm_worker.speed.sparse.kernels.constants import BLOCK, HIDDEN, LOG2_BLOCK, LOG2_E, MOST_SPLITS, SAMPLES, SIZES
from farm_worker.speed.sparse.kernels.softmax import add_tile, empty_softmax, padding_bias
from farm_worker.speed.sparse.kernels.tiles import tile_of, token_places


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
    queries = tl.load(query + token_places(head, token, tokens, heads, CHANNELS))
    scale = tl.load(score_scale + head) * LOG2_E
    key_count = tl.load(key_counts + head // heads)
    first_tile = tile_of(head, 0, blocks)
    trial = head * tl.num_programs(0) + level
    left_out += (trial * SAMPLES + sample) * WIDTH

    softmax = empty_softmax(SAMPLES, CHANNELS)
    for block in range(split, pooled_blocks, splits):
        bias = tl.where(tl.load(left_out + block) != 0, HIDDEN, 0.0)[:, None]
        softmax = add_tile(softmax, queries, scale, key_tiles, value_tiles, first_tile + block, bias)
    for block in range(pooled_blocks + split, pooled_blocks + exact_blocks, splits):
        bias = padding_bias(order, block, key_count)
        softmax = add_tile(softmax, queries, scale, key_tiles, value_tiles, first_tile + block, bias)
    for group in range(split, tl.cdiv(pooled_blocks, BLOCK), splits):
        is_left_out = tl.load(left_out[:, None] + group * BLOCK + tl.arange(0, BLOCK)[None, :]) != 0
        bias = tl.where(is_left_out, LOG2_BLOCK, HIDDEN)
        softmax = add_tile(softmax, queries, scale, key_tiles, value_tiles, first_tile + blocks + group, bias)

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
