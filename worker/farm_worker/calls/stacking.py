"""Runs several jobs' denoiser calls as one.

A call gives its rows along its tensors' first axis or, as Z-Image's does, as lists with a tensor
for each. Only a prompt is ever padded, and only where the denoiser takes a mask for it.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls import prompt_padding
from farm_worker.calls.call import PLAIN, Call


class _Flat(NamedTuple):
    """A call's arguments. A list of its rows is one leaf."""

    leaves: list[Any]
    structure: pytree.TreeSpec
    rows: int
    call: Call

    def is_per_row(self, leaf: Any) -> bool:
        """A single timestep counts, since it can be repeated for each row."""
        if not isinstance(leaf, torch.Tensor):
            return False
        if leaf.shape[:1] == (self.rows,):
            return True
        return leaf.numel() == 1 and leaf.ndim < 2 and leaf is self.call.timestep


def compatible(one: Call, other: Call) -> bool:
    """Whether two calls can be stacked. Whatever isn't given row by row must be equal.

    FLUX at 32x16 and at 16x32, for one, differs only in its position ids.
    """
    if not one.rows or one.denoiser != other.denoiser or one.autocast != other.autocast:
        return False
    if one.size != other.size:
        return False
    if prompt_padding.is_needed([one, other]):
        one = prompt_padding.without_tokens(one)
        other = prompt_padding.without_tokens(other)
    mine = _flatten(one)
    theirs = _flatten(other)
    if mine.rows != theirs.rows or mine.structure != theirs.structure:
        return False
    pairs = zip(mine.leaves, theirs.leaves, strict=True)
    return all(_agree(left, right, per_row=mine.is_per_row(left)) for left, right in pairs)


def stack(calls: Sequence[Call]) -> Call:
    """One call with the rows of all.

    It has the position of the call that is least far on, since early steps are computed most exactly.
    """
    if len(calls) == 1:
        return calls[0]
    if prompt_padding.is_needed(calls):
        calls = prompt_padding.padded(calls)
    flats = [_flatten(call) for call in calls]
    first = flats[0]
    leaves = [_join(column, first) for column in zip(*(flat.leaves for flat in flats), strict=True)]
    args, kwargs = pytree.tree_unflatten(leaves, first.structure)
    position = min((call.position for call in calls), key=lambda position: position.step / max(1, position.steps))
    return replace(calls[0], args=args, kwargs=kwargs, position=position)


def split(output: Any, calls: Sequence[Call]) -> list[Any]:
    """Each call's share of the output of their stack."""
    if len(calls) == 1:
        return [output]
    rows = _flatten(calls[0]).rows
    in_lists = _row_list_of(calls[0]) is not None
    leaves, structure = pytree.tree_flatten(output, lambda value: in_lists and _is_row_list(value, rows * len(calls)))
    columns: list[Sequence[Any]] = []
    for leaf in leaves:
        if isinstance(leaf, list):
            columns.append([leaf[start : start + rows] for start in range(0, len(leaf), rows)])
        elif isinstance(leaf, torch.Tensor) and not in_lists:
            columns.append(leaf.unflatten(0, (len(calls), rows)).unbind())
        elif isinstance(leaf, PLAIN):
            columns.append([leaf] * len(calls))
        else:
            raise TypeError("The output holds something, such as a cache, that can't be split by rows.")
    return [pytree.tree_unflatten(share, structure) for share in zip(*columns, strict=True)]


def halve(call: Call) -> tuple[Call, Call] | None:
    """Two calls whose stack is this one, or None if its rows are odd."""
    flat = _flatten(call)
    if not flat.rows or flat.rows % 2:
        return None

    def with_rows(rows: slice) -> Call:
        leaves = [leaf[rows] if _has_rows(leaf, flat.rows) else leaf for leaf in flat.leaves]
        args, kwargs = pytree.tree_unflatten(leaves, flat.structure)
        return replace(call, args=args, kwargs=kwargs)

    middle = flat.rows // 2
    return with_rows(slice(middle)), with_rows(slice(middle, None))


def join_halves(first: Any, second: Any, call: Call) -> Any:
    """The output of a call, from those of its halves."""
    rows = _flatten(call).rows // 2
    in_lists = _row_list_of(call) is not None

    def join(one: Any, other: Any) -> Any:
        if isinstance(one, list):
            return one + other
        return torch.cat([one, other]) if isinstance(one, torch.Tensor) else one

    return pytree.tree_map(join, first, second, is_leaf=lambda value: in_lists and _is_row_list(value, rows))


def _has_rows(leaf: Any, rows: int) -> bool:
    return isinstance(leaf, list) or (isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (rows,))


def _flatten(call: Call) -> _Flat:
    latents = _row_list_of(call)
    if latents is None:
        return _Flat(call.leaves, call.structure, call.rows, call)
    rows = len(latents)
    leaves, structure = pytree.tree_flatten((call.args, call.kwargs), lambda value: _is_row_list(value, rows))
    return _Flat(leaves, structure, rows, call)


def _row_list_of(call: Call) -> list[torch.Tensor] | None:
    """The call's first argument, if that is a list of rows."""
    first = next(chain(call.args, call.kwargs.values()), None)
    return first if isinstance(first, list) and first and _is_row_list(first, len(first)) else None


def _is_row_list(value: Any, rows: int) -> bool:
    return isinstance(value, list) and len(value) == rows and all(isinstance(row, torch.Tensor) for row in value)


def _join(column: Sequence[Any], first: _Flat) -> Any:
    """One argument of the stack, from that of each call."""
    if isinstance(column[0], list):
        return list(chain.from_iterable(column))
    if first.is_per_row(column[0]):
        return torch.cat([leaf.expand(first.rows, *leaf.shape[1:]) for leaf in column])
    return column[0]


def _agree(mine: Any, theirs: Any, *, per_row: bool) -> bool:
    if isinstance(mine, list) and isinstance(theirs, list):  # their rows may be of any length
        return len({(row.shape[1:], row.dtype, row.device) for row in (*mine, *theirs)}) == 1
    if isinstance(mine, torch.Tensor) and isinstance(theirs, torch.Tensor):
        if mine.shape != theirs.shape or mine.dtype != theirs.dtype or mine.device != theirs.device:
            return False
        return per_row or torch.equal(mine, theirs)
    if mine is theirs:
        return True
    return isinstance(mine, PLAIN) and type(mine) is type(theirs) and mine == theirs
