"""The step cache: on some steps, a job's denoiser calls are answered from its own earlier answers.

A budget fixes which steps, not how the values move. So a job's time is known, and a resumed job skips the same.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls.call import Call
from farm_worker.calls.seam import Ask

USUAL_SHARE = 0.45
FEWEST_STEPS = 10
"""The usual share never leaves fewer: a model that is made for a few steps has none to spare."""


@lru_cache(64)
def computed_steps(steps: int, share: float | None) -> frozenset[int]:
    """The steps to compute: the first two, which give a line to follow, and then evenly up to the last."""
    wanted = max(3, round(share * steps)) if share else max(FEWEST_STEPS, round(USUAL_SHARE * steps))
    count = min(steps, wanted)
    later = (1 + round(number * (steps - 2) / max(1, count - 2)) for number in range(count - 1))
    return frozenset([0, *later])


class _Computed(NamedTuple):
    step: int
    output: Any


class StepCache:
    """An interceptor for the calls of one window."""

    def __init__(self, share: float | None, on_hit: Callable[[], None]) -> None:
        self._on_hit = on_hit
        self._share = share
        self._run = 0
        self._latest: dict[Hashable, deque[_Computed]] = defaultdict(lambda: deque(maxlen=2))

    def __call__(self, call: Call, ask: Ask) -> Any:
        position = call.position
        if position.run != self._run:
            self._run = position.run
            self._latest.clear()
        latest = self._latest[call.size, call.ordinal]
        skipped = position.step < position.steps and position.step not in computed_steps(
            position.steps,
            self._share,
        )
        if skipped and len(latest) == 2:
            self._on_hit()
            return _extrapolate(latest[0], latest[1], position.step)
        output = ask(call)
        if call.is_plain and all(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(output)):
            copy = pytree.tree_map(torch.clone, output)  # pipelines change it in place
            latest.append(_Computed(position.step, copy))
        return output


def _extrapolate(older: _Computed, newer: _Computed, step: int) -> Any:
    weight = 1 + (step - newer.step) / (newer.step - older.step)

    def along_the_line(start: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
        return start.float().lerp(end.float(), weight).to(end.dtype)

    return pytree.tree_map(along_the_line, older.output, newer.output)
