"""A TCP relay on loopback that stands for a bad network: it can go silent, refuse, and recover."""

import socket
import threading
from contextlib import suppress
from urllib.parse import urlsplit

from farm.cli.local.identity import free_port

HOST = "127.0.0.1"


class Connection:
    """One relayed connection. While it is silent both ends stay open, and neither hears of a byte or a close."""

    def __init__(self, client, server):
        self.client = client
        self.server = server
        self.flowing = threading.Event()

    def cut(self):
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
        self.flowing.set()


class Relay:
    """Relays to a URL's port on loopback. `url` is the same address by way of the relay.

    It listens on a free port, unless it is given a listening socket.
    """

    def __init__(self, server_url, listener=None):
        parts = urlsplit(server_url)
        self.port = listener.getsockname()[1] if listener else free_port()
        login, at, _ = parts.netloc.rpartition("@")
        self.url = parts._replace(netloc=f"{login}{at}{HOST}:{self.port}").geturl()
        self.holding = threading.Event()
        """Set once silence has held back some bytes, so somebody is waiting for an answer."""
        self._server_port = parts.port
        self._lock = threading.Lock()
        self._connections = set()
        self._silent = False
        self._last_words = None
        self._listener = None
        self._listen(listener)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.refuse()

    def silence_existing(self):
        """Silence the open connections, as a firewall does when it forgets them. New ones work."""
        with self._lock:
            for connection in self._connections:
                connection.flowing.clear()

    def silence(self):
        """Silence every connection, as a frozen server does. New ones are accepted and never answered."""
        with self._lock:
            self._silent = True
        self.silence_existing()

    def silence_after(self, request: bytes):
        """Deliver the next request that contains these bytes, and then silence its connection: the reply is lost."""
        self._last_words = request

    def refuse(self):
        """Cut the open connections and refuse new ones, as a dead server does."""
        with self._lock:
            if self._listener:
                self._listener.shutdown(socket.SHUT_RDWR)
                self._listener.close()
                self._listener = None
            for connection in self._connections:
                connection.cut()
            self._connections.clear()

    def recover(self):
        """Work again. What silence held back is delivered late."""
        with self._lock:
            self._silent = False
            self._last_words = None
            self.holding.clear()
            for connection in self._connections:
                connection.flowing.set()
            if not self._listener:
                self._listen()

    def _listen(self, listener=None):
        self._listener = listener or socket.create_server((HOST, self.port), backlog=256)
        threading.Thread(target=self._accept, args=(self._listener,), daemon=True).start()

    def _accept(self, listener):
        with suppress(OSError):
            while True:
                client, _ = listener.accept()
                try:
                    server = socket.create_connection((HOST, self._server_port))
                except OSError:
                    client.close()
                    continue
                self._relay(Connection(client, server))

    def _relay(self, connection):
        with self._lock:
            if not self._listener:
                connection.cut()
                return
            self._connections.add(connection)
            if not self._silent:
                connection.flowing.set()
            for source, sink in [(connection.client, connection.server), (connection.server, connection.client)]:
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._copy, args=(connection, source, sink), daemon=True).start()

    def _copy(self, connection, source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                if not connection.flowing.is_set():
                    self.holding.set()
                    connection.flowing.wait()
                if source is connection.client and self._are_last_words(data):
                    connection.flowing.clear()
                sink.sendall(data)
        connection.flowing.wait()
        with self._lock:
            self._connections.discard(connection)
            connection.cut()

    def _are_last_words(self, data):
        with self._lock:
            if self._last_words is None or self._last_words not in data:
                return False
            self._last_words = None
            return True
