"""Attention for heads that are a little wider than a power of two, as Stable Diffusion's 40 and 80 channels are.

Stock kernels pad such a head to the next power. This one takes it in two parts: the power of two, and the rest.

On so narrow a head, the softmax costs as much as the products. So this keeps no running maximum. It measures scores
from the best among the query's neighbours, and does a tile again in the rare case that a weight overflows.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

QUERIES = tl.constexpr(128)
KEYS = tl.constexpr(64)
"""A tile's sides."""
REST = tl.constexpr(16)
"""The channels of a head's second part. Those past the head's end are read as zeros."""
MOST_WEIGHT = tl.constexpr(torch.finfo(torch.float16).max)


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Each is contiguous, and rows by tokens by heads by channels."""
    rows, queries, heads, channels = query.shape
    keys = key.shape[1]
    main = triton.next_power_of_2(channels) // 2
    output = torch.empty_like(query)

    def in_parts(tensor: Tensor, tokens: int) -> tuple[TensorDescriptor, ...]:
        by_head = tensor.transpose(1, 2)
        return tuple(TensorDescriptor.from_tensor(by_head, [1, 1, tokens, width]) for width in (main, REST.value))

    _attend_tile[(rows * heads * triton.cdiv(queries, QUERIES.value),)](
        *in_parts(query, QUERIES.value),
        *in_parts(key, KEYS.value),
        *in_parts(value, KEYS.value),
        *in_parts(output, QUERIES.value),
        queries,
        keys,
        heads,
        scale * math.log2(math.e),
        MAIN=main,
        RAGGED=keys % KEYS.value != 0,
        num_warps=8,
        num_stages=3,
    )
    return output


@triton.jit(do_not_specialize=["queries", "keys", "heads"])
def _attend_tile(
    query_main,
    query_rest,
    key_main,
    key_rest,
    value_main,
    value_rest,
    output_main,
    output_rest,
    queries,
    keys,
    heads,
    scale,
    MAIN: tl.constexpr,
    RAGGED: tl.constexpr,
):
    tiles = tl.cdiv(queries, QUERIES)
    first = tl.program_id(0) % tiles * QUERIES
    head = tl.program_id(0) // tiles % heads
    row = tl.program_id(0) // tiles // heads
    place = (row, head)
    query = _load((query_main, query_rest), place, first, QUERIES, MAIN)
    key = (key_main, key_rest)
    value = (value_main, value_rest)

    neighbours = first if first < keys else 0
    level = scale * _best_score(query, key, place, neighbours, tl.minimum(neighbours + QUERIES, keys), MAIN)
    total, main, rest = _weigh(query, key, value, place, keys, scale, level, MAIN, RAGGED)
    if tl.max(total) > MOST_WEIGHT:
        level = scale * _best_score(query, key, place, 0, keys, MAIN)
        total, main, rest = _weigh(query, key, value, place, keys, scale, level, MAIN, RAGGED)

    share = 1 / total[:, None]
    output_main.store([row, head, first, 0], (main * share).to(output_main.dtype)[None, None])
    output_rest.store([row, head, first, MAIN], (rest * share).to(output_rest.dtype)[None, None])


@triton.jit
def _load(parts, place, first, TOKENS: tl.constexpr, MAIN: tl.constexpr):
    row, head = place
    main = parts[0].load([row, head, first, 0]).reshape(TOKENS, MAIN)
    rest = parts[1].load([row, head, first, MAIN]).reshape(TOKENS, REST)
    return main, rest


@triton.jit
def _scores(query, key, place, first, end, MAIN: tl.constexpr, RAGGED: tl.constexpr):
    main, rest = _load(key, place, first, KEYS, MAIN)
    scores = tl.dot(query[1], rest.T, tl.dot(query[0], main.T))
    if RAGGED:
        scores = tl.where((first + tl.arange(0, KEYS) < end)[None, :], scores, -math.inf)
    return scores


@triton.jit
def _best_score(query, key, place, start, end, MAIN: tl.constexpr):
    best = tl.full([QUERIES], -math.inf, tl.float32)
    for first in range(start, end, KEYS):
        best = tl.maximum(best, tl.max(_scores(query, key, place, first, end, MAIN, RAGGED=True), 1))
    return best


@triton.jit
def _weigh(query, key, value, place, keys, scale, level, MAIN: tl.constexpr, RAGGED: tl.constexpr):
    """Each query's sum of weights, and the two parts of its weighted sum of values. A score at `level` weighs 1."""
    total = tl.zeros([QUERIES], tl.float32)
    main = tl.zeros([QUERIES, MAIN], tl.float32)
    rest = tl.zeros([QUERIES, REST], tl.float32)
    for first in range(0, keys, KEYS):
        weights = tl.exp2(_scores(query, key, place, first, keys, MAIN, RAGGED) * scale - level[:, None])
        total += tl.sum(weights, 1)
        value_main, value_rest = _load(value, place, first, KEYS, MAIN)
        rounded = weights.to(value_main.dtype)
        main = tl.dot(rounded, value_main, main)
        rest = tl.dot(rounded, value_rest, rest)
    return total, main, rest
