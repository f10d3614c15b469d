"""Waiting for a job on a farm that is silent, or that allows the account no more open streams."""

import json
import threading

import pytest

from farm import Unavailable
from farm.client import session
from tests.support.harness import Receiver

TOO_MANY = json.dumps({"error": {"code": "rate_limited", "message": "Close one.", "param": None}}).encode()


@pytest.fixture
def queued_then_canceled(api_only):
    queued = api_only.client.submit("red")
    return [queued, queued, api_only.client.cancel(queued)]


def refusing_held_replies(states):
    """A farm that refuses streams and waits, and gives the next state to each plain read."""

    def answer(handler):
        if handler.path.endswith("/events") or "Prefer" in handler.headers:
            return handler.reply(429, TOO_MANY, Retry_After=1)
        return handler.reply(200, states.pop(0).model_dump_json().encode())

    return Receiver(answer)


@pytest.fixture(autouse=True)
def quick_polling(monkeypatch):
    monkeypatch.setattr(session, "POLL_SECONDS", 0.01)


def test_a_stream_that_is_refused_polls_and_gives_each_change_once(connect, queued_then_canceled):
    job = queued_then_canceled[0]
    with refusing_held_replies(queued_then_canceled) as gateway:
        assert [now.status for now in connect(gateway.url, "key").stream(job)] == ["queued", "canceled"]


def test_a_wait_that_is_refused_polls(connect, queued_then_canceled):
    job = queued_then_canceled[0]
    with refusing_held_replies(queued_then_canceled) as gateway:
        assert connect(gateway.url, "key").wait(job).status == "canceled"


def test_a_wait_that_is_answered_at_once_pauses_before_it_asks_again(api_only, connect, monkeypatch):
    monkeypatch.setattr(session, "POLL_SECONDS", 60)
    job = api_only.client.submit("red")
    requests = []

    def answer(handler):
        requests.append(handler.path)
        return handler.reply(200, job.model_dump_json().encode())

    with Receiver(answer) as gateway, pytest.raises(TimeoutError):
        connect(gateway.url, "key").wait(job, timeout=0.2)
    assert len(requests) <= 2


def test_a_wait_on_a_silent_farm_ends_soon_after_its_timeout(connect, monkeypatch):
    monkeypatch.setattr(session, "HELD_REPLY_MARGIN_SECONDS", 0.1)
    gave_up = threading.Event()

    def answer(handler):
        return gave_up.wait(10) or handler.reply(404)

    with Receiver(answer) as gateway:
        with pytest.raises(Unavailable, match="ReadTimeout"):
            connect(gateway.url, "key").wait("job_0", timeout=0)
        gave_up.set()


def test_a_reply_that_trickles_for_ever_is_given_up(connect, monkeypatch):
    monkeypatch.setattr(session, "BODY_SECONDS", 0.1)
    gave_up = threading.Event()

    def answer(handler):
        handler.reply(200, Content_Length=300)
        for _ in range(300):
            gave_up.wait(0.02)
            handler.wfile.write(b" ")
        return True

    with Receiver(answer) as gateway:
        with pytest.raises(Unavailable, match="ReadTimeout"):
            connect(gateway.url, "key", retry_seconds=0).models()
        gave_up.set()
