"""Attention for heads of 33 to 48 channels, such as Stable Diffusion 1.5's widest layers have, for Hopper GPUs.

Stock kernels pad such a head to 64 channels. This one takes its queries and keys in two parts, of 32 and 16.

On so narrow a head, the softmax costs as much as the products. So this keeps no running maximum. It measures scores
from the best among a query's neighbours, and does a tile again if a weight overflows.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

TOKENS = tl.constexpr(128)
"""A tile has this many queries, and takes this many keys at a time."""
MAIN = tl.constexpr(32)
REST = tl.constexpr(16)
PADDED = tl.constexpr(64)
"""The channels of a query's or key's two parts, and of a value. Those past a head's end are read as zeros."""
MOST_WEIGHT = tl.constexpr(torch.finfo(torch.float16).max)
REGISTERS = 128
"""With no more for each thread, two tiles share a multiprocessor, and one's softmax hides the other's products."""


def takes(query: Tensor, key: Tensor) -> bool:
    """Whether the tokens fill whole tiles. Masking a last one would cost more than the kernel saves."""
    return all(tensor.shape[1] % TOKENS.value == 0 for tensor in (query, key))


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Each is contiguous, and rows by tokens by heads by channels."""
    rows, queries, heads, channels = query.shape
    output = torch.empty_like(query)
    _attend_tile[(rows * heads * queries // TOKENS.value,)](
        query,
        key,
        value,
        output,
        queries,
        key.shape[1],
        scale * math.log2(math.e),
        HEADS=heads,
        CHANNELS=channels,
        num_warps=8,
        num_stages=3,
        maxnreg=REGISTERS,
    )
    return output


@triton.jit
def _attend_tile(query, key, value, output, queries, keys, scale, HEADS: tl.constexpr, CHANNELS: tl.constexpr):
    tiles = queries // TOKENS
    first = tl.program_id(0) % tiles * TOKENS
    head = tl.program_id(0) // tiles % HEADS
    row = (tl.program_id(0) // tiles // HEADS).to(tl.int64)
    query += (row * queries * HEADS + head) * CHANNELS
    output += (row * queries * HEADS + head) * CHANNELS
    key += (row * keys * HEADS + head) * CHANNELS
    value += (row * keys * HEADS + head) * CHANNELS
    query_parts = _load_parts(query, first, HEADS, CHANNELS)

    neighbours = first if first < keys else 0
    level = scale * tl.max(_scores(query_parts, key, neighbours, HEADS, CHANNELS), 1)
    total, weighted = _weigh(query_parts, key, value, keys, scale, level, HEADS, CHANNELS)
    if tl.max(total) > MOST_WEIGHT:
        best = tl.full([TOKENS], -math.inf, tl.float32)
        for start in tl.range(0, keys, TOKENS, num_stages=1):  # loading ahead would cost the usual path registers
            best = tl.maximum(best, tl.max(_scores(query_parts, key, start, HEADS, CHANNELS), 1))
        total, weighted = _weigh(query_parts, key, value, keys, scale, scale * best, HEADS, CHANNELS)

    channel = tl.arange(0, PADDED)[None, :]
    tl.store(_places(output, first, channel, HEADS, CHANNELS), weighted * (1 / total)[:, None], channel < CHANNELS)


@triton.jit
def _weigh(query_parts, key, value, keys, scale, level, HEADS: tl.constexpr, CHANNELS: tl.constexpr):
    """Each query's sum of weights, and its weighted sum of values. A score at its `level` weighs 1."""
    total = tl.zeros([TOKENS], tl.float32)
    weighted = tl.zeros([TOKENS, PADDED], tl.float32)
    for first in range(0, keys, TOKENS):
        weights = tl.exp2(_scores(query_parts, key, first, HEADS, CHANNELS) * scale - level[:, None])
        total += tl.sum(weights, 1)
        values = _load(value, first, tl.arange(0, PADDED)[None, :], HEADS, CHANNELS)
        weighted = tl.dot(weights.to(values.dtype), values, weighted)
    return total, weighted


@triton.jit
def _scores(query_parts, key, first, HEADS: tl.constexpr, CHANNELS: tl.constexpr):
    query_main, query_rest = query_parts
    key_main, key_rest = _load_parts(key, first, HEADS, CHANNELS)
    return tl.dot(query_rest, key_rest.T, tl.dot(query_main, key_main.T))


@triton.jit
def _load_parts(head, first, HEADS: tl.constexpr, CHANNELS: tl.constexpr):
    main = _load(head, first, tl.arange(0, MAIN)[None, :], HEADS, CHANNELS)
    rest = _load(head, first, tl.arange(0, REST)[None, :] + MAIN, HEADS, CHANNELS)
    return main, rest


@triton.jit
def _load(head, first, channel, HEADS: tl.constexpr, CHANNELS: tl.constexpr):
    return tl.load(_places(head, first, channel, HEADS, CHANNELS), channel < CHANNELS, 0.0)


@triton.jit
def _places(head, first, channel, HEADS: tl.constexpr, CHANNELS: tl.constexpr):
    """The addresses of some channels, in a tile of one head's tokens."""
    token = tl.arange(0, TOKENS)[:, None]
    return head + first * HEADS * CHANNELS + (token * HEADS * CHANNELS + channel)
