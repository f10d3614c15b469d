"""Sparse attention on a GPU: the buffers and launches of `kernels/`. Importing this needs Triton."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from farm_worker.calls.device import nvidia_capability
from farm_worker.speed.sparse.heads import SAMPLES, Heads, Sampled
from farm_worker.speed.sparse.kernels import attending, choosing, samples, tiles
from farm_worker.speed.sparse.kernels.constants import MOST_SPLITS
from farm_worker.speed.sparse.layout import BLOCK, Layout


class _Tuning(NamedTuple):
    """Launch options of the two kernels that multiply tiles."""

    attend: dict[str, int]
    attend_samples: dict[str, int]


FP8_ON_HOPPER = _Tuning(
    attend={"IN_PAIRS": True, "num_stages": 2, "maxnreg": 168},
    attend_samples={"num_stages": 3, "maxnreg": 168},
)
"""Three programs then share a multiprocessor."""
ELSEWHERE = _Tuning(attend={"IN_PAIRS": False, "num_stages": 2}, attend_samples={"num_stages": 2})
"""It fits the 99 KB of shared memory that the smaller GPUs have."""
SAMPLE_PROGRAMS = 390
"""The samples' keys are split between about this many programs, which fill an H100 once."""


class TritonBlocks:
    def __init__(self, heads: Heads, layout: Layout) -> None:
        self._heads = heads
        self._layout = layout
        rows, self._tokens, self._heads_per_row, self._channels = heads.query.shape
        self._all_heads = rows * self._heads_per_row
        self._blocks = len(layout.order) // BLOCK
        self._width = triton.next_power_of_2(self._blocks)

        is_fp8 = heads.key.dtype.itemsize == 1
        self._tuning = FP8_ON_HOPPER if is_fp8 and has_copy_engine(heads.key.device) else ELSEWHERE

        all_tiles = self._all_heads * (self._blocks + self._blocks // BLOCK)
        key_tiles = heads.key.new_empty(all_tiles * BLOCK, self._channels)
        value_tiles = heads.value.new_empty(all_tiles * self._channels, BLOCK)
        mean_queries, mean_keys = self._empty(2, self._all_heads, self._blocks, self._channels)
        self._query_deviations = self._empty(rows, self._heads_per_row, len(layout.order))
        tiles.arrange[self._blocks, self._all_heads](
            heads.query, heads.key, heads.value, heads.key_counts, layout.order,
            key_tiles, value_tiles, mean_queries, mean_keys, self._query_deviations,
            self._tokens, self._heads_per_row, self._blocks, self._channels, num_warps=2,
        )  # fmt: skip
        self._scores = mean_queries @ mean_keys.mT
        self._key_tiles = _readable(key_tiles, [BLOCK, self._channels])
        self._value_tiles = _readable(value_tiles, [self._channels, BLOCK])

    def query_deviations(self) -> Tensor:
        return self._query_deviations[..., : self._layout.pooled_slots]

    def sample(self, slots: Tensor, counts: Tensor) -> Sampled:
        heads = self._heads
        layout = self._layout
        levels = len(counts)
        left_out = self._empty(self._all_heads, levels, SAMPLES, self._width, dtype=torch.int8)
        choosing.choose_for_samples[SAMPLES, levels, self._all_heads](
            self._scores, counts, slots, left_out,
            self._blocks, layout.pooled_blocks, self._width, num_warps=1,
        )  # fmt: skip

        splits = min(max(1, SAMPLE_PROGRAMS // (self._all_heads * levels)), MOST_SPLITS.value)
        log_totals = self._empty(*heads.score_scale.shape, levels, SAMPLES, splits)
        outputs = self._empty(*log_totals.shape, self._channels)
        samples.attend_samples[levels, splits, self._all_heads](
            heads.query, self._key_tiles, self._value_tiles, heads.score_scale, heads.key_counts,
            layout.order, slots, left_out, outputs, log_totals,
            self._tokens, self._heads_per_row, self._blocks, layout.pooled_blocks, layout.exact_blocks, splits,
            self._channels, self._width, **self._tuning.attend_samples,
        )  # fmt: skip

        squares = self._empty(*log_totals.shape[:-1])
        samples.compare_samples[SAMPLES, levels, self._all_heads](
            outputs, log_totals, heads.value_scale, heads.mean_value, squares, splits, self._channels, num_warps=1
        )
        return Sampled(squares[:, :, :-1], squares[:, :, -1:])

    def attend(self, counts: Tensor) -> Tensor:
        heads = self._heads
        layout = self._layout
        query_blocks = layout.pooled_blocks + layout.exact_blocks
        chosen_blocks = torch.empty_like(self._scores, dtype=torch.int16)
        left_out = torch.empty_like(self._scores, dtype=torch.int8)
        choosing.choose[query_blocks, self._all_heads](
            self._scores, counts, chosen_blocks, left_out,
            self._blocks, layout.pooled_blocks, self._width, num_warps=1,
        )  # fmt: skip

        output = torch.empty_like(heads.query, dtype=heads.output_dtype)
        attending.attend[(query_blocks * self._all_heads,)](
            heads.query, self._key_tiles, self._value_tiles, heads.score_scale, heads.value_scale, heads.key_counts,
            layout.order, counts, chosen_blocks, left_out, output,
            self._tokens, self._heads_per_row, self._all_heads, self._blocks, layout.pooled_blocks, layout.exact_blocks,
            self._channels, **self._tuning.attend,
        )  # fmt: skip
        return output

    def _empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._heads.query.new_empty(shape, dtype=dtype)


def _readable(buffer: Tensor, tile_shape: list[int]) -> Any:
    """From Hopper on, the copy engine fetches tiles by a descriptor. Earlier GPUs read through a pointer."""
    if has_copy_engine(buffer.device):
        return TensorDescriptor.from_tensor(buffer, tile_shape)
    return buffer


def has_copy_engine(device: torch.device) -> bool:
    return nvidia_capability(device) >= (9, 0)
