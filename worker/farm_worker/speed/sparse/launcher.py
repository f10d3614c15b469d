"""Runs a denoiser's call with sparse attention, or says that it must run dense."""

from collections.abc import Callable
from typing import Any

from farm_worker import blame
from farm_worker.calls.call import Call
from farm_worker.calls.device import raise_if_device_error
from farm_worker.calls.executor import Launched
from farm_worker.speed.fallback import Fallback
from farm_worker.speed.sparse import scope


class SparseLauncher:
    """If sparse attention fails on a layout of call, the other speed-ups stay."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._fallback = Fallback(note)

    def launch(self, call: Call, denoiser: Any, run: Callable[[], Any]) -> Launched | None:
        """`run` runs the compiled call. It can't be a CUDA graph, since the host reads each check's verdicts."""
        grid = scope.grid_of(call, denoiser)
        if grid is None or not self._fallback.allows(call.layout):
            return None
        try:
            with scope.sparse_over(grid) as tally:
                output = run()
        except scope.SparseAttentionFailed as failure:
            cause = failure.__cause__ or failure
            raise_if_device_error(cause)
            self._fallback.failed(call.layout, f"Some calls ran without sparse attention. {blame.describe(cause)}")
            return None
        self._fallback.worked(call.layout)
        return Launched(lambda: output, compiled=True, attention=tally)
