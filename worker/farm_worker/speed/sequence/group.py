"""The ranks that run calls together: forming them, trading between them, and giving them up."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch._C._distributed_c10d import FileStore, PrefixStore, Store

from farm_worker import blame
from farm_worker.calls.device import raise_if_device_error, wait_for_stream
from farm_worker.speed.sequence.errors import SplitFailed
from farm_worker.speed.sequence.links import Links
from farm_worker.speed.sequence.transports import Gloo, Nccl, Trade, transport_for

PATIENCE_SECONDS = 10.0
FORMING_POLL_SECONDS = 0.1
TRIAL_BYTES = 2**20
"""Between each two ranks, as a group forms."""


class Group:
    """One rank's end of a group. It is apart from torch's default group, and a process may be in many.

    Any failure closes it for every rank. One thread at a time may use it, and any may close it.
    """

    def __init__(
        self,
        folder: Path,
        rank: int,
        size: int,
        device: torch.device,
        patience: float = PATIENCE_SECONDS,
        on_wait: Callable[[], None] = lambda: None,
    ) -> None:
        """Wait for all the ranks to name the same folder, which no other group has used.

        Delete it only well after they have closed: torch's file store aborts its process if the two coincide.

        `on_wait` is called now and then while a rank is waited for. It may raise `SplitFailed`, to give up.
        """
        self.rank = rank
        self.size = size
        self.patience = patience
        """The seconds for which a silent rank is waited for."""
        self.sent_bytes = 0
        self._on_wait = on_wait
        self._cause: str | None = None
        """Why it was closed."""
        self._in_use = threading.Lock()
        self._transport: Gloo | Nccl | None = None
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            store = FileStore(str(folder / "store"), -1)
            store.set_timeout(timedelta(seconds=patience))
            self._links = Links(store, rank, size, patience, on_wait)
        except (OSError, RuntimeError) as error:
            raise SplitFailed(f"Its ranks didn't all arrive. {blame.describe(error)}") from error
        with self._using():
            self._form_transport(PrefixStore("transport", store), device)
            self._links.share(None, patience)

    @property
    def is_open(self) -> bool:
        return self._cause is None

    def share(self, value: Any) -> list[Any]:
        """Give a JSON value to every rank, and return all ranks' values in order."""
        with self._using():
            return self._links.share(value, self.patience)

    def trade(self, trades: Sequence[Trade]) -> None:
        """Exchange tensors with every rank. All have just agreed on the sizes by `share`, so none is waited for."""
        with self._using():
            assert self._transport
            self._transport.trade(trades, self.patience, self._check)
        self.sent_bytes += _bytes_for_others(trades, self.rank)

    def busy(self) -> AbstractContextManager[None]:
        """Have the others wait past their patience, as long as this process runs."""
        return self._links.busy()

    def close(self, cause: str | None = None) -> None:
        if self.is_open:
            self._cause = cause or f"Rank {self.rank} has left."
            self._links.hang_up(self._cause)
        # A thread that is using the group sees the hang-up, and comes here itself.
        if self._in_use.acquire(blocking=False):
            try:
                self._release()
            finally:
                self._in_use.release()

    def _release(self) -> None:
        self._links.close()
        if self._transport:
            self._transport.close()
            self._transport = None

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._in_use:
                if self._cause:
                    raise SplitFailed(self._cause)
                yield
        except SplitFailed as failure:
            self.close(failure.cause)
            raise
        except RuntimeError as error:
            cause = f"Rank {self.rank} lost the others. {blame.describe(error)}"
            self.close(cause)
            raise_if_device_error(error)
            raise SplitFailed(cause) from error
        except BaseException:
            self.close()
            raise
        if not self.is_open:
            self.close()

    def _check(self) -> None:
        self._links.raise_if_hung_up()
        self._on_wait()

    def _form_transport(self, store: Store, device: torch.device) -> None:
        """NCCL connects inside its first trade, with no deadline. So that has a thread, which can be left behind."""
        kind = transport_for(device)
        seconds = self.patience + kind.forming_seconds
        transport = kind(store, self.rank, self.size, seconds)
        self._transport = transport
        tried: Future[None] = Future()

        def try_transport() -> None:
            try:
                _try(transport, self.rank, self.size, device, self.patience)
            except Exception as error:  # noqa: BLE001 - it is raised on the thread that waits
                tried.set_exception(error)
            else:
                tried.set_result(None)

        thread = threading.Thread(target=try_transport, name="split-forming", daemon=True)
        thread.start()
        for _ in range(int(seconds / FORMING_POLL_SECONDS) + 1):
            thread.join(FORMING_POLL_SECONDS)
            if tried.done():
                tried.result()
                return
            self._check()
        raise SplitFailed(f"Its ranks didn't connect in {seconds:g} s.")


class Alone:
    """One rank with no others, for compiling and for timing its share. Its results mean nothing."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.sent_bytes = 0

    def share(self, value: Any) -> list[Any]:
        return [value] * self.size

    def trade(self, trades: Sequence[Trade]) -> None:
        """It receives copies of what it sent, and waits for the GPU as a real trade does."""
        for trade in trades:
            if not len(trade.sent):
                trade.received.zero_()
                continue
            for part in trade.received.split(len(trade.sent)):
                part.copy_(trade.sent[: len(part)])
        wait_for_stream(trades[0].sent.device)
        self.sent_bytes += _bytes_for_others(trades, self.rank)

    def busy(self) -> AbstractContextManager[None]:
        return nullcontext()

    def close(self, cause: str | None = None) -> None:
        return


def _bytes_for_others(trades: Sequence[Trade], rank: int) -> int:
    return sum(len(trade.sent) - trade.sent_sizes[rank] for trade in trades)


def _try(transport: Gloo | Nccl, rank: int, size: int, device: torch.device, seconds: float) -> None:
    """Some hosts' settings for PCIe make copies between GPUs arrive wrong, with no error."""
    sizes = [TRIAL_BYTES] * size
    sent = torch.full([sum(sizes)], rank + 1, dtype=torch.uint8).to(device)
    received = torch.zeros(sum(sizes), dtype=torch.uint8).to(device)
    transport.trade([Trade(sent, sizes, received, sizes)], seconds, lambda: None)
    if any((part != peer + 1).any() for peer, part in enumerate(received.cpu().split(TRIAL_BYTES))):
        raise SplitFailed("What one GPU sent to another arrived changed. Try NCCL_P2P_DISABLE=1.")
