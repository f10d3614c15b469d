"""Shows a render in progress, for any pipeline: it is run to its end on the answers so far, with the last ones held.

For a model that predicts noise or flow, that lands on its present guess at the result. It costs one decode.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls import seam
from farm_worker.calls.seam import Ask, Call
from farm_worker.calls.steps import Lanes, Position, Steps
from farm_worker.engine.render.frames import Pixels, frames_of, to_pixels

MOST_BYTES = 2**31
"""Of answers, which wait on the host. A job that has more gets no further previews."""
Run = Callable[[Steps], Any]
"""Calls the pipeline from the top."""


class Previewer:
    def __init__(self, count: int, steps: Steps, run: Run, show: Callable[[int, Pixels], None]) -> None:
        self._count, self._steps, self._run, self._show = count, steps, run, show
        self._lanes, self._shown, self._bytes = Lanes(), 0, 0
        self._answers: dict[Position, dict[Hashable, Any]] = defaultdict(dict)

    def __call__(self, call: Call, ask: Ask) -> Any:
        at = self._steps.position()
        if not call.is_plain or self._bytes > MOST_BYTES:
            self._count = 0
            self._answers.clear()
        due = min(self._count, at.step * (self._count + 1) // max(1, at.steps))
        if at.run <= 1 and self._answers and due > self._shown:
            self._shown = due
            self._preview(call.tensors[0].device)
        output = ask(call)
        if self._shown < self._count and at.run <= 1:
            self._answers[at][self._lanes.of(call, at)] = _copied(output, torch.device("cpu"))
            self._bytes += sum(leaf.nbytes for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor))
        return output

    def _preview(self, device: torch.device) -> None:
        steps, lanes, latest = Steps(), Lanes(), self._answers[next(reversed(self._answers))]

        def held(call: Call, ask: Ask) -> Any:
            answers, (_, number) = self._answers.get(at := steps.position(), latest), lanes.of(call, at)
            return _copied(list(answers.values())[min(number, len(answers)) - 1], device)

        with torch.random.fork_rng([device] if device.type == "cuda" else []), seam.answered_by(held):
            frames = frames_of(self._run(steps))
        self._show(self._shown, to_pixels(frames[len(frames) // 2][None].nan_to_num())[0])


def _copied(output: Any, device: torch.device) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), output)
