"""The rules for linear layers, and for the activations that follow them."""

from functools import reduce
from typing import Any

import torch
from torch.fx import Node
from torch.nn import functional

from farm_worker.speed import formulas, fp8
from farm_worker.speed.fp8 import HALF_DTYPES
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules.in_place import is_changed
from farm_worker.speed.rules.nodes import arguments, example, traced

TOKEN_AXIS = -2
QUANTIZED = "in_fp8"
"""The key, in a node's `meta`, of its value in FP8."""


def linear_in_fp8(node: Node, recipe: Recipe) -> Any:
    if not _suits_fp8(node, recipe):
        return None
    inputs, weight, bias = arguments(node, "input", "weight", "bias")
    return fp8.linear(*_quantized(inputs, recipe), traced(weight), traced(bias))


def linear_by_parts(node: Node, recipe: Recipe) -> Any:
    inputs, weight, bias = arguments(node, "input", "weight", "bias")
    parts = _concatenated_parts(inputs)
    if not parts or len(inputs.users) != 1 or example(weight).ndim != 2:
        return None
    if example(node).dtype == torch.float16:  # a part's product could overflow where the whole one doesn't
        return None
    if any(example(part).dtype != example(weight).dtype for part in parts):
        return None
    widths = [int(example(part).shape[-1]) for part in parts]
    return formulas.linear_by_parts([*map(traced, parts)], widths, traced(weight), traced(bias))


def gelu(node: Node, recipe: Recipe) -> Any:
    source, form = arguments(node, "input", "approximate")
    if form != "tanh":
        return None
    if _takes_an_activation(source, recipe):
        inputs, weight, bias = map(traced, arguments(source, "input", "weight", "bias"))
        return torch.ops.farm.linear_gelu.default(inputs.contiguous(), weight, bias)
    return formulas.gelu(traced(source))


def _takes_an_activation(node: Node, recipe: Recipe) -> bool:
    """Whether it is a linear layer to whose output cuBLAS can apply one."""
    if node.target is not functional.linear or len(node.users) != 1 or _suits_fp8(node, recipe):
        return False
    layer = arguments(node, "input", "weight", "bias")
    if None in layer or not example(node).is_cuda:
        return False
    return all(example(tensor).dtype in HALF_DTYPES for tensor in layer)


def _suits_fp8(node: Node, recipe: Recipe) -> bool:
    """All of a weight's layers do, or none: the device may hold only its FP8 form."""
    _, weight = arguments(node, "input", "weight")
    if not recipe.fp8_linear or weight.op != "placeholder" or not fp8.suits(example(weight)):
        return False
    return all(_acts_on_tokens_in_half(user) for user in weight.users if user.target is functional.linear)


def _acts_on_tokens_in_half(layer: Node) -> bool:
    """A layer that acts on a row's single vector steers a whole block, so it keeps its precision."""
    return example(layer).ndim >= 3 and example(layer).dtype in HALF_DTYPES


def _quantized(node: Node, recipe: Recipe) -> tuple[Any, Any]:
    """Quantize a value once for all the layers that read it, such as query, key and value."""
    if is_changed(node):
        return _quantize(node, recipe)
    if QUANTIZED not in node.meta:
        with node.graph.inserting_before(min(node.users)):
            node.meta[QUANTIZED] = _quantize(node, recipe)
    return node.meta[QUANTIZED]  # type: ignore[no-any-return]


def _quantize(node: Node, recipe: Recipe) -> tuple[Any, Any]:
    runs = [fp8.quantize(traced(run), _bound(run, recipe)) for run in _runs_of_tokens(node)]
    return _joined([values for values, _ in runs]), _joined([scale for _, scale in runs])


def _runs_of_tokens(node: Node) -> list[Node]:
    """The tensors that a node joins along their tokens, such as a prompt and a video, or else the node alone.

    Work on each is fused with what made it. On the whole, the compiler would compute every run for every token.
    """
    runs, axis = arguments(node, "tensors", "dim")
    if node.target is not torch.cat or axis not in (TOKEN_AXIS, example(node).ndim + TOKEN_AXIS):
        return [node]
    if _is_or_reads_changed(node) or any(example(run).ndim != example(node).ndim for run in runs):
        return [node]
    return list(runs)


def _joined(runs: list[Any]) -> Any:
    return runs[0] if len(runs) == 1 else torch.cat(runs, TOKEN_AXIS)


def _is_or_reads_changed(node: Node) -> bool:
    """If so, how it was made says nothing of what it holds."""
    return any(map(is_changed, [node, *node.all_input_nodes]))


def _concatenated_parts(node: Node) -> list[Node]:
    """The tensors that a node joins along their channels, if it does."""
    parts, axis = arguments(node, "tensors", "dim")
    if node.target is torch.cat and axis in (-1, example(node).ndim - 1):
        return list(parts)
    return []


def _makes_no_value_larger(node: Node) -> bool:
    """Dropout that is on scales up the values that it keeps."""
    if node.target is functional.dropout:
        _, share, training = arguments(node, "input", "p", "training")
        return training is False or share == 0
    return node.target is functional.gelu


def _bound(node: Node, recipe: Recipe) -> Any:
    """For each token, a size that none of its channels exceeds."""
    if _is_or_reads_changed(node):
        return fp8.largest(traced(node))
    if _makes_no_value_larger(node):
        return _bound(arguments(node, "input")[0], recipe)
    if node.target is functional.linear and _suits_fp8(node, recipe):
        inputs, weight, bias = arguments(node, "input", "weight", "bias")
        length = _joined([fp8.length(traced(run)) for run in _runs_of_tokens(inputs)])
        return fp8.bound_of_linear(length, traced(weight), traced(bias))
    if parts := _concatenated_parts(node):
        return reduce(torch.maximum, [_bound(part, recipe) for part in parts])
    return fp8.largest(traced(node))
