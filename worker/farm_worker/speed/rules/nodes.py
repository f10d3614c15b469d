"""Reads the nodes of a traced graph, and turns them into values that a formula can run on."""

from functools import lru_cache
from typing import Any

from torch.fx import Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

_tracer = lru_cache(1)(GraphAppendingTracer)


def example(node: Any) -> Any:
    """A tensor with the node's shape and dtype, and no values."""
    return node.meta["example_value"]


def traced(value: Any) -> Any:
    """A stand-in for a node. Whatever is done to it is added to the graph."""
    return Proxy(value, _tracer(value.graph)) if isinstance(value, Node) else value


def arguments(node: Node, *names: str) -> list[Any]:
    """A call's first arguments, whether they were given by position or by name."""
    given = dict(zip(names, node.args, strict=False)) | node.kwargs
    return [given.get(name) for name in names]


def expression(value: Any, depth: int) -> Any:
    """How a value was made, as nested tuples of a function and its arguments.

    Any keywords come last, as one mapping, so that a pattern that doesn't expect them doesn't match.
    """
    if not isinstance(value, Node) or not depth:
        return value
    by_position = [expression(argument, depth - 1) for argument in value.args]
    keywords = [value.kwargs] if value.kwargs else []
    return value.target, *by_position, *keywords
