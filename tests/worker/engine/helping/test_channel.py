"""Engines talk only in private folders, and neither waits for the other."""

import tempfile
from pathlib import Path
from queue import SimpleQueue

import pytest

from farm_worker.engine.helping.channel import Listener, connect
from farm_worker.engine.helping.messages import Closed, Done, Farewell


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "engine.sock")


@pytest.fixture
def ends(path):
    accepted = SimpleQueue()
    path.touch()  # as an engine that was killed leaves it
    listener = Listener(path, accepted.put)
    yield connect(path), accepted.get(timeout=60)
    listener.close()


def test_a_folder_that_others_may_enter_is_refused(path):
    path.parent.chmod(0o750)
    with pytest.raises(PermissionError, match="0700"):
        Listener(path, print)
    with pytest.raises(PermissionError, match="0700"):
        connect(path)


def test_sending_returns_before_the_other_end_reads(ends):
    sender, receiver = ends
    sender.start(lambda message: None)
    large = Done(1, bytes(2**23))
    sender.send(large)
    heard = SimpleQueue()
    receiver.start(heard.put)
    assert heard.get(timeout=60) == large
    sender.close()


def test_last_words_arrive_before_the_end(ends):
    sender, receiver = ends
    heard = SimpleQueue()
    receiver.start(heard.put)
    sender.start(lambda message: None)
    sender.send(Farewell("Enough."))
    sender.close()
    assert [heard.get(timeout=60), heard.get(timeout=60)] == [Farewell("Enough."), Closed()]
