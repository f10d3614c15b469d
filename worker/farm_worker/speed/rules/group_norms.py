"""The rules for group norms. A kernel also takes on the offsets before one, and the SiLU after it."""

import operator
from functools import reduce
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from farm_worker.speed import unet_operators
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules import norms
from farm_worker.speed.rules.nodes import arguments, example, traced


def group_norm(node: Node, recipe: Recipe) -> Any:
    return _by_kernel(node, silu=False) if _suits_kernel(node) else norms.group_norm(node, recipe)


def silu(node: Node, recipe: Recipe) -> Any:
    [source] = arguments(node, "input")
    if source.target is functional.group_norm and len(source.users) == 1 and _suits_kernel(source):
        return _by_kernel(source, silu=True)
    return None


def _suits_kernel(norm: Node) -> bool:
    """Under autocast, a norm's output is wider than its input."""
    inputs, _, weight, bias = arguments(norm, "input", "num_groups", "weight", "bias")
    pictures = example(inputs)
    if pictures.ndim != 4 or weight is None or bias is None or example(norm).dtype != pictures.dtype:
        return False
    return unet_operators.suits_group_norm(pictures)


def _by_kernel(norm: Node, *, silu: bool) -> Any:
    inputs, groups, weight, bias, eps = arguments(norm, "input", "num_groups", "weight", "bias", "eps")
    pictures, addends = _without_offsets(inputs)
    offsets = None
    if addends:
        offsets = reduce(torch.add, [addend.float() for addend in addends]).expand(pictures.size(0), -1)
    settings = map(traced, (groups, weight, bias, norms.DEFAULT_EPS if eps is None else eps))
    output = torch.ops.farm.group_norm.default(pictures.permute(0, 2, 3, 1), offsets, *settings, silu)
    return output.permute(0, 3, 1, 2)


def _without_offsets(node: Node) -> tuple[Any, list[Any]]:
    """The pictures, and what was last added to whole channels of them, such as a bias or the timestep's embedding.

    Adding those first would take a pass over the pictures.
    """
    if node.target is operator.add and len(node.users) == 1 and _adds_to_channels(node):
        source, addend = arguments(node, "a", "b")
        pictures, addends = _without_offsets(source)
        return pictures, [*addends, traced(addend).flatten(1)]
    if node.target is torch.conv2d and len(node.users) == 1 and not node.kwargs:
        source, weight, bias = arguments(node, "input", "weight", "bias")
        if bias is not None:
            return torch.conv2d(*map(traced, (source, weight, None, *node.args[3:]))), [traced(bias)]
    return traced(node), []


def _adds_to_channels(node: Node) -> bool:
    parts = [example(part) for part in node.args if isinstance(part, Node)]
    if len(parts) != 2 or not all(isinstance(part, torch.Tensor) and part.ndim == 4 for part in parts):
        return False
    pictures, addend = parts
    sizes = [*zip(pictures.shape, example(node).shape, strict=True)]
    sizes += zip(addend.shape[1:], (pictures.shape[1], 1, 1), strict=True)
    return pictures.dtype == addend.dtype and all(statically_known_true(size == wanted) for size, wanted in sizes)
