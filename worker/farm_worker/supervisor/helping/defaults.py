"""Which calls are shared, and among how many CPU workers, when FARM_SPLIT_SECONDS is unset."""

import os

from farm.server.settings import Settings

SPLIT_SECONDS = 0.1
"""A shorter call gains little, and does better stacked with other jobs' or replayed as a CUDA graph."""


def split_seconds(settings: Settings) -> float:
    return SPLIT_SECONDS if settings.split_seconds is None else settings.split_seconds


def most_helpers(settings: Settings, gpu_mb: int) -> int | None:
    """How many workers like this one could help it without slowing it. None is any number.

    A CPU worker uses every core, unless OMP_NUM_THREADS leaves some to others.
    """
    if gpu_mb or settings.split_seconds is not None:
        return None
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if not threads.isdecimal() or int(threads) == 0:
        return 0
    return max(0, (os.cpu_count() or 1) // int(threads) - 1)
