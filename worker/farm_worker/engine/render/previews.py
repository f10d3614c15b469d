"""Shows a render in progress, for any model: it is run to its end on the answers so far, with the last ones held.

For a model that predicts noise or flow, that lands on its present guess at the result. It costs one decode.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from farm_worker.calls import seam
from farm_worker.calls.call import Call, Position
from farm_worker.calls.seam import Ask
from farm_worker.calls.steps import Steps
from farm_worker.engine.render.outputs import to_pixels
from farm_worker.runners.runner import Output, Pixels

MOST_BYTES = 2**31
"""Of answers, which wait on the host. A job that has more gets no further previews."""


class Previewer:
    """An interceptor for the calls of one window."""

    def __init__(self, count: int, render: Callable[[Steps], Output], show: Callable[[int, Pixels], None]) -> None:
        """`render` renders the window from the top."""
        self._count = count
        self._render = render
        self._show = show
        self._shown = 0
        self._bytes = 0
        self._answers: dict[Position, list[Any]] = defaultdict(list)

    def __call__(self, call: Call, ask: Ask) -> Any:
        position = call.position
        if not call.is_plain or self._bytes > MOST_BYTES:
            self._count = 0
            self._answers.clear()
        if position.run > 1:
            return ask(call)
        due = min(self._count, position.step * (self._count + 1) // max(1, position.steps))
        if self._answers and due > self._shown:
            self._shown = due
            self._preview(call.tensors[0].device)
        output = ask(call)
        if self._shown < self._count:
            self._answers[position].append(_copy_to(output, torch.device("cpu")))
            self._bytes += sum(leaf.nbytes for leaf in pytree.tree_leaves(output) if isinstance(leaf, torch.Tensor))
        return output

    def _preview(self, device: torch.device) -> None:
        latest = next(reversed(self._answers.values()))

        def answer_from_memory(call: Call, ask: Ask) -> Any:
            answers = self._answers.get(call.position, latest)
            return _copy_to(answers[min(call.ordinal, len(answers) - 1)], device)

        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), seam.intercepted_by(answer_from_memory):
            frames = self._render(Steps()).frames
        if frames is not None:
            middle = frames[len(frames) // 2].nan_to_num()
            self._show(self._shown, to_pixels(middle[None])[0])


def _copy_to(output: Any, device: torch.device) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), output)
