"""A process's open connections. Those that serve no account give way to new ones."""

import resource
import socket
from contextlib import suppress

MOST_CONNECTIONS = 16_384


def capacity() -> int:
    """How many connections a process may have. Some descriptors are left for S3 and Postgres."""
    _, most_descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most_descriptors == resource.RLIM_INFINITY:
        return MOST_CONNECTIONS
    return min(MOST_CONNECTIONS, most_descriptors * 3 // 4)


def raise_descriptor_limit() -> None:
    """Raise the limit on open files, since the usual 1,024 is less than one account may open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, capacity() * 4 // 3), hard))


class AnonymousConnections:
    """Connections that are idle, are still sending headers, or whose request has shown no key."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._oldest_first: dict[socket.socket, None] = {}

    def add(self, connection: socket.socket) -> None:
        """Count a connection as the newest, and close the oldest if there are too many."""
        self.discard(connection)
        self._oldest_first[connection] = None
        if len(self._oldest_first) > self._most:
            oldest = next(iter(self._oldest_first))
            self.discard(oldest)
            # Through a copy, so that its reader sees an ordinary end. On the socket itself, gevent
            # would raise an error in the reader, and gunicorn would log each one.
            with suppress(OSError), oldest.dup() as copy:
                copy.shutdown(socket.SHUT_RDWR)

    def discard(self, connection: socket.socket) -> None:
        self._oldest_first.pop(connection, None)


anonymous = AnonymousConnections(capacity() // 4)
