"""Swaps faster kernels and formulas into a traced graph, by two tables of rules."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.nn import functional

from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules import (
    attention,
    convolutions,
    gates,
    group_norms,
    in_place,
    layouts,
    linear,
    norms,
    rotary,
    sizes,
    widening,
)
from farm_worker.speed.rules.nodes import example

Rule = Callable[[Node, Recipe], Any]

KERNEL_RULES: dict[Any, Rule] = {
    functional.scaled_dot_product_attention: attention.attention,
    functional.linear: linear.linear_in_fp8,
}
"""By the function that each replaces. Each has speed-ups of its own in the recipe."""

RULES: dict[Any, Rule] = {
    functional.linear: linear.linear_by_parts,
    functional.gelu: linear.gelu,
    functional.layer_norm: norms.layer_norm,
    functional.group_norm: group_norms.group_norm,
    functional.silu: group_norms.silu,
    torch.conv2d: convolutions.convolution,
    operator.mul: gates.geglu,
    "float": widening.widen_after_storing,
    "type_as": rotary.rotary,
    torch.stack: rotary.quarter_turn,
}
"""Other formulas for the same mathematics. Together they are the recipe's `rewrites`."""


def rewrite(module: GraphModule, recipe: Recipe) -> None:
    """Apply the rules from the last node to the first, so that each sees its inputs as the model wrote them."""
    graph = module.graph
    uses_formulas = recipe.rewrites and not layouts.reads_by_strides(graph)
    tables = [KERNEL_RULES, RULES] if uses_formulas else [KERNEL_RULES]
    sizes.fix_head_sizes(graph)
    in_place.mark_changes(graph)
    layouts.turn_views_into_reshapes(graph)
    for node in reversed(list(graph.nodes)):
        for table in tables:
            if node.target in table and node.users:
                _apply(table[node.target], node, recipe)
    for node in graph.nodes:
        node.meta.pop(linear.QUANTIZED, None)
        node.meta.setdefault("example_value", None)  # without the key, the graph isn't cached on disk
    module.recompile()


def _apply(rule: Rule, node: Node, recipe: Recipe) -> None:
    """A replacement that isn't safe stays unused, and the compiler drops it."""
    with node.graph.inserting_before(node):
        replacement = rule(node, recipe)
        if replacement is None or not in_place.is_safe(node, replacement.node):
            return
        dtype = example(node).dtype
        if dtype == torch.float64:  # the formulas compute in single precision
            return
        node.replace_all_uses_with(layouts.laid_out_for_writes(replacement.to(dtype), node).node)
