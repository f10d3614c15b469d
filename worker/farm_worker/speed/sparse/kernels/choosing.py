"""Finds the blocks of keys that score highest for a block of queries."""

import triton
import triton.language as tl

from farm_worker.speed.sparse.kernels.constants import BLOCK, DENSE, SAMPLES, SIZES


@triton.jit
def _highest(scores, head, query_block, count, blocks, pooled_blocks, WIDTH: tl.constexpr):
    """Whether each pooled block is among the `count` that score highest for a block of queries.

    A threshold is found bit by bit, until just that many reach it. A score's last bits are its block's
    number, so that no two are equal.
    """
    block = tl.arange(0, WIDTH)
    is_pooled = block < pooled_blocks
    row = scores + (head * blocks + query_block).to(tl.int64) * blocks
    bits = tl.load(row + block, is_pooled, 0.0).to(tl.int32, bitcast=True)
    ascending = ((bits ^ ((bits >> 31) & 0x7FFFFFFF)) >> 1) + (1 << 30)
    rank = tl.where(is_pooled, (ascending & -WIDTH) | block, -1)
    lowest = 0
    passing = pooled_blocks
    bit = 1 << 30
    while (bit != 0) & (passing != count):
        trial = lowest | bit
        passing = tl.sum((rank >= trial).to(tl.int32))
        lowest = tl.where(passing >= count, trial, lowest)
        bit >>= 1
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
