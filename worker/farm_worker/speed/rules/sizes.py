"""Tells the compiler which sizes can't vary, so that it needn't divide by them as it runs."""

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_int, is_concrete_int

from farm_worker.speed.rules.nodes import example

RESHAPES = ("reshape", "view", "unflatten")


def fix_head_sizes(graph: Graph) -> None:
    """Wherever a fixed number of channels is split into heads, fix the heads' number and width too.

    A model that reads them off an argument's shape, as LTX-2 does, leaves them symbolic. Its rotary
    kernels then take four times as long.
    """
    for node in graph.nodes:
        if _splits_fixed_channels(node):
            for size in example(node).shape[-2:]:
                guard_int(size)


def _splits_fixed_channels(node: Node) -> bool:
    if node.op != "call_method" or node.target not in RESHAPES:
        return False
    before = example(node.args[0])
    after = example(node)
    if not isinstance(before, torch.Tensor) or not before.ndim or after.ndim != before.ndim + 1:
        return False
    return is_concrete_int(before.shape[-1]) and after.shape[:-2] == before.shape[:-1]
