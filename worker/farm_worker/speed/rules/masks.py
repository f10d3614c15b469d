"""Recognises attention masks that only hide padding, from how they were made.

Such a mask is boolean, the same for all heads, and hides whole keys, whole queries or both.
"""

import operator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from farm_worker.speed.rules.in_place import is_changed
from farm_worker.speed.rules.nodes import arguments, example, traced

HEADS = -3
QUERIES = -2
KEYS = -1
CONJUNCTIONS = (operator.and_, operator.mul, torch.logical_and, torch.bitwise_and, "logical_and")
COPIES = ("bool", "to", "contiguous", "clone")


@dataclass(frozen=True)
class Padding:
    """Traced booleans of rows by tokens. A token is visible if it is in all of its list."""

    queries: list[Any]
    keys: list[Any]


@dataclass(frozen=True)
class _Factor:
    """One of the boolean tensors whose conjunction is a mask."""

    node: Node
    transposed: bool = False


def padding_of(mask: Node) -> Padding | None:
    """The tokens that a mask leaves visible, or None if it may do more than hide padding."""
    if not _is_boolean(mask):
        return None
    queries: list[Any] = []
    keys: list[Any] = []
    device = example(mask).device
    for factor in _factors(mask):
        if not _is_constant(factor.node, HEADS):
            return None
        if _is_constant(factor.node, QUERIES):
            visible = _in_four_axes(factor.node)[:, 0, 0, :].to(device)
            (queries if factor.transposed else keys).append(visible)
        elif _is_constant(factor.node, KEYS):
            visible = _in_four_axes(factor.node)[:, 0, :, 0].to(device)
            (keys if factor.transposed else queries).append(visible)
        else:
            return None
    return Padding(queries, keys)


def _factors(node: Node) -> list[_Factor]:
    names = ("input", "other") if node.target in CONJUNCTIONS else ("input",)
    operands = arguments(node, *names)
    if is_changed(node) or not all(map(_is_boolean, operands)):
        return [_Factor(node)]
    factors = [factor for operand in operands for factor in _factors(operand)]
    if node.target in CONJUNCTIONS or node.target in COPIES or _only_broadcasts(node):
        return factors
    if _swaps_queries_and_keys(node):
        return [replace(factor, transposed=not factor.transposed) for factor in factors]
    return [_Factor(node)]


def _only_broadcasts(node: Node) -> bool:
    """Whether it repeats a tensor only along axes of length one."""
    if node.target not in ("repeat", "expand"):
        return False
    before = example(node.args[0]).shape
    after = example(node).shape
    return all(old == 1 or old == new for old, new in zip(before[::-1], after[::-1], strict=False))


def _swaps_queries_and_keys(node: Node) -> bool:
    axes = node.args[1:]
    if node.target not in ("transpose", torch.transpose) or not all(isinstance(axis, int) for axis in axes):
        return False
    rank = example(node).ndim
    return {axis % rank - rank for axis in axes} == {QUERIES, KEYS}


def _is_boolean(node: Any) -> bool:
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    return isinstance(value, torch.Tensor) and value.dtype == torch.bool


def _is_constant(node: Node, axis: int) -> bool:
    tensor = example(node)
    return bool(tensor.ndim < -axis or tensor.shape[axis] == 1 or tensor.stride(axis) == 0)


def _in_four_axes(node: Node) -> Any:
    return traced(node)[(None,) * (4 - example(node).ndim) + (...,)]
