"""The step cache: on some steps, a job's denoiser calls are answered from its own earlier answers.

A budget fixes which steps, not how the values move. So a job's time is known, and a resumed job skips the same.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls.seam import Ask, Call
from farm_worker.calls.steps import Lanes, Position

USUAL_SHARE = 0.45
FEWEST_STEPS = 10
"""The usual share never leaves fewer: a model that is made for a few steps has none to spare."""


@lru_cache(64)
def computed_steps(steps: int, share: float | None) -> frozenset[int]:
    """The first two, which give a line to follow, and then evenly up to the last."""
    count = min(steps, max(3, round(share * steps)) if share else max(FEWEST_STEPS, round(USUAL_SHARE * steps)))
    return frozenset([0, *(1 + round(i * (steps - 2) / max(1, count - 2)) for i in range(count - 1))])


class StepCache:
    def __init__(self, share: float | None, position: Callable[[], Position]) -> None:
        self.hits = 0
        self._share, self._position, self._lanes, self._run = share, position, Lanes(), 0
        self._known: dict[Hashable, deque[tuple[int, Any]]] = defaultdict(lambda: deque(maxlen=2))

    def __call__(self, call: Call, ask: Ask) -> Any:
        at = self._position()
        if at.run != self._run:
            self._run = at.run
            self._known.clear()
        known = self._known[self._lanes.of(call, at)]
        if len(known) == 2 and at.step < at.steps and at.step not in computed_steps(at.steps, self._share):
            self.hits += 1
            (before, older), (last, newer) = known
            onward = 1 + (at.step - last) / (last - before)
            return pytree.tree_map(lambda a, b: a.float().lerp(b.float(), onward).to(b.dtype), older, newer)
        output = ask(call)
        if call.is_plain and all(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(output)):
            known.append((at.step, pytree.tree_map(torch.clone, output)))  # pipelines change it in place
        return output
