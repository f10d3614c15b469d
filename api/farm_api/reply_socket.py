"""The socket that one reply is written to."""

import socket
from typing import Any, Self


class ReplySocket:
    """Sends a reply's headers together with the first piece of its body.

    gunicorn writes the two apart, one straight after the other, and each write is a tenth of a status read's cost.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._has_headers = False
        self._unsent = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.connection, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._flush()  # the headers of a reply that has no body

    def sendall(self, data: bytes) -> None:
        self._unsent += data
        if self._has_headers:
            self._flush()
        self._has_headers = True

    def _flush(self) -> None:
        if self._unsent:
            data = self._unsent
            self._unsent = b""
            self.connection.sendall(data)
