"""Makes a process start sooner."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Import with no garbage collection, which takes a quarter of the time and finds next to nothing.

    What was imported is left out of later collections too, so that those are quick.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
