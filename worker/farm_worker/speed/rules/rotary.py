"""The rules for rotary position embeddings."""

import operator
from typing import Any

import torch
from torch.fx import Node

from farm_worker.speed import formulas
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.rules.nodes import arguments, example, expression, traced


def rotary(node: Node, recipe: Recipe) -> Any:
    out, heads = arguments(node, "self", "other")
    if not isinstance(heads, Node) or example(heads).dtype != torch.bfloat16:
        return None
    if out.target is torch.empty_like:
        return _assigned_by_halves(node, out, heads)
    return _multiplied_as_complex(out, heads)


def quarter_turn(node: Node, recipe: Recipe) -> Any:
    """Matches this part of a rotary embedding, which the compiler would read as two masked halves:

    real, imaginary = pairs.unbind(-1)
    torch.stack([-imaginary, real], dim=-1)
    """
    parts, axis = arguments(node, "tensors", "dim")
    if axis != -1 or not isinstance(parts, (list, tuple)) or len(parts) != 2:
        return None
    match expression(parts[0], depth=2), expression(parts[1], depth=1):
        case (operator.neg, (operator.getitem, halves, 1)), (operator.getitem, same, 0) if halves is same:
            pairs, unbound_axis = arguments(halves, "self", "dim")
            if halves.target == "unbind" and unbound_axis == -1 and example(pairs).shape[-1] == 2:
                places = node.graph.call_function(torch.arange, (2,), {"device": example(pairs).device})
                return formulas.quarter_turn(traced(pairs), traced(places))
    return None


def _multiplied_as_complex(out: Node, heads: Node) -> Any:
    """Matches this, for whose complex numbers the compiler makes no kernels:

    pairs = torch.view_as_complex(heads.float().reshape(*heads.shape[:-1], -1, 2))
    torch.view_as_real(pairs * turns).flatten(3).type_as(heads)
    """
    match expression(out, depth=3):
        case ("flatten", (torch.view_as_real, (operator.mul, Node() as pairs, Node() as turns)), 3 | -2):
            if _are_pairs_of(pairs, heads) and _turn_each_pair(turns, pairs) and example(heads).ndim == 4:
                parts = torch.view_as_real(traced(turns))
                return formulas.rotate_pairs(traced(heads), parts[..., 0], parts[..., 1])
    return None


def _are_pairs_of(pairs: Node, heads: Node) -> bool:
    match expression(pairs, depth=3):
        case (torch.view_as_complex, ("reshape", ("float", source), *_)):
            return source is heads and example(pairs).shape[:-1] == example(heads).shape[:-1]
    return False


def _turn_each_pair(turns: Node, pairs: Node) -> bool:
    values = example(turns)
    if not isinstance(values, torch.Tensor) or values.dtype != torch.complex64 or values.is_conj():
        return False
    return bool(torch.broadcast_shapes(values.shape, example(pairs).shape) == example(pairs).shape)


def _assigned_by_halves(node: Node, out: Node, heads: Node) -> Any:
    """Matches a rotary embedding that is written like this:

    even, odd = heads.unflatten(-1, (-1, 2)).unbind(-1)
    out = torch.empty_like(heads)
    out[..., 0::2] = even * cos - odd * sin
    out[..., 1::2] = even * sin + odd * cos
    out.type_as(heads)
    """
    if out.args != (heads,) or out.kwargs:
        return None
    *assignments, last_user = sorted(out.users)
    if last_user is not node or any(user.target is not operator.setitem for user in assignments):
        return None
    writes = [assignment.args[1:] for assignment in assignments]
    if [place for place, _ in writes] != [(..., slice(0, None, 2)), (..., slice(1, None, 2))]:
        return None
    if not all(isinstance(value, Node) and example(value).ndim == example(out).ndim for _, value in writes):
        return None  # an assignment drops leading axes of length one, and the formula wouldn't
    match [expression(value, depth=2) for _, value in writes]:
        case [(operator.sub, (operator.mul, even, cos), (operator.mul, odd, sin)), second]:
            if second != (operator.add, (operator.mul, even, sin), (operator.mul, odd, cos)):
                return None
            pairs = ("unbind", ("unflatten", heads, -1, (-1, 2)), -1)
            halves = [expression(even, depth=3), expression(odd, depth=3)]
            if halves == [(operator.getitem, pairs, 0), (operator.getitem, pairs, 1)]:
                return formulas.rotate_pairs(*map(traced, (heads, cos, sin)))
    return None
