"""The line between two engines: a Unix socket, on which neither ever has to wait for the other.

Messages are pickles, so a socket is used only in a folder that no other user can enter.
"""

import os
import pickle
import socket
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

from farm_worker.engine.helping.messages import Closed, Message, pack

CONNECT_SECONDS = 1
LINGER_SECONDS = 1
"""How long the last messages of a closed channel may take to go out."""
BROKEN = (OSError, EOFError, pickle.UnpicklingError, AttributeError, ImportError)
"""The last two are for a message from an engine of another version."""


class Channel:
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected
        self._outbox: SimpleQueue[Message | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="channel-writer", daemon=True)

    def start(self, deliver: Callable[[Message], None]) -> None:
        """`deliver` is called on the channel's own thread, and in the end with `Closed`."""
        self._writer.start()
        threading.Thread(target=self._read, args=(deliver,), name="channel-reader", daemon=True).start()

    def send(self, message: Message) -> None:
        self._outbox.put(message)

    def close(self) -> None:
        """Stop listening. What was sent before still goes out, unless the other end is frozen."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)

    def _write(self) -> None:
        with suppress(OSError):
            while message := self._outbox.get():
                self._socket.sendall(pack(message))

    def _read(self, deliver: Callable[[Message], None]) -> None:
        with self._socket:
            with suppress(*BROKEN), self._socket.makefile("rb") as stream:
                while True:
                    deliver(pickle.load(stream))
            deliver(Closed())
            self._outbox.put(None)
            self._writer.join(LINGER_SECONDS)
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._writer.join()


class Listener:
    """Takes connections until it is closed. Making one raises `OSError` if the path can't be used."""

    def __init__(self, path: Path, on_channel: Callable[[Channel], None]) -> None:
        _require_private(path.parent)
        path.unlink(missing_ok=True)  # left by an earlier life of this engine
        self._socket = socket.create_server(str(path), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, args=(on_channel,), name="listener", daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _accept(self, on_channel: Callable[[Channel], None]) -> None:
        with self._socket, suppress(OSError):
            while True:
                connected, _ = self._socket.accept()
                on_channel(Channel(connected))


def connect(path: Path) -> Channel:
    """Raises `OSError` if no engine listens there."""
    _require_private(path.parent)
    with socket.socket(socket.AF_UNIX) as connecting:
        connecting.settimeout(CONNECT_SECONDS)
        connecting.connect(str(path))
        connecting.settimeout(None)
        return Channel(connecting.dup())


def _require_private(folder: Path) -> None:
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise PermissionError(f"{folder} must belong to this user, with the mode 0700.")
