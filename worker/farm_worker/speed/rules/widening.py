"""The rule for a 16-bit tensor that is widened to single precision."""

import operator
from typing import Any

import torch
from torch.fx import Node

from farm_worker.speed.fp8 import HALF_DTYPES
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules.nodes import example, traced


def widen_after_storing(node: Node, recipe: Recipe) -> Any:
    """Store a tensor in 16 bits if it is widened and then read in slices. The compiler would store it wide."""
    source = node.args[0]
    if example(source).dtype not in HALF_DTYPES:
        return None
    if sum(user.target is operator.getitem for user in node.users) < 2:
        return None
    return torch.ops.farm.stored.default(traced(source)).float()
