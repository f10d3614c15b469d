"""The rule that gives attention to a faster kernel."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from farm_worker.speed import formulas, unet_operators
from farm_worker.speed.attention import KERNELS
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules.masks import padding_of
from farm_worker.speed.rules.nodes import arguments, example, traced
from farm_worker.speed.sparse import attention as sparse_attention

SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")


def attention(node: Node, recipe: Recipe) -> Any:
    *heads, mask, dropout, causal, scale = arguments(node, *SDPA_ARGUMENTS)
    if dropout or causal or not _is_usual_scale(scale) or not _are_plain(*map(example, heads)):
        return None

    # Torch has the heads before the tokens, and the kernels have them after.
    query, key = (example(head).transpose(1, 2) for head in heads[:2])
    attend = _choose_kernel(recipe, query, key, scale, masked=mask is not None)
    if attend is None:
        return None
    tokens_first = [traced(head).transpose(1, 2) for head in heads]
    if mask is None:
        return attend(*tokens_first).transpose(1, 2)
    if padding := padding_of(mask):
        return formulas.attend_to_visible(attend, tokens_first, padding.queries, padding.keys).transpose(1, 2)
    return None


def _is_usual_scale(scale: Node | float | None) -> bool:
    """The kernels take a constant above zero, or None for the default."""
    return scale is None or (not isinstance(scale, Node) and scale > 0)


def _are_plain(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether each head of the query has a key and a value of its own, of its dtype and width."""
    if query.ndim != 4 or len({query.dtype, key.dtype, value.dtype}) > 1:
        return False
    return key.shape == value.shape and key.shape[:2] == query.shape[:2]


def _choose_kernel(recipe: Recipe, query: Tensor, key: Tensor, scale: float | None, *, masked: bool) -> Any:
    """A function of the query, key and value, or None if torch's own kernel is the best."""
    if attend := sparse_attention.choose(recipe, query, key, scale):
        return attend
    if recipe.rewrites and not masked and unet_operators.suits_narrow_attention(query, key):
        return partial(torch.ops.farm.narrow_attention.default, scale=scale or int(query.shape[-1]) ** -0.5)
    if not recipe.attention_kernel:
        return None
    kernel = KERNELS[recipe.attention_kernel]
    if not kernel.suits(query, key) or (masked and not kernel.takes_key_counts):
        return None
    channels = int(query.shape[-1])
    if recipe.fp8_attention and kernel.in_fp8 and kernel.in_fp8.suits(query, key):
        return partial(kernel.in_fp8.attend, scale=scale or channels**-0.5, channels=channels)
    return partial(kernel.attend, scale=scale)
