"""The rules for rotary position embeddings."""

import operator
from typing import Any

import torch
from torch.fx import Node

from farm_worker.speed import formulas
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules.nodes import arguments, example, expression, traced


def rotary(node: Node, recipe: Recipe) -> Any:
    """Matches a rotary embedding that is written like this:

    even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
    out = torch.empty_like(heads)
    out[..., 0::2] = even * cos - odd * sin
    out[..., 1::2] = even * sin + odd * cos
    out.type_as(heads)
    """
    out, heads = arguments(node, "self", "other")
    if out.target is not torch.empty_like or out.args != (heads,) or example(heads).dtype != torch.bfloat16:
        return None
    *assignments, last_user = sorted(out.users)
    if last_user is not node or any(user.target is not operator.setitem for user in assignments):
        return None
    writes = [assignment.args[1:] for assignment in assignments]
    if [place for place, _ in writes] != [(..., slice(0, None, 2)), (..., slice(1, None, 2))]:
        return None
    match [expression(value, depth=2) for _, value in writes]:
        case [(operator.sub, (operator.mul, even, cos), (operator.mul, odd, sin)), second]:
            if second != (operator.add, (operator.mul, even, sin), (operator.mul, odd, cos)):
                return None
            pairs = ("unbind", ("unflatten", heads, -1, (-1, 2)), -1)
            halves = [expression(even, depth=3), expression(odd, depth=3)]
            if halves == [(operator.getitem, pairs, 0), (operator.getitem, pairs, 1)]:
                return formulas.rotate_pairs(*map(traced, (heads, cos, sin)))
    return None
