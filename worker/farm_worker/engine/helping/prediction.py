"""Predicts a step's next call, which a pipeline makes only after the one before it has returned.

An argument that the two calls shared on the last step comes from this step's earlier call. Any other is as it was.
"""

from dataclasses import replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls.call import Call

MOST_CALLS = 8
"""Of one step. A pipeline that doesn't count its steps seems to make all its calls in one."""


class Predictor:
    """Follows one job's computed calls. Steps that the step cache skips never come here, and change nothing."""

    def __init__(self) -> None:
        self._last_step: list[Call] = []
        self._this_step: list[Call] = []

    def observe(self, call: Call) -> None:
        if self._this_step and call.position != self._this_step[0].position:
            self._last_step = self._this_step
            self._this_step = []
        if len(self._this_step) < MOST_CALLS:
            self._this_step.append(call)

    def calls_a_step(self) -> int | None:
        """How many calls like the latest one a step makes, or None if that can't be told yet."""
        latest = self._this_step[-1]
        so_far = sum(call.size == latest.size for call in self._this_step)
        if not self._last_step:
            return so_far if so_far > 1 else None
        like_it = sum(call.size == latest.size for call in self._last_step)
        return max(so_far, like_it or len(self._last_step))  # none is like it when a second expert takes over

    def predict_next(self) -> Call | None:
        """The call after the latest one, if this step is likely to have one of the same size."""
        latest = self._this_step[-1]
        place = len(self._this_step) - 1
        if place + 1 >= len(self._last_step):
            return None
        earlier, later = self._last_step[place : place + 2]
        if not latest.size == earlier.size == later.size:
            return None
        before = _by_path(earlier)
        now = _by_path(latest)
        leaves = [
            now[path] if path in before and path in now and _are_equal(before[path], leaf) else leaf
            for path, leaf in _by_path(later).items()
        ]
        return replace(later.with_leaves(leaves), position=latest.position)


class CallCopy:
    """A call as it is now. A pipeline may change its tensors in place before it makes the next."""

    def __init__(self, call: Call) -> None:
        self._position = call.position
        self._layout = call.layout
        self._tensors = [tensor.clone() for tensor in call.tensors]

    def equals(self, call: Call) -> bool:
        if call.position != self._position or call.layout != self._layout:
            return False
        return all(map(_are_equal, self._tensors, call.tensors))


def _by_path(call: Call) -> dict[pytree.KeyPath, Any]:
    return dict(pytree.tree_leaves_with_path((call.args, call.kwargs)))


def _are_equal(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        return one.device == other.device and one.dtype == other.dtype and torch.equal(one, other)
    return type(one) is type(other) and bool(one == other)
