"""Swaps faster kernels and formulas into a traced graph. It knows torch's functions, and no model."""

import operator
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import torch
from torch.fx import GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.nn import functional

from farm_worker.speed import formulas, fp8

SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
HALVES = (torch.float16, torch.bfloat16)
FLASH_FROM_KEYS, FP8_FROM_KEYS, FP8_FROM_CHANNELS = 2048, 8192, 1024
"""Below these, on an H100, the stock kernel is as fast."""
_tracer = lru_cache(1)(GraphAppendingTracer)


@dataclass(frozen=True)
class Kernels:
    flash: bool = False
    fp8_linear: bool = False
    fp8_attention: bool = False


def rewrite(module: GraphModule, kernels: Kernels) -> None:
    """Last to first, so that a rule sees what feeds its node as the model wrote it."""
    graph = module.graph
    for node in reversed(list(graph.nodes)):
        if node.users and (rule := RULES.get(node.target)):
            with graph.inserting_before(node):
                if (better := rule(node, kernels)) is not None:
                    node.replace_all_uses_with(better.to(_seen(node).dtype).node)
    for node in graph.nodes:
        node.meta.pop("in_fp8", None)
        node.meta.setdefault("example_value", None)  # without the key, the graph isn't cached on disk
    module.recompile()


def _seen(node: Any) -> Any:
    return node.meta["example_value"]


def _traced(value: Any) -> Any:
    return Proxy(value, _tracer(value.graph)) if isinstance(value, Node) else value


def _arguments(node: Node, *names: str) -> list[Any]:
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return [given.get(name) for name in names]


def _attention(node: Node, kernels: Kernels) -> Any:
    *heads, mask, dropout, causal, scale, grouped = _arguments(node, *SDPA_ARGUMENTS)
    query, key, value = map(_seen, heads)
    if not kernels.flash or mask or dropout or causal or grouped or isinstance(scale, Node):
        return None
    if {query.dtype, key.dtype, value.dtype} != {torch.bfloat16} or (channels := int(query.shape[-1])) % 8:
        return None
    if query.ndim != 4 or key.shape != value.shape or key.shape[:2] != query.shape[:2] or channels > 256:
        return None
    if key.shape[2] < FLASH_FROM_KEYS:
        return None
    q, k, v = (_traced(part).transpose(1, 2) for part in heads)
    if kernels.fp8_attention and channels in (64, 128, 256) and key.shape[2] >= FP8_FROM_KEYS:
        return fp8.attention(q, k, v, scale or channels**-0.5, channels).transpose(1, 2)
    return torch.ops.farm.flash.default(q, k, v, scale).transpose(1, 2)


def _suits_fp8(node: Node, kernels: Kernels) -> bool:
    """Only layers that act on tokens: one that acts on a row's single vector steers a whole block."""
    inputs, weight = _arguments(node, "input", "weight")
    if not kernels.fp8_linear or weight.op != "placeholder" or _seen(inputs).ndim < 3:
        return False
    return _seen(node).dtype in HALVES and all(n % 16 == 0 and n >= FP8_FROM_CHANNELS for n in _seen(weight).shape)


def _linear(node: Node, kernels: Kernels) -> Any:
    inputs, weight, bias = _arguments(node, "input", "weight", "bias")
    if _suits_fp8(node, kernels):
        return fp8.linear(*_quantized(inputs, kernels), _traced(weight), _traced(bias))
    parts = _side_by_side(inputs) if len(inputs.users) == 1 else []
    if not parts or any(_seen(part).dtype != _seen(weight).dtype for part in parts):
        return None
    widths = [int(_seen(part).shape[-1]) for part in parts]
    return formulas.linear_by_parts([*map(_traced, parts)], widths, _traced(weight), _traced(bias))


def _quantized(node: Node, kernels: Kernels) -> tuple[Any, Any]:
    """Once for all the layers that read it, such as query, key and value; unless it is ever changed in place."""
    if _seen(node)._version:
        return fp8.quantize(_traced(node), _bound(node, kernels))
    if "in_fp8" not in node.meta:
        with node.graph.inserting_before(min(node.users)):
            node.meta["in_fp8"] = fp8.quantize(_traced(node), _bound(node, kernels))
    return node.meta["in_fp8"]  # type: ignore[no-any-return]


def _side_by_side(node: Node) -> list[Node]:
    """The parts, if it joins them along their channels."""
    parts, axis = _arguments(node, "tensors", "dim")
    return list(parts) if node.target is torch.cat and axis in (-1, _seen(node).ndim - 1) else []


def _bound(node: Node, kernels: Kernels) -> Any:
    """For each token, a size that none of its channels exceeds. GELU never makes a value larger."""
    if _seen(node)._version:  # it was changed in place, so how it was made says nothing
        return fp8.largest(_traced(node))
    if node.target in (functional.dropout, functional.gelu):
        return _bound(_arguments(node, "input")[0], kernels)
    if node.target is functional.linear and _suits_fp8(node, kernels):
        return fp8.most_from_linear(*map(_traced, _arguments(node, "input", "weight", "bias")))
    if parts := _side_by_side(node):
        return reduce(torch.maximum, [_bound(part, kernels) for part in parts])
    return fp8.largest(_traced(node))


def _gelu(node: Node, kernels: Kernels) -> Any:
    source, form = _arguments(node, "input", "approximate")
    if form != "tanh":
        return None
    if source.target is functional.linear and len(source.users) == 1 and not _suits_fp8(source, kernels):
        layer = _arguments(source, "input", "weight", "bias")
        if None not in layer and _seen(node).is_cuda and all(_seen(part).dtype in HALVES for part in layer):
            return torch.ops.farm.linear_gelu.default(*map(_traced, layer))
    return formulas.gelu(_traced(source))


def _layer_norm(node: Node, kernels: Kernels) -> Any:
    inputs, shape, *rest, eps = _arguments(node, "input", "normalized_shape", "weight", "bias", "eps")
    return formulas.layer_norm(*map(_traced, (inputs, *rest, eps or 1e-5))) if len(shape) == 1 else None


def _group_norm(node: Node, kernels: Kernels) -> Any:
    inputs, groups, weight, bias, eps = _arguments(node, "input", "num_groups", "weight", "bias", "eps")
    if _seen(inputs).ndim != 4 or weight is None or bias is None:
        return None
    channels = int(_seen(inputs).shape[1])
    return formulas.group_norm(*map(_traced, (inputs, groups, channels, weight, bias, eps or 1e-5)))


def _rotary(node: Node, kernels: Kernels) -> Any:
    """Matches `out[..., 0::2] = a * cos - b * sin` and `out[..., 1::2] = a * sin + b * cos`, then `out.type_as(x)`.

    Here a and b are the even and the odd channels of x.
    """
    out, heads = _arguments(node, "self", "other")
    writes = [user.args[1:] for user in out.users if user.target is operator.setitem]
    if out.target is not torch.empty_like or out.args != (heads,) or _seen(heads).dtype != torch.bfloat16:
        return None
    if [place for place, _ in writes] != [(..., slice(0, None, 2)), (..., slice(1, None, 2))]:
        return None
    match [_formula(value, 2) for _, value in writes]:
        case [(operator.sub, (operator.mul, a, cos), (operator.mul, b, sin)), second]:
            halves = [(operator.getitem, ("unbind", ("unflatten", heads, -1, (-1, 2)), -1), half) for half in (0, 1)]
            turned = (operator.add, (operator.mul, a, sin), (operator.mul, b, cos))
            if second == turned and [_formula(a, 3), _formula(b, 3)] == halves:
                return formulas.rotate_pairs(*map(_traced, (heads, cos, sin)))
    return None


def _formula(value: Any, depth: int) -> Any:
    if not isinstance(value, Node) or not depth:
        return value
    return value.target, *(_formula(argument, depth - 1) for argument in value.args)


RULES: dict[Any, Any] = {
    functional.scaled_dot_product_attention: _attention,
    functional.linear: _linear,
    functional.gelu: _gelu,
    functional.layer_norm: _layer_norm,
    functional.group_norm: _group_norm,
    "type_as": _rotary,
}
