"""The rule for a 16-bit tensor that is widened to single precision."""

import operator
from typing import Any

import torch
from torch.fx import Node

from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules.nodes import example, traced


def widen_after_storing(node: Node, recipe: Recipe) -> Any:
    """A tensor that is then read in slices must be stored. The compiler would store it wide, at twice the size."""
    source = node.args[0]
    if example(source).dtype not in (torch.float16, torch.bfloat16):
        return None
    if sum(user.target is operator.getitem for user in node.users) < 2:
        return None
    return torch.ops.farm.stored.default(traced(source)).float()
