"""Runs several jobs' denoiser calls as one. Nothing is ever padded, since padding changes results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls.seam import PLAIN, Call


def _rows(call: Call) -> int:
    return call.size[1][0] if call.size[1] else 0


def _per_row(leaf: Any, call: Call) -> bool:
    """A single timestep counts, since it can be spread over the rows."""
    if not isinstance(leaf, torch.Tensor):
        return False
    return leaf.shape[:1] == (_rows(call),) or (leaf.numel() == 1 and leaf.ndim < 2 and leaf is call.timestep)


def compatible(one: Call, other: Call) -> bool:
    """Whatever isn't given row by row must be equal: FLUX at 32x16 and 16x32 differs only in its position ids."""
    if one.denoiser is not other.denoiser or one.autocast != other.autocast or not _rows(one):
        return False
    if one.size != other.size or one.flat[1] != other.flat[1]:
        return False
    return all(_agree(a, b, _per_row(a, one)) for a, b in zip(one.flat[0], other.flat[0], strict=True))


def _agree(a: Any, b: Any, per_row: bool) -> bool:
    if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
        return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and (per_row or torch.equal(a, b))
    return a is b or (isinstance(a, bool | int | float | str) and type(a) is type(b) and a == b)


def stack(calls: Sequence[Call]) -> Call:
    first, rows = calls[0], _rows(calls[0])
    if len(calls) == 1:
        return first
    leaves = [
        torch.cat([leaf.expand(rows, *leaf.shape[1:]) for leaf in column]) if _per_row(column[0], first) else column[0]
        for column in zip(*(call.flat[0] for call in calls), strict=True)
    ]
    return first.with_leaves(leaves)


def split(output: Any, calls: Sequence[Call]) -> list[Any]:
    if len(calls) == 1:
        return [output]
    leaves, structure = pytree.tree_flatten(output)
    if not all(isinstance(leaf, (torch.Tensor, *PLAIN)) for leaf in leaves):
        raise TypeError("The output holds something, such as a cache, that can't be split by rows.")
    shares = [
        leaf.unflatten(0, (len(calls), _rows(calls[0]))).unbind()
        if isinstance(leaf, torch.Tensor)
        else [leaf] * len(calls)
        for leaf in leaves
    ]
    return [pytree.tree_unflatten(share, structure) for share in zip(*shares, strict=True)]
