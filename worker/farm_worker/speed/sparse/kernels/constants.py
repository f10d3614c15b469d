"""The constants of the kernels. Triton lets them read no other kind of global."""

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
