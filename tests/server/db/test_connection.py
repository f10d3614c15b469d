"""Postgres goes silent behind a relay. The deadlines are shortened here; tests/scenarios has the real ones."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from farm.server.db import ByIndex, Database, connection, database, schema
from farm.spec.errors import NotFound, Unavailable
from tests.support.harness import Site

SHORT_SECONDS = 0.5


@pytest.fixture(scope="module")
def shared_site(servers):
    with Site(servers) as site:
        yield site


@pytest.fixture
def relay(shared_site):
    with shared_site.relay("postgres") as relay:
        yield relay


@pytest.fixture
def db(relay):
    """A database by way of the relay, with five idle connections in its pool."""
    db = Database(relay.url)
    with ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(db.read())
    yield db
    db.close()


@pytest.fixture
def short_answers(monkeypatch):
    monkeypatch.setattr(connection, "ANSWER_SECONDS", SHORT_SECONDS)


@pytest.fixture
def short_quick_answers(monkeypatch):
    monkeypatch.setattr(connection, "QUICK_ANSWER_SECONDS", SHORT_SECONDS)


def count_accounts(db):
    with db.read() as tx:
        return tx.one(int, "SELECT count(*) FROM accounts")


@pytest.mark.parametrize("statement", ["SELECT 1", ByIndex("SELECT 1"), schema.accounts.select()])
def test_a_silent_statement_fails_and_the_pools_other_old_connections_are_not_tried(
    db, relay, short_answers, statement
):
    relay.silence_existing()
    with pytest.raises(Unavailable), db.read() as tx:
        tx.all(dict, statement)
    with ExitStack() as stack:
        for _ in range(5):
            assert stack.enter_context(db.read()).one(int, "SELECT 1") == 1


def test_a_transaction_that_meets_silence_at_its_start_moves_to_a_new_connection(db, relay, short_quick_answers):
    relay.silence_existing()
    with db.begin() as tx:
        assert tx.one(int, "SELECT 1") == 1


def test_a_commit_whose_reply_is_lost_is_an_outage_and_is_not_repeated(db, relay, short_answers):
    relay.silence_after(b"COMMIT\0")
    with pytest.raises(Unavailable), db.begin() as tx:
        tx.run("INSERT INTO usage (account_id, model, gpu_seconds, succeeded) VALUES (1, 'demo', 1, 1)")
    with db.read() as tx:
        assert tx.one(int, "SELECT count(*) FROM usage") == 1


def test_a_silent_rollback_is_an_outage(db, relay, short_answers):
    with pytest.raises(Unavailable), db.begin():
        relay.silence_existing()
        raise NotFound("There is no such job.")
    assert count_accounts(db) == 1


def test_a_caller_that_swallows_the_silence_is_not_told_that_it_committed(db, relay, short_answers):
    with pytest.raises(Unavailable), db.begin() as tx:
        relay.silence_existing()
        with pytest.raises(connection.Silence):
            tx.run("SELECT")


def test_a_long_transaction_has_no_deadline_and_the_next_has_one_again(db, short_answers):
    sleep = f"SELECT pg_sleep({SHORT_SECONDS + 0.3})"
    with db.begin(long=True) as tx:
        tx.run(sleep)
        assert tx.one(str, "SHOW statement_timeout") == "0"
    with pytest.raises(Unavailable), db.begin() as tx:
        tx.run("SELECT pg_sleep(5)")


@pytest.mark.slow
def test_a_process_that_is_exiting_stops_waiting_and_then_tries_to_connect_only_once(
    db, relay, monkeypatch, short_quick_answers
):
    monkeypatch.setattr(connection, "ANSWER_SECONDS", 3600)
    relay.silence()
    with ThreadPoolExecutor() as threads:
        in_flight = threads.submit(count_accounts, db)
        relay.holding.wait()
        db.prepare_to_exit()
        assert isinstance(in_flight.exception(60), Unavailable)
    with pytest.raises(Unavailable):
        count_accounts(db)
    relay.recover()
    with pytest.raises(Unavailable):
        count_accounts(db)


def test_a_listener_notices_silence(db, relay, shared_site, monkeypatch, short_quick_answers):
    monkeypatch.setattr(database, "LISTEN_CHECK_SECONDS", 0.1)
    listening = threading.Event()
    notices = queue.Queue()
    with ThreadPoolExecutor() as threads:
        listener = threads.submit(db.listen, "news", on_listening=listening.set, on_notice=notices.put)
        assert listening.wait(60)
        shared_site.sql("SELECT pg_notify('news', 'hello')")
        assert notices.get(timeout=60) == "hello"
        relay.silence_existing()
        assert isinstance(listener.exception(60), Unavailable)
