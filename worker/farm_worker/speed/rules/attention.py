"""The rule that gives attention to a faster kernel."""

from typing import Any

from torch.fx import Node

from farm_worker.speed.attention import KERNELS
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules.nodes import arguments, example, traced

SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def attention(node: Node, recipe: Recipe) -> Any:
    *heads, mask, dropout, causal, scale, grouped = arguments(node, *SDPA_ARGUMENTS)
    if not recipe.attention_kernel or mask or dropout or causal or grouped or isinstance(scale, Node):
        return None
    query, key, value = map(example, heads)
    if query.ndim != 4 or len({query.dtype, key.dtype, value.dtype}) > 1:
        return None
    if key.shape != value.shape or key.shape[:2] != query.shape[:2]:
        return None

    # Torch has the heads before the tokens, and the kernels have them after.
    kernel = KERNELS[recipe.attention_kernel]
    examples = (query.transpose(1, 2), key.transpose(1, 2))
    if not kernel.suits(*examples):
        return None
    channels = int(query.shape[-1])
    query, key, value = (traced(head).transpose(1, 2) for head in heads)
    if recipe.fp8_attention and kernel.in_fp8 and kernel.in_fp8.suits(*examples):
        return kernel.in_fp8.attend(query, key, value, scale or channels**-0.5, channels).transpose(1, 2)
    return kernel.attend(query, key, value, scale).transpose(1, 2)
