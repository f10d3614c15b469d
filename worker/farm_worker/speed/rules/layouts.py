"""Keeps a model's code right where a replacement has other strides than the tensor that it replaces."""

from typing import Any

import torch
from torch.fx import Graph, Node

from farm_worker.speed.rules.in_place import is_changed
from farm_worker.speed.rules.nodes import example

BY_STRIDES = ("as_strided", "as_strided_", torch.as_strided, torch.as_strided_copy)


def reads_by_strides(graph: Graph) -> bool:
    """Such code may count on the stock layout of any tensor before it."""
    return any(node.target in BY_STRIDES for node in graph.nodes)


def turn_views_into_reshapes(graph: Graph) -> None:
    """A reshape is the same view where the strides allow one, and a copy where `view` would raise."""
    for node in graph.find_nodes(op="call_method", target="view"):
        reinterprets = any(isinstance(argument, torch.dtype) for argument in node.args)
        if not (reinterprets or node.kwargs or is_changed(node)):
            node.target = "reshape"


def laid_out_for_writes(replacement: Any, node: Node) -> Any:
    """A model may write to a contiguous tensor through a reshape, which in another layout would be a copy."""
    if is_changed(node) and example(node).is_contiguous():
        return replacement.contiguous()
    return replacement
