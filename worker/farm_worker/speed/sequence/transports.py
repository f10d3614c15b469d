"""Moves tensors between the ranks of one host: by gloo between CPUs, and by NCCL between GPUs."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed
from torch import Tensor
from torch._C._distributed_c10d import Store

from farm_worker.speed.sequence.errors import SplitFailed

CHECK_SECONDS = 0.05
NCCL_REQUIRED = {
    # Torch's watchdog would end the process when a rank is lost.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    # After an error it would sleep for over a minute, holding a lock that a trade needs.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    "NCCL_SOCKET_IFNAME": "lo",
}
NCCL_DEFAULTS = {"NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


class Trade(NamedTuple):
    """One all-to-all. Both tensors are flat bytes, with a part for each rank."""

    sent: Tensor
    sent_sizes: list[int]
    received: Tensor
    received_sizes: list[int]


class Gloo:
    forming_seconds = 0

    def __init__(self, store: Store, rank: int, size: int, seconds: float) -> None:
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=seconds)
        self._backend = gloo(store, rank, size, options)

    def trade(self, trades: Sequence[Trade], patience: float, check: Callable[[], None]) -> None:
        """Gloo notices a lost rank by itself."""
        options = distributed.AllToAllOptions()
        options.timeout = timedelta(seconds=patience)
        for work in [_start(self._backend, trade, options) for trade in trades]:
            work.wait()

    def close(self) -> None:
        del self._backend


class Nccl:
    forming_seconds = 60

    def __init__(self, store: Store, rank: int, size: int, seconds: float) -> None:
        os.environ.update(NCCL_DEFAULTS | dict(os.environ) | NCCL_REQUIRED)
        nccl: Any = distributed.ProcessGroupNCCL
        self._backend = nccl(store, rank, size, nccl.Options())

    def trade(self, trades: Sequence[Trade], patience: float, check: Callable[[], None]) -> None:
        """Return once the GPU has the tensors.

        NCCL's kernel spins for ever if a rank is lost. Work queued behind it could block this thread inside CUDA,
        with nobody left to abort it. So nothing is queued until it has ended.
        """
        options = distributed.AllToAllOptions()
        works = [_start(self._backend, trade, options) for trade in trades]
        started = time.monotonic()
        checked = started
        while not works[-1].is_completed():
            now = time.monotonic()
            if now - started > patience:
                raise SplitFailed(f"An exchange took over {patience:g} s.")
            if now - checked > CHECK_SECONDS:
                checked = now
                check()
        for work in works:
            work.wait()

    def close(self) -> None:
        """Aborting ends any kernel that waits. It may then wait for a frozen rank itself, so it has a thread."""
        threading.Thread(target=_abort, args=(self._backend,), name="nccl-abort", daemon=True).start()
        del self._backend


def transport_for(device: torch.device) -> type[Gloo | Nccl]:
    return Nccl if device.type == "cuda" else Gloo


def runs_on(device_type: str) -> bool:
    if not distributed.is_available():
        return False
    if device_type == "cuda":
        return distributed.is_nccl_available()
    return device_type == "cpu" and distributed.is_gloo_available()


def _start(backend: Any, trade: Trade, options: Any) -> Any:
    return backend.alltoall_base(trade.received, trade.sent, trade.received_sizes, trade.sent_sizes, options)


def _abort(backend: Any) -> None:
    with suppress(RuntimeError):  # the group is being given up either way
        backend.abort()
