"""Lets a job's encoding or decoding go ahead of the CUDA graph that is replayed beside it.

The loop makes the next call only once that work is done, so the GPU idles if it outlasts the graph.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

URGENT = -1
_replay_ends: dict[int, torch.cuda.Event] = {}
"""Of each GPU's latest replay."""


def note_replay(stream: torch.cuda.Stream) -> None:
    """Call this once a replay is queued on the stream."""
    _replay_ends[stream.device_index] = stream.record_event()


def overtake(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run the work, on an urgent stream if a replay is under way. It keeps its order with the current stream's work."""
    busy_gpu = next((index for index, end in _replay_ends.items() if not end.query()), None)
    if busy_gpu is None:
        return work(*args, **kwargs)
    usual = torch.cuda.current_stream(busy_gpu)
    urgent = _urgent_stream(busy_gpu)
    urgent.wait_stream(usual)
    try:
        with torch.cuda.stream(urgent):
            return work(*args, **kwargs)
    finally:
        usual.wait_stream(urgent)


@cache
def _urgent_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index, priority=URGENT)
