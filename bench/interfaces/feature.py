"""A row of the table."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from bench.timing import seconds_of


@dataclass(frozen=True)
class Feature:
    """Each interface's function takes what `prepare` has made for it, off the clock."""

    name: str
    size: int
    unit: str
    _: KW_ONLY
    http: Callable | None = None
    client: Callable | None = None
    cli: Callable | None = None
    dashboard: Callable | None = None
    prepare: Callable = lambda: None
    timer: Callable = seconds_of
    """Takes an interface's function and what was prepared, and returns the seconds."""
