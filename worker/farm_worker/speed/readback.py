"""Reads a few values back from the GPU without waiting for the work that is queued after them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def start_reading(values: Tensor) -> Callable[[], Any]:
    """Begin the copy. The function that is returned waits for it, and gives what `tolist` would."""
    if not values.is_cuda:
        return values.tolist
    on_host = values.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(values.device).record_event()

    def read() -> Any:
        copied.synchronize()
        return on_host.tolist()

    return read
