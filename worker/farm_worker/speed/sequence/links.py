"""Short messages between the ranks of a group, over Unix sockets.

Every long wait happens here, where a rank that has died is seen at once and a wait can be given up.
"""

import json
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from select import POLLHUP, POLLIN, POLLOUT, poll
from typing import Any

from torch._C._distributed_c10d import Store

from farm_worker.speed.sequence.errors import SplitFailed

POLL_SECONDS = 0.1
BEAT_SECONDS = 0.25
MOST_BUSY_SECONDS = 600
"""How long a rank may say that it is busy. Compiling a model takes a minute or two."""


class Links:
    """One rank's connections to all the others."""

    def __init__(self, store: Store, rank: int, size: int, seconds: float, on_wait: Callable[[], None]) -> None:
        self._rank = rank
        self._size = size
        self._on_wait = on_wait
        self._sending = threading.Lock()
        self._sockets = _connect(store, rank, size, seconds)
        self._descriptors = {peer: end.fileno() for peer, end in self._sockets.items()}
        self._connections = {peer: Connection(end.dup().detach()) for peer, end in self._sockets.items()}

    def share(self, value: Any, patience: float) -> list[Any]:
        """Give a JSON value to every rank, and return all ranks' values in order."""
        self._send({"value": value}, self._sockets)
        values = {self._rank: value}
        deadlines = dict.fromkeys(self._connections, time.monotonic() + patience)
        while deadlines:
            readable = self._peers_with(POLLIN, deadlines, POLL_SECONDS)
            for peer in readable:
                message = self._receive(peer)
                deadlines[peer] = time.monotonic() + patience
                if "value" in message:
                    values[peer] = message["value"]
                    del deadlines[peer]
            if silent := [peer for peer, deadline in deadlines.items() if deadline < time.monotonic()]:
                raise SplitFailed(f"Rank {silent[0]} was silent for {patience:g} s.")
            if not readable:
                self.raise_if_hung_up()
                self._on_wait()
        return [values[rank] for rank in range(self._size)]

    def raise_if_hung_up(self) -> None:
        for peer in self._peers_with(POLLHUP, self._sockets, seconds=0):
            while True:
                self._receive(peer)  # this raises at the cause that it sent, or at the end of the stream

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Keep the others waiting for this rank, for as long as its process runs."""
        ended = threading.Event()
        beating = threading.Thread(target=self._beat, args=(ended,), name="split-beat", daemon=True)
        beating.start()
        try:
            yield
        finally:
            ended.set()
            beating.join()

    def hang_up(self, cause: str) -> None:
        """Tell the others why. This ends any wait for a message, here too."""
        self._send({"cause": cause}, self._sockets)
        for end in self._sockets.values():
            with suppress(OSError):  # the other end has gone
                end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._sending:
            for peer, end in self._sockets.items():
                end.close()
                self._connections[peer].close()

    def _beat(self, ended: threading.Event) -> None:
        deadline = time.monotonic() + MOST_BUSY_SECONDS
        while not ended.wait(BEAT_SECONDS) and time.monotonic() < deadline:
            # A rank that is busy too reads nothing, and beats must leave room for the next value.
            self._send({}, self._peers_with(POLLOUT, self._sockets, seconds=0))

    def _send(self, message: dict[str, Any], peers: Iterable[int]) -> None:
        """It never blocks. A rank that has gone, or has stopped reading, is noticed when its answer is due."""
        encoded = json.dumps(message).encode()
        with self._sending:
            for peer in peers:
                with suppress(OSError):
                    self._connections[peer].send_bytes(encoded)

    def _receive(self, peer: int) -> dict[str, Any]:
        try:
            message: dict[str, Any] = json.loads(self._connections[peer].recv_bytes())
        except (EOFError, OSError) as error:
            raise SplitFailed(f"Rank {peer} has gone.") from error
        if "cause" in message:
            raise SplitFailed(message["cause"])
        return message

    def _peers_with(self, event: int, peers: Iterable[int], seconds: float) -> list[int]:
        by_descriptor = {self._descriptors[peer]: peer for peer in peers}
        poller = poll()
        for descriptor in by_descriptor:
            poller.register(descriptor, event)
        return [by_descriptor[descriptor] for descriptor, _ in poller.poll(1000 * seconds)]


def _connect(store: Store, rank: int, size: int, seconds: float) -> dict[int, socket.socket]:
    """Each rank calls those before it, and is called by those after it. No socket listens afterwards."""
    sockets = {}
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener, ExitStack() as on_error:
        address = str(Path(folder, "rank"))
        listener.bind(address)
        listener.listen(size)
        listener.settimeout(seconds)
        store.set(f"address/{rank}", address)
        for peer in range(rank):
            sockets[peer] = on_error.enter_context(socket.socket(socket.AF_UNIX))
            sockets[peer].connect(store.get(f"address/{peer}"))
            sockets[peer].sendall(bytes([rank]))
        for _ in range(rank + 1, size):
            caller = on_error.enter_context(listener.accept()[0])
            caller.settimeout(seconds)
            sockets[int.from_bytes(caller.recv(1))] = caller
        on_error.pop_all()
    for end in sockets.values():
        end.setblocking(False)
    return sockets
