"""The steps of an online softmax over tiles. Scores are in base 2."""

import triton
import triton.language as tl

from farm_worker.speed.sparse.kernels.constants import BLOCK, HIDDEN, LOG2_LARGEST_WEIGHT, NO_SCORE
from farm_worker.speed.sparse.kernels.tiles import in_operand_order, load_tile


@triton.jit
def empty_softmax(ROWS: tl.constexpr, CHANNELS: tl.constexpr):
    """For each query: its highest score so far, the sum of its weights, and its weighted sum of values."""
    return tl.full([ROWS], NO_SCORE, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, CHANNELS], tl.float32)


@triton.jit
def _scores(queries, key_tiles, tile):
    return tl.dot(queries, load_tile(key_tiles, tile, BLOCK, queries.shape[1]).T)


@triton.jit
def _weights(scores, highest):
    return tl.exp2(scores - (highest - LOG2_LARGEST_WEIGHT)[:, None])


@triton.jit
def _add_values(output, weights, value_tiles, tile):
    values = load_tile(value_tiles, tile, output.shape[1], BLOCK)
    return tl.dot(in_operand_order(weights.to(values.dtype)), values.T, output)


@triton.jit
def add_tile(softmax, queries, scale, key_tiles, value_tiles, tile, bias):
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
def add_two_tiles(softmax, queries, scale, key_tiles, value_tiles, first, second):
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
def padding_bias(order, block, key_count):
    token = tl.load(order + block * BLOCK + tl.arange(0, BLOCK))
    return tl.where(token < key_count, 0.0, HIDDEN)[None, :]
