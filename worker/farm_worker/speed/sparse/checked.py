"""Runs one attention: the check, then sparse blocks for the heads that pass it and a dense kernel for the others."""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor

from farm_worker.speed.readback import start_reading
from farm_worker.speed.sparse import check
from farm_worker.speed.sparse.heads import DENSE, Blocks, Heads
from farm_worker.speed.sparse.layout import Layout
from farm_worker.speed.sparse.reference import ReferenceBlocks
from farm_worker.speed.sparse.scope import Scope

DenseAttention = Callable[[slice, Tensor | None], Tensor]
"""Attends with some of the rows, and with the heads of the given numbers or all of them."""


def blocks_of(heads: Heads, layout: Layout) -> Blocks:
    if not heads.query.is_cuda:
        return ReferenceBlocks(heads, layout)
    from farm_worker.speed.sparse.triton_blocks import TritonBlocks  # torch brings Triton only in its GPU builds

    return TritonBlocks(heads, layout)


def attend(heads: Heads, layout: Layout, dense: DenseAttention, scope: Scope) -> Tensor:
    blocks = blocks_of(heads, layout)
    verdicts = check.check(blocks, heads, layout)
    read_verdicts = start_reading(torch.stack([verdicts.counts, verdicts.errors]))
    output = blocks.attend(verdicts.counts)  # the GPU has this to do while the host waits
    del blocks
    counts, errors = read_verdicts()

    if all(count == DENSE for count in chain(*counts)):
        output = dense(slice(None), None)
    else:
        for row, row_counts in enumerate(counts):
            if dense_heads := row_counts.count(DENSE):
                numbers = verdicts.counts[row].argsort()[:dense_heads]  # `nonzero` would wait for the GPU
                output[row].index_copy_(1, numbers, dense(slice(row, row + 1), numbers)[0])

    scope.record([*chain(*errors)], [_density(count, layout) for count in chain(*counts)])
    return output


def _density(count: float, layout: Layout) -> float:
    """The share of all pairs of blocks that a head computes, counting the exact ones."""
    if count == DENSE:
        return 1
    left_out = layout.pooled_blocks * (layout.pooled_blocks - count)
    return 1 - left_out / (layout.pooled_blocks + layout.exact_blocks) ** 2
