"""Gathers a head's keys and values into tiles, and pools them.

A tile is one block of a head's keys, or of its values transposed, as FP8 products need. Each head has a tile for
every block of the layout, and then tiles of pooled keys and values.
"""

import triton
import triton.language as tl

from farm_worker.speed.sparse.kernels.constants import BLOCK, SIZES


@triton.jit
def token_places(head, token, tokens, heads, CHANNELS: tl.constexpr):
    """Where some tokens of a head are in the inputs and the output. `head` counts through all rows."""
    first = ((head // heads).to(tl.int64) * tokens + token) * heads + head % heads
    return first[:, None] * CHANNELS + tl.arange(0, CHANNELS)[None, :]


@triton.jit
def tile_of(head, index, blocks):
    return head * (blocks + blocks // BLOCK) + index


@triton.jit
def _tile_places(tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tile.to(tl.int64) * (ROWS * COLUMNS) + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def load_tile(tiles, tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    if isinstance(tiles, tl.tensor_descriptor):
        loaded = tiles.load([tile * ROWS, 0])
    else:
        loaded = tl.load(tiles + _tile_places(tile, ROWS, COLUMNS))
    return loaded


@triton.jit
def in_operand_order(matrix):
    """Reorder the columns of an FP8 matrix, which are keys. Weights and values both are, so their product is the same.

    A thread holds scores in pairs of columns, but must give FP8 weights in fours. In this order it has them already.
    """
    if matrix.dtype.is_fp8():
        rows: tl.constexpr = matrix.shape[0]
        matrix = matrix.reshape(rows, BLOCK // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(rows, BLOCK)
    return matrix


@triton.jit
def _operand_column(column, dtype: tl.constexpr):
    """Where `in_operand_order` puts one column."""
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
    places = token_places(head, token, tokens, heads, CHANNELS)
    is_key = (token < tl.load(key_counts + head // heads))[:, None]
    queries = tl.load(query + places, (token < tokens)[:, None], 0.0)
    keys = tl.load(key + places, is_key, 0.0)
    values = tl.load(value + places, is_key, 0.0)

    tile = tile_of(head, block, blocks)
    tl.store(key_tiles + _tile_places(tile, BLOCK, CHANNELS), keys)
    tl.store(value_tiles + _tile_places(tile, CHANNELS, BLOCK), in_operand_order(values.T))

    channel = tl.arange(0, CHANNELS)
    mean_query = tl.sum(queries.to(tl.float32), 0) / BLOCK
    mean_key = tl.sum(keys.to(tl.float32), 0) / BLOCK
    mean_value = tl.sum(values.to(tl.float32), 0) / BLOCK
    deviation = queries.to(tl.float32) - mean_query[None, :]
    tl.store(query_deviations + (head * blocks + block) * BLOCK + tl.arange(0, BLOCK), tl.sum(deviation * deviation, 1))
    tl.store(mean_queries + (head * blocks + block) * CHANNELS + channel, mean_query)
    tl.store(mean_keys + (head * blocks + block) * CHANNELS + channel, mean_key)
    pooled = tile_of(head, blocks + block // BLOCK, blocks).to(tl.int64) * BLOCK * CHANNELS
    tl.store(key_tiles + pooled + block % BLOCK * CHANNELS + channel, mean_key.to(dtype))
    tl.store(value_tiles + pooled + channel * BLOCK + _operand_column(block % BLOCK, dtype), mean_value.to(dtype))
