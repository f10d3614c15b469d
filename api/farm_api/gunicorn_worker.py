"""gunicorn's gevent worker, changed so that no connection can keep its place by doing nothing."""

import socket
from typing import Any

from gunicorn.workers.ggevent import GeventWorker

from farm_api import connections
from farm_api.pacing import pace
from farm_api.reply_socket import ReplySocket

SILENCE_SECONDS = 120
"""How long a client may send none of its body, or take none of its reply."""


class Worker(GeventWorker):  # type: ignore[misc]
    def handle(self, listener: socket.socket, client: socket.socket, addr: Any) -> None:
        connections.anonymous.add(client)
        try:
            super().handle(listener, client, addr)
        finally:
            connections.anonymous.discard(client)

    def handle_request(self, listener_name: Any, req: Any, sock: socket.socket, addr: Any) -> None:
        pace()  # a client that sends requests without waiting for the replies never makes us wait
        sock.settimeout(SILENCE_SECONDS)
        try:
            with ReplySocket(sock) as reply_socket:
                super().handle_request(listener_name, req, reply_socket, addr)
        except TimeoutError:
            raise StopIteration from None  # gunicorn's way to close a connection quietly
        connections.anonymous.add(sock)
