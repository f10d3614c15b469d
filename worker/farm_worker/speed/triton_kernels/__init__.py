"""Triton kernels that operators launch. Torch brings Triton only in its GPU builds, so import them late."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def launching_triton() -> Iterator[None]:
    """Raise Triton's errors as torch raises its own, so that the speed-up is dropped and the job goes on."""
    from triton.errors import TritonError

    try:
        yield
    except TritonError as error:
        raise RuntimeError(f"A Triton kernel failed: {error}") from error
