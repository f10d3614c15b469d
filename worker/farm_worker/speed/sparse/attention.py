"""Sparse attention as an operator that compiled code calls in place of the dense kernel.

It is that kernel, bit for bit, unless `scope.sparse_over` lets it be more. So one compiled graph serves every step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.library import custom_op
from torch.nn.functional import scaled_dot_product_attention

from farm_worker.speed import flash_attention
from farm_worker.speed.attention import KERNELS
from farm_worker.speed.flash_attention import Fp8Heads
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.sparse import checked, scope, support
from farm_worker.speed.sparse.heads import Heads, output_dtype
from farm_worker.speed.sparse.layout import layout_of

CHANNELS = (64, 128)
DTYPES = (torch.bfloat16, torch.float16)


def choose(recipe: Recipe, query: Tensor, key: Tensor, scale: float | None) -> Callable[..., Tensor] | None:
    """The function to trace in place of an attention, if there is one. The query and key have no values."""
    if not recipe.sparse_attention or query.dtype not in DTYPES:
        return None
    channels = int(query.shape[-1])
    # Code is compiled anew where heads become long anyway. The scope decides by their real length.
    if channels not in CHANNELS or not flash_attention.are_long(query, key):
        return None
    kernel = recipe.attention_kernel
    if kernel and not (KERNELS[kernel].suits(query, key) and KERNELS[kernel].takes_key_counts):
        kernel = None
    in_fp8 = recipe.fp8_attention and query.dtype == torch.bfloat16
    return partial(attend_in_fp8 if in_fp8 else attend, scale=scale or channels**-0.5, kernel=kernel)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    kernel: str | None,
    key_counts: Tensor | None = None,
) -> Tensor:
    """Attention in 16 bits, on traced values. `kernel` names the dense one, if it isn't torch's own."""
    output: Tensor = torch.ops.farm.sparse_attention.default([query, key, value], [], scale, kernel, key_counts)
    return output


def attend_in_fp8(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    kernel: str | None,
    key_counts: Tensor | None = None,
) -> Tensor:
    """The same in FP8. Where the dense kernel has no FP8, as on Ada, it gets the heads as they are."""
    in_fp8 = flash_attention.quantize_heads(query, key, value)
    has_fp8 = kernel is not None and KERNELS[kernel].in_fp8 is not None
    plain = [] if has_fp8 else [query, key, value - in_fp8.mean_value.bfloat16()]
    output: Tensor = torch.ops.farm.sparse_attention.default(plain, list(in_fp8), scale, kernel, key_counts)
    return output + in_fp8.mean_value


@dataclass(frozen=True)
class _Inputs:
    plain: list[Tensor]
    """The query, key and value in 16 bits, or nothing."""
    in_fp8: Fp8Heads | None
    scale: float
    kernel: str | None
    key_counts: Tensor | None

    def for_sparse_kernel(self) -> Heads:
        query, key, value = (heads.contiguous() for heads in (self.in_fp8 or self.plain)[:3])
        rows, tokens, heads, channels = query.shape
        key_counts = self.key_counts
        if key_counts is None:
            key_counts = query.new_full([rows], tokens, dtype=torch.int32)
        if self.in_fp8 is None:
            ones = query.new_ones(rows, heads, dtype=torch.float32)
            return Heads(query, key, value, ones * self.scale, ones, key_counts)
        score_scale = self.in_fp8.query_scale * self.in_fp8.key_scale * (self.scale / channels)
        value_scale = self.in_fp8.value_scale.contiguous()
        mean_value = self.in_fp8.mean_value.contiguous()
        return Heads(query, key, value, score_scale.contiguous(), value_scale, key_counts, mean_value)

    def attend_densely(self, rows: slice = slice(None), heads: Tensor | None = None) -> Tensor:
        key_counts = None if self.key_counts is None else self.key_counts[rows]
        if self.in_fp8 and not self.plain:
            query, key, value = (_select(tensor[rows], 2, heads) for tensor in self.in_fp8[:3])
            head_scales = [_select(tensor[rows], 1, heads) for tensor in self.in_fp8[3:6]]
            scale = self.scale / query.shape[-1]
            output: Tensor = flash_attention.flash(query, key, value, scale, *head_scales, key_counts)
            return output
        query, key, value = (_select(tensor[rows], 2, heads) for tensor in self.plain)
        if self.kernel is None:
            return _attend_by_torch(query, key, value, self.scale, key_counts)
        return KERNELS[self.kernel].attend(query, key, value, scale=self.scale, key_counts=key_counts)


def _select(tensor: Tensor, axis: int, heads: Tensor | None) -> Tensor:
    return tensor if heads is None else tensor.index_select(axis, heads)


def _attend_by_torch(query: Tensor, key: Tensor, value: Tensor, scale: float, key_counts: Tensor | None) -> Tensor:
    mask = None
    if key_counts is not None:
        mask = torch.arange(key.shape[1], device=key.device) < key_counts[:, None, None, None]
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    return scaled_dot_product_attention(query, key, value, mask, scale=scale).transpose(1, 2).contiguous()


@custom_op("farm::sparse_attention", mutates_args=())
def sparse_attention(
    plain: list[Tensor],
    in_fp8: list[Tensor],
    scale: float,
    kernel: str | None,
    key_counts: Tensor | None,
) -> Tensor:
    inputs = _Inputs(plain, Fp8Heads(*in_fp8) if in_fp8 else None, scale, kernel, key_counts)
    query, key, *_ = plain or in_fp8
    allowed = scope.current.get()
    if allowed is None or query.shape != key.shape or not allowed.grid.explains(key.shape[1]):
        return inputs.attend_densely()
    if allowed.skips_check(heads=key.shape[0] * key.shape[2]):
        return inputs.attend_densely()
    try:
        with torch.autocast(key.device.type, enabled=False):
            heads = inputs.for_sparse_kernel()
            if key.is_cuda:
                support.try_kernels(key.device, heads.key.dtype, key.shape[-1])
            layout = layout_of(allowed.grid, key.shape[1], key.device)
            return checked.attend(heads, layout, inputs.attend_densely, allowed)
    except Exception as error:  # Triton's errors share no class with torch's
        raise scope.SparseAttentionFailed from error


@sparse_attention.register_fake
def _(plain: list[Tensor], in_fp8: list[Tensor], *_: object) -> Tensor:
    query = (plain or in_fp8)[0]
    return query.new_empty(query.shape, dtype=output_dtype(query))
