"""Gives every S3 request a deadline that grows with the bytes of its reply.

A socket's timeout starts again at each byte, so it never ends a reply that trickles. Here a reply has
`PATIENCE_SECONDS` in hand. Waiting for the store uses them up, and each byte that arrives earns some back.
Sending needs none of this, since botocore gives each block of a body one timeout.
"""

import io
import socket
import sys
import time
from typing import TYPE_CHECKING, Any

from botocore.awsrequest import (
    AWSHTTPConnection,
    AWSHTTPConnectionPool,
    AWSHTTPSConnection,
    AWSHTTPSConnectionPool,
)
from botocore.exceptions import ReadTimeoutError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

PATIENCE_SECONDS = 14
SLOWEST_BYTES_PER_SECOND = 16 * 1024


def enforce(client: "S3Client") -> None:
    """Put deadlines on a client that has made no request yet."""
    # botocore has no public way to choose its connections. Its pool managers all share this dictionary.
    pools = client._endpoint.http_session._pool_classes_by_scheme  # type: ignore[attr-defined]
    pools.update(http=_HTTPPool, https=_HTTPSPool)
    client.meta.events.register_first("needs-retry.s3", _never_wait_twice)


def _never_wait_twice(caught_exception: Exception | None, **_: object) -> Any:
    """False forbids a retry, and None leaves the choice to botocore."""
    return False if isinstance(caught_exception, ReadTimeoutError) else None


class _TimedReader(io.RawIOBase):
    """Reads one reply. Only time spent waiting for the store counts, so a slow consumer is never cut off."""

    def __init__(self, sock: socket.socket, patience: float) -> None:
        self._socket = sock
        self._stream = sock.makefile("rb", buffering=0)
        self._seconds_left = patience

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if self._seconds_left <= 0:
            raise TimeoutError("The reply came too slowly.")
        self._socket.settimeout(self._seconds_left)
        started = time.monotonic()
        count = self._stream.readinto(buffer)
        most = max(self._seconds_left, PATIENCE_SECONDS)
        self._seconds_left -= time.monotonic() - started
        self._seconds_left = min(most, self._seconds_left + (count or 0) / SLOWEST_BYTES_PER_SECOND)
        self._socket.settimeout(PATIENCE_SECONDS)  # a body may be sent next, after "100 Continue"
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()


class _TimedSocket:
    """A socket whose replies are read by a `_TimedReader`."""

    def __init__(self, sock: socket.socket, connection: "_TimedConnection") -> None:
        self._socket = sock
        self._connection = connection

    def makefile(self, mode: str, buffering: int = -1) -> io.IOBase:
        if sys.platform == "linux":
            # Garage holds a short body back until its headers are acknowledged, which Linux would put off for 40 ms.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        reader = _TimedReader(self._socket, self._connection.patience)
        return io.BufferedReader(reader) if buffering else reader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._socket, name)


class _TimedConnection:
    """A mixin for botocore's connections."""

    sock: Any
    patience: float

    def connect(self) -> None:
        super().connect()  # type: ignore[misc]
        self.sock = _TimedSocket(self.sock, self)

    def request(self, method: str, url: str, body: Any = None, *args: Any, **kwargs: Any) -> None:
        self.patience = PATIENCE_SECONDS
        if method == "POST" and isinstance(body, bytes):
            # The store joins a large upload's parts before it answers. It gets a second for each.
            self.patience += body.count(b"<Part>")
        super().request(method, url, body, *args, **kwargs)  # type: ignore[misc]


class _HTTPConnection(_TimedConnection, AWSHTTPConnection):  # type: ignore[misc]
    pass


class _HTTPSConnection(_TimedConnection, AWSHTTPSConnection):  # type: ignore[misc]
    pass


class _HTTPPool(AWSHTTPConnectionPool):
    ConnectionCls = _HTTPConnection


class _HTTPSPool(AWSHTTPSConnectionPool):
    ConnectionCls = _HTTPSConnection
