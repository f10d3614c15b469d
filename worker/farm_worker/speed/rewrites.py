"""Swaps faster kernels and formulas into a traced graph. It knows torch's functions, and no model.

A rule takes a node, and returns a traced value to replace it with, or None to leave it.
"""

import operator
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any

import torch
from torch.fx import GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.nn import functional

from farm_worker.speed import attention, formulas, fp8
from farm_worker.speed.recipe import Recipe

SDPA_ARGUMENTS = (
    "query",
    "key",
    "value",
    "attn_mask",
    "dropout_p",
    "is_causal",
    "scale",
    "enable_gqa",
)
HALF_DTYPES = (torch.float16, torch.bfloat16)
FP8_FROM_CHANNELS = 1024
"""Below this, on an H100, the stock kernel is as fast."""
DEFAULT_EPS = 1e-5
_tracer = lru_cache(1)(GraphAppendingTracer)


def rewrite(module: GraphModule, recipe: Recipe) -> None:
    """Apply the rules from the last node to the first, so that each sees its inputs as the model wrote them."""
    graph = module.graph
    for node in reversed(list(graph.nodes)):
        rule = RULES.get(node.target)
        if rule is None or not node.users:
            continue
        with graph.inserting_before(node):
            replacement = rule(node, recipe)
            if replacement is not None:
                node.replace_all_uses_with(replacement.to(_example(node).dtype).node)
    for node in graph.nodes:
        node.meta.pop("in_fp8", None)
        node.meta.setdefault(
            "example_value",
            None,
        )  # without the key, the graph isn't cached on disk
    module.recompile()


def _example(node: Any) -> Any:
    """A tensor with the node's shape and dtype, and no values."""
    return node.meta["example_value"]


def _traced(value: Any) -> Any:
    return Proxy(value, _tracer(value.graph)) if isinstance(value, Node) else value


def _arguments(node: Node, *names: str) -> list[Any]:
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return [given.get(name) for name in names]


def _is_changed_in_place(node: Node) -> bool:
    return bool(_example(node)._version)


def _attention(node: Node, recipe: Recipe) -> Any:
    *heads, mask, dropout, causal, scale, grouped = _arguments(node, *SDPA_ARGUMENTS)
    if not recipe.attention_kernel or mask or dropout or causal or grouped or isinstance(scale, Node):
        return None
    query, key, value = map(_example, heads)
    if query.ndim != 4 or len({query.dtype, key.dtype, value.dtype}) > 1:
        return None
    if key.shape != value.shape or key.shape[:2] != query.shape[:2]:
        return None

    # Torch has the heads before the tokens, and the kernels have them after.
    kernel = attention.KERNELS[recipe.attention_kernel]
    examples = (query.transpose(1, 2), key.transpose(1, 2))
    if not kernel.suits(*examples):
        return None
    channels = int(query.shape[-1])
    query, key, value = (_traced(head).transpose(1, 2) for head in heads)
    if recipe.fp8_attention and kernel.in_fp8 and kernel.in_fp8.suits(*examples):
        return kernel.in_fp8.attend(query, key, value, scale or channels**-0.5, channels).transpose(
            1,
            2,
        )
    return kernel.attend(query, key, value, scale).transpose(1, 2)


def _linear(node: Node, recipe: Recipe) -> Any:
    inputs, weight, bias = _arguments(node, "input", "weight", "bias")
    if _suits_fp8(node, recipe):
        return fp8.linear(*_quantized(inputs, recipe), _traced(weight), _traced(bias))
    parts = _concatenated_parts(inputs)
    if not parts or len(inputs.users) != 1:
        return None
    if any(_example(part).dtype != _example(weight).dtype for part in parts):
        return None
    widths = [int(_example(part).shape[-1]) for part in parts]
    return formulas.linear_by_parts([*map(_traced, parts)], widths, _traced(weight), _traced(bias))


def _suits_fp8(node: Node, recipe: Recipe) -> bool:
    """Only layers that act on tokens do: one that acts on a row's single vector steers a whole block."""
    inputs, weight = _arguments(node, "input", "weight")
    if not recipe.fp8_linear or weight.op != "placeholder" or _example(inputs).ndim < 3:
        return False
    if _example(node).dtype not in HALF_DTYPES:
        return False
    return all(side % 16 == 0 and side >= FP8_FROM_CHANNELS for side in _example(weight).shape)


def _quantized(node: Node, recipe: Recipe) -> tuple[Any, Any]:
    """Quantize a value once for all the layers that read it, such as query, key and value."""
    if _is_changed_in_place(node):
        return fp8.quantize(_traced(node), _bound(node, recipe))
    if "in_fp8" not in node.meta:
        with node.graph.inserting_before(min(node.users)):
            node.meta["in_fp8"] = fp8.quantize(_traced(node), _bound(node, recipe))
    return node.meta["in_fp8"]  # type: ignore[no-any-return]


def _concatenated_parts(node: Node) -> list[Node]:
    """The tensors that a node joins along their channels, if it does."""
    parts, axis = _arguments(node, "tensors", "dim")
    if node.target is torch.cat and axis in (-1, _example(node).ndim - 1):
        return list(parts)
    return []


def _bound(node: Node, recipe: Recipe) -> Any:
    """For each token, a size that none of its channels exceeds."""
    if _is_changed_in_place(node):  # how it was made says nothing
        return fp8.largest(_traced(node))
    if node.target in (functional.dropout, functional.gelu):  # neither makes a value larger
        return _bound(_arguments(node, "input")[0], recipe)
    if node.target is functional.linear and _suits_fp8(node, recipe):
        return fp8.bound_of_linear(*map(_traced, _arguments(node, "input", "weight", "bias")))
    if parts := _concatenated_parts(node):
        return reduce(torch.maximum, [_bound(part, recipe) for part in parts])
    return fp8.largest(_traced(node))


def _gelu(node: Node, recipe: Recipe) -> Any:
    source, form = _arguments(node, "input", "approximate")
    if form != "tanh":
        return None
    if source.target is functional.linear and len(source.users) == 1 and not _suits_fp8(source, recipe):
        layer = _arguments(source, "input", "weight", "bias")
        in_half = None not in layer and all(_example(tensor).dtype in HALF_DTYPES for tensor in layer)
        if in_half and _example(node).is_cuda:
            return torch.ops.farm.linear_gelu.default(*map(_traced, layer))
    return formulas.gelu(_traced(source))


def _layer_norm(node: Node, recipe: Recipe) -> Any:
    inputs, shape, weight, bias, eps = _arguments(
        node,
        "input",
        "normalized_shape",
        "weight",
        "bias",
        "eps",
    )
    if len(shape) != 1:
        return None
    return formulas.layer_norm(*map(_traced, (inputs, weight, bias, eps or DEFAULT_EPS)))


def _group_norm(node: Node, recipe: Recipe) -> Any:
    inputs, groups, weight, bias, eps = _arguments(
        node,
        "input",
        "num_groups",
        "weight",
        "bias",
        "eps",
    )
    if _example(inputs).ndim != 4 or weight is None or bias is None:
        return None
    channels = int(_example(inputs).shape[1])
    return formulas.group_norm(
        *map(_traced, (inputs, groups, channels, weight, bias, eps or DEFAULT_EPS)),
    )


def _rotary(node: Node, recipe: Recipe) -> Any:
    """Matches a rotary embedding that is written like this:

    even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
    out = torch.empty_like(heads)
    out[..., 0::2] = even * cos - odd * sin
    out[..., 1::2] = even * sin + odd * cos
    out.type_as(heads)
    """
    out, heads = _arguments(node, "self", "other")
    if out.target is not torch.empty_like or out.args != (heads,) or _example(heads).dtype != torch.bfloat16:
        return None
    writes = [user.args[1:] for user in out.users if user.target is operator.setitem]
    if [place for place, _ in writes] != [(..., slice(0, None, 2)), (..., slice(1, None, 2))]:
        return None
    match [_expression(value, depth=2) for _, value in writes]:
        case [(operator.sub, (operator.mul, even, cos), (operator.mul, odd, sin)), second]:
            if second != (operator.add, (operator.mul, even, sin), (operator.mul, odd, cos)):
                return None
            pairs = ("unbind", ("unflatten", heads, -1, (-1, 2)), -1)
            halves = [_expression(even, depth=3), _expression(odd, depth=3)]
            if halves == [(operator.getitem, pairs, 0), (operator.getitem, pairs, 1)]:
                return formulas.rotate_pairs(*map(_traced, (heads, cos, sin)))
    return None


def _expression(value: Any, depth: int) -> Any:
    """How a value was made, as nested tuples of a function and its arguments."""
    if not isinstance(value, Node) or not depth:
        return value
    return value.target, *(_expression(argument, depth - 1) for argument in value.args)


RULES: dict[Any, Callable[[Node, Recipe], Any]] = {
    functional.scaled_dot_product_attention: _attention,
    functional.linear: _linear,
    functional.gelu: _gelu,
    functional.layer_norm: _layer_norm,
    functional.group_norm: _group_norm,
    "type_as": _rotary,
}
