"""Attention in a split call: a backend of diffusers', whose one operator exchanges heads where that is needed.

The operator's output has its query's shape. So compiled code knows nothing of ranks, and serves any number of them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain

import torch
from diffusers.models.attention_dispatch import _AttentionBackendRegistry, dispatch_attention_fn
from torch import Tensor
from torch.library import custom_op
from torch.nn.functional import scaled_dot_product_attention

from farm_worker.speed.recipe import Recipe
from farm_worker.speed.regions import compile_by
from farm_worker.speed.sequence import exchange, scope
from farm_worker.speed.sequence.errors import Unsplittable
from farm_worker.speed.sequence.scope import Scope, is_shared
from farm_worker.speed.sequence.shares import even_shares
from farm_worker.speed.sparse import scope as sparse_scope

BACKEND = "farm_sequence"
USUAL_BACKEND = _AttentionBackendRegistry.get_active_backend()[0]


@contextmanager
def as_backend() -> Iterator[None]:
    """Send all of diffusers' attention to `split_attention`.

    Torch 2.11 doesn't check which backend is active, so `Recipe.for_compiler` keeps the compiled code apart.
    """
    _AttentionBackendRegistry.set_active_backend(BACKEND)
    try:
        yield
    finally:
        _AttentionBackendRegistry.set_active_backend(USUAL_BACKEND)


def _backend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = (heads.to(dtype) for heads in (query, key, value))
    output: Tensor = torch.ops.farm.split_attention.default(query, key, value, attn_mask, is_causal, scale)
    return output


_AttentionBackendRegistry.register(BACKEND)(_backend)


@custom_op("farm::split_attention", mutates_args=())
def split_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
) -> Tensor:
    call = scope.current.get()
    assert call, "the backend is active only inside a split call"
    if causal or key.shape[2] != query.shape[2]:
        raise Unsplittable("Its attention is causal, or its heads share keys.")
    mask = _in_four_axes(mask, query, key)
    step = f"attention with {query.shape[0]} rows of {query.shape[2]} heads"
    query_lengths, key_lengths = call.lengths_by_rank(step, [query.shape[1], key.shape[1]])
    if not is_shared(key_lengths):
        return _attend(call, query, key, value, mask, scale).contiguous()

    heads = query.shape[2]
    mask = _mask_for_own_heads(call, mask, key_lengths, heads)
    own = exchange.scatter_heads(call.group, [query, key, value], [query_lengths, key_lengths, key_lengths])
    streams = call.streams_in(key.shape[1])
    if sparse_scope.current.get() and len(streams) > 1 and query_lengths == key_lengths:
        output = _attend_stream_by_stream(call, own, mask, scale, streams)
    else:
        output = _attend(call, own[0], own[1], own[2], mask, scale)
    del own
    call.meet("the end of an attention", None)  # a rank may have had to compile for it
    return exchange.gather_heads(call.group, output, query_lengths, heads)


@split_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:-1], value.shape[-1])


def _in_four_axes(mask: Tensor | None, query: Tensor, key: Tensor) -> Tensor | None:
    """Diffusers reads a mask of rows by keys as such. Any other is broadcast as torch does."""
    if mask is None:
        return None
    if mask.shape == (query.shape[0], key.shape[1]):
        return mask[:, None, None]
    return mask[(None,) * (4 - mask.ndim)]


def _mask_for_own_heads(call: Scope, mask: Tensor | None, key_lengths: list[int], heads: int) -> Tensor | None:
    if mask is None:
        return None
    if mask.shape[2] != 1 or mask.shape[3] != key_lengths[call.group.rank]:
        raise Unsplittable("Its attention has a mask that does more than hide keys.")
    whole = exchange.gather_tokens(call.group, mask, 3, key_lengths)
    if whole.shape[1] == 1:
        return whole
    own: Tensor = whole.split(even_shares(heads, call.group.size), 1)[call.group.rank]
    return own


def _attend_stream_by_stream(
    call: Scope,
    heads: list[Tensor],
    mask: Tensor | None,
    scale: float | None,
    streams: list[list[int]],
) -> Tensor:
    """Attend with the prompt's tokens and the picture's each in one run, as sparse attention needs them.

    They arrive rank by rank, with each rank's share of the prompt between the picture's.
    """
    lengths = list(chain(*zip(*streams, strict=True)))
    if sum(lengths) != heads[0].shape[1]:
        return _attend(call, heads[0], heads[1], heads[2], mask, scale)
    pieces = torch.arange(sum(lengths), device=heads[0].device).split(lengths)
    order = torch.cat([piece for stream in range(len(streams)) for piece in pieces[stream :: len(streams)]])
    query, key, value = (tensor.index_select(1, order) for tensor in heads)
    output = _attend(call, query, key, value, None if mask is None else mask.index_select(3, order), scale)
    return torch.empty_like(output).index_copy_(1, order, output)


def _attend(call: Scope, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """Attention by the block's own kernel."""
    if not query.shape[2]:  # there are more ranks than heads
        return query.new_empty(*query.shape[:-1], value.shape[-1])
    recipe = call.recipe.for_block(call.block)
    if recipe.attention_backend:
        output: Tensor = dispatch_attention_fn(query, key, value, mask, scale=scale, backend=recipe.attention_backend)
        return output
    if not (recipe.attention_kernel or recipe.sparse_attention):
        return _attend_by_torch(query, key, value, mask, scale)
    # Without their bases, views compile once for every size.
    tensors = [heads.detach() for heads in (query, key, value)]
    for heads in tensors:
        torch._dynamo.mark_static(heads, [2, 3])
    # Torch excludes this key in a graph's first run only, and would compile again for the second.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return _compiled(recipe.for_compiler)(*tensors, None if mask is None else mask.detach(), scale)


@cache
def _compiled(recipe: Recipe) -> Callable[..., Tensor]:
    """The rewrites choose its kernel, as they do inside a block."""
    return compile_by(recipe, _attend_by_torch)


def _attend_by_torch(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    query, key, value = (heads.transpose(1, 2) for heads in (query, key, value))
    return scaled_dot_product_attention(query, key, value, mask, scale=scale).transpose(1, 2)
