"""Keeps a rewrite from reading a tensor that the model changes in place.

A rule may reach back past a node's arguments, to the tensors that they were made from. The graph
says how each was made, but not what it holds by the time that the replacement runs.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable

import torch
from torch.fx import Graph, Node

CHANGED = "changed_in_place"


def mark_changes(graph: Graph) -> None:
    """Mark each tensor's node with whether the graph writes to its memory, through any view."""
    examples = {node: node.meta.get("example_value") for node in graph.nodes}
    tensors = {node: value for node, value in examples.items() if isinstance(value, torch.Tensor)}
    written = {tensor.untyped_storage() for tensor in tensors.values() if _may_be_written(tensor)}
    for node, tensor in tensors.items():
        node.meta[CHANGED] = tensor.untyped_storage() in written


def is_changed(node: Node) -> bool:
    return bool(node.meta.get(CHANGED))


def is_safe(node: Node, replacement: Node) -> bool:
    """Whether a node's replacement sees the values that the model saw.

    Of the tensors that change, it may read only the node's own arguments, and it may skip none.
    """
    read = {step for step in _reachable([replacement], _inputs_if_new) if _is_models_tensor(step)}
    readers = defaultdict(list)
    for step in _reachable(_sources_of(node), _sources_of):
        for source in _sources_of(step):
            readers[source].append(step)
    on_the_way = _reachable(read, lambda step: readers[step])
    read_as_written = {step for step in read & set(node.all_input_nodes) if not readers[step]}
    return all(_starts_empty(step) or not is_changed(step) for step in on_the_way - read_as_written)


def _may_be_written(tensor: torch.Tensor) -> bool:
    """Torch counts the writes to any tensor that wasn't made in inference mode."""
    return tensor.is_inference() or tensor._version > 0


def _is_models_tensor(node: Node) -> bool:
    return CHANGED in node.meta


def _inputs_if_new(node: Node) -> list[Node]:
    return [] if "example_value" in node.meta else node.all_input_nodes


def _starts_empty(node: Node) -> bool:
    """Such a tensor has only what is assigned to it. A rule that skips one matches every write."""
    return node.target is torch.empty_like


def _sources_of(node: Node) -> list[Node]:
    if _starts_empty(node):
        return [*node.all_input_nodes, *(user for user in node.users if user.target is operator.setitem)]
    return node.all_input_nodes


def _reachable(starts: Iterable[Node], neighbours: Callable[[Node], list[Node]]) -> set[Node]:
    seen = set(starts)
    waiting = list(seen)
    while waiting:
        unseen = set(neighbours(waiting.pop())) - seen
        seen |= unseen
        waiting.extend(unseen)
    return seen
