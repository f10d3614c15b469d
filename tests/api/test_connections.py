"""Connections that serve no account give way to new ones."""

import socket
from contextlib import ExitStack

import gevent
import gevent.socket

from farm_api.connections import AnonymousConnections


def is_closed(client):
    client.setblocking(False)
    try:
        return client.recv(1) == b""
    except BlockingIOError:
        return False


def test_the_oldest_anonymous_connection_is_closed_and_never_an_accounts():
    anonymous = AnonymousConnections(most=2)
    clients = []
    with ExitStack() as stack:
        for number in range(4):
            client, accepted = map(stack.enter_context, socket.socketpair())
            clients.append(client)
            anonymous.add(accepted)
            if number == 0:
                anonymous.discard(accepted)
        assert [is_closed(client) for client in clients] == [False, True, False, False]


def test_the_reader_of_a_connection_that_gives_way_sees_an_ordinary_end():
    anonymous = AnonymousConnections(most=1)
    oldest, newest = gevent.socket.socketpair()
    with oldest, newest:
        anonymous.add(oldest)
        reader = gevent.spawn(oldest.recv, 1)
        gevent.sleep(0)
        anonymous.add(newest)
        assert reader.get(timeout=30) == b""
