"""The rule that gives a linear layer and its GELU gate to one kernel."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from farm_worker.speed import fp8, unet_operators
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules.nodes import arguments, example, expression, traced


def geglu(node: Node, recipe: Recipe) -> Any:
    layer = _gated_layer(node)
    if layer is None:
        return None
    inputs, weight, bias = arguments(layer, "input", "weight", "bias")
    if bias is None or len({example(part).dtype for part in (inputs, weight, bias, layer)}) > 1:
        return None
    if recipe.fp8_linear and fp8.suits(example(weight)):
        return None
    if not (_has_a_value_for_each_output(bias, layer) and unet_operators.suits_geglu(example(weight))):
        return None
    return torch.ops.farm.linear_geglu.default(traced(inputs), traced(weight), traced(bias))


def _has_a_value_for_each_output(bias: Node, layer: Node) -> bool:
    """The kernel reads them one after another, where torch would also broadcast or stride."""
    return bool(example(bias).shape == example(layer).shape[-1:] and example(bias).is_contiguous())


def _gated_layer(node: Node) -> Node | None:
    """The linear layer, if the node is the first half of its output times the exact GELU of the second."""
    values, gates = arguments(node, "a", "b")
    match expression(values, depth=1), expression(gates, depth=2):
        case (operator.getitem, Node() as halves, 0), (functional.gelu, (operator.getitem, same_halves, 1), *_):
            _, form = arguments(gates, "input", "approximate")
        case _:
            return None
    if halves is not same_halves or halves.target != "chunk" or form not in (None, "none"):
        return None
    layer, chunks, axis = arguments(halves, "input", "chunks", "dim")
    is_halved = chunks == 2 and axis == -1 and len(layer.users) == 1
    return layer if is_halved and layer.target is functional.linear else None
