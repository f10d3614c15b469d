"""A row of the table."""

import time
from collections.abc import Callable
from dataclasses import dataclass

WAIT = {"Prefer": "wait=100"}


def from_start(way, subject):
    started = time.perf_counter()
    way(subject)
    return time.perf_counter() - started


@dataclass(frozen=True)
class Feature:
    """Each interface's function takes what `before` made for it, off the clock."""

    name: str
    size: int
    unit: str
    http: Callable | None = None
    client: Callable | None = None
    cli: Callable | None = None
    dashboard: Callable | None = None
    before: Callable = lambda: None
    clock: Callable = from_start
