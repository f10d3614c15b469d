"""Runs several jobs' denoiser calls as one.

Nothing is ever padded, since padding changes results.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls.call import PLAIN, Call


def compatible(one: Call, other: Call) -> bool:
    """Whether two calls can be stacked. Whatever isn't given row by row must be equal.

    FLUX at 32x16 and at 16x32, for one, differs only in its position ids.
    """
    if not one.rows or one.denoiser != other.denoiser or one.autocast != other.autocast:
        return False
    if one.shapes != other.shapes or one.structure != other.structure:
        return False
    pairs = zip(one.leaves, other.leaves, strict=True)
    return all(_agree(mine, theirs, per_row=_is_per_row(mine, one)) for mine, theirs in pairs)


def stack(calls: Sequence[Call]) -> Call:
    """One call with the rows of all. It has the position of the first."""
    first = calls[0]
    if len(calls) == 1:
        return first
    leaves = []
    for column in zip(*(call.leaves for call in calls), strict=True):
        if _is_per_row(column[0], first):
            leaves.append(torch.cat([leaf.expand(first.rows, *leaf.shape[1:]) for leaf in column]))
        else:
            leaves.append(column[0])
    return first.with_leaves(leaves)


def split(output: Any, calls: Sequence[Call]) -> list[Any]:
    """Each call's share of the output of their stack."""
    if len(calls) == 1:
        return [output]
    leaves, structure = pytree.tree_flatten(output)
    columns: list[Sequence[Any]] = []
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            columns.append(leaf.unflatten(0, (len(calls), calls[0].rows)).unbind())
        elif isinstance(leaf, PLAIN):
            columns.append([leaf] * len(calls))
        else:
            raise TypeError(
                "The output holds something, such as a cache, that can't be split by rows.",
            )
    return [pytree.tree_unflatten(share, structure) for share in zip(*columns, strict=True)]


def _is_per_row(leaf: Any, call: Call) -> bool:
    """A single timestep counts, since it can be repeated for each row."""
    if not isinstance(leaf, torch.Tensor):
        return False
    if leaf.shape[:1] == (call.rows,):
        return True
    return leaf.numel() == 1 and leaf.ndim < 2 and leaf is call.timestep


def _agree(mine: Any, theirs: Any, *, per_row: bool) -> bool:
    if isinstance(mine, torch.Tensor) and isinstance(theirs, torch.Tensor):
        if mine.dtype != theirs.dtype or mine.device != theirs.device:
            return False
        return per_row or torch.equal(mine, theirs)
    if mine is theirs:
        return True
    return isinstance(mine, PLAIN) and type(mine) is type(theirs) and mine == theirs
