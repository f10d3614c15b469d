"""Connections to Postgres on which no call waits for ever."""

import json
import math
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

import psycopg
import sqlalchemy
from psycopg.abc import PQGen
from psycopg.rows import TupleRow
from psycopg.types.json import set_json_dumps, set_json_loads
from pydantic_core import from_json, to_jsonable_python

from farm.spec.errors import SetupError

STATEMENT_SECONDS = 9
"""Postgres itself ends a statement after this long, including any wait for a lock."""
ANSWER_SECONDS = STATEMENT_SECONDS + 1
"""So a connection that gives no answer for this long has gone silent."""
QUICK_ANSWER_SECONDS = 3
"""For what takes Postgres no work, such as BEGIN."""
CONNECT_SECONDS = 3

NETWORK = {
    "connect_timeout": CONNECT_SECONDS,
    "tcp_user_timeout": 10_000,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
}
SESSION = f"""
-- A process that froze inside a transaction would hold its job's row for ever, and its lease could never expire.
SET idle_in_transaction_session_timeout = '5s';
SET statement_timeout = '{STATEMENT_SECONDS}s';
SET lock_timeout = '10s';
-- Whatever the server's defaults. Code that locks a row and then reads again needs each statement to see the latest
-- commits, and psycopg reads times in these styles only.
SET default_transaction_isolation = 'read committed';
SET timezone = 'UTC';
SET datestyle = ISO;
SET intervalstyle = postgres;
-- Compiling a plan takes longer than any of the farm's statements.
SET jit = off
"""
PREFER_INDEXES = "SET enable_seqscan = off; SET enable_sort = off"
PLAN_AS_USUAL = "RESET enable_seqscan; RESET enable_sort"

Result = TypeVar("Result")


def encode_json(value: Any) -> str:
    return json.dumps(value, default=to_jsonable_python)


def driver_connection(pooled: sqlalchemy.Connection) -> "Connection":
    return cast(Connection, pooled.connection.dbapi_connection)


class Silence(psycopg.OperationalError):
    """Postgres gave no answer in time. What it was asked to do, even a commit, may or may not have been done."""


class Connector:
    """Opens the connections to one database, and holds what they know together about its silences."""

    def __init__(self, url: str) -> None:
        plain_url = re.sub(r"^postgresql\+\w+", "postgresql", url)
        try:
            self._address = psycopg.conninfo.make_conninfo(plain_url, **NETWORK)
        except psycopg.ProgrammingError:  # its message would repeat the password
            raise SetupError("FARM_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST:5432/NAME.") from None
        self.user = str(psycopg.conninfo.conninfo_to_dict(self._address).get("user", ""))
        self.last_silence = -math.inf
        self.exiting = False
        """The process is about to exit, so Postgres must answer quickly or not at all."""
        self._gave_up = False

    def connect(self) -> "Connection":
        if self._gave_up:
            raise psycopg.errors.ConnectionTimeout("connection timeout expired")
        try:
            connection = Connection.connect(self._address, autocommit=True, fallback_application_name="diffusion-farm")
        except psycopg.errors.ConnectionTimeout:
            self.last_silence = time.monotonic()
            self._gave_up = self.exiting
            raise
        connection.connector = self
        connection.opened_at = time.monotonic()
        set_json_loads(from_json, connection)
        set_json_dumps(encode_json, connection)
        with connection.deadline(CONNECT_SECONDS):
            connection.execute(SESSION)
        return connection


class Connection(psycopg.Connection[TupleRow]):
    """Closes itself and raises `Silence` when an answer is overdue.

    TCP's own timeouts can't do this: the kernel of a frozen server, or of a proxy, still acknowledges every packet.
    """

    connector: Connector
    opened_at: float
    _deadline: float | None = None
    _prefers_indexes = False

    @contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Give each call in the block this long for its answer."""
        usual = self._deadline
        self._deadline = seconds
        try:
            yield
        finally:
            self._deadline = usual

    def quick_deadline(self) -> AbstractContextManager[None]:
        """For calls that take Postgres no work."""
        return self.deadline(QUICK_ANSWER_SECONDS)

    def set_planner(self, *, prefer_indexes: bool) -> None:
        """Set the planner for the next statement, outside any transaction.

        Postgres is told only of a change, so a run of status reads costs no extra round trip.
        """
        if prefer_indexes != self._prefers_indexes:
            self.execute(PREFER_INDEXES if prefer_indexes else PLAN_AS_USUAL)
            self._prefers_indexes = prefer_indexes

    def is_usable(self) -> bool:
        """Tell, without a round trip, whether this idle connection is worth trying."""
        if self.opened_at < self.connector.last_silence:
            return False  # whatever silenced another has probably silenced this one
        try:
            # A server says nothing on an idle connection but goodbye. The second read finds the end of the stream.
            self.pgconn.consume_input()
            self.pgconn.consume_input()
        except psycopg.OperationalError:
            return False
        return True

    def wait(self, gen: PQGen[Result], *args: Any, **kwargs: Any) -> Result:
        """Every exchange with the server passes through here, in threads and under gevent."""
        try:
            return super().wait(self._with_deadline(gen), *args, **kwargs)
        except Silence:
            self.connector.last_silence = time.monotonic()
            self.close()  # or the rollback would wait as long again
            raise

    def _with_deadline(self, exchange: PQGen[Result]) -> PQGen[Result]:
        """psycopg resumes an exchange when its socket is ready, and ten times a second while it is not."""
        started = time.monotonic()
        try:
            awaited = next(exchange)
            while True:
                ready = yield awaited
                if not ready:
                    self._raise_if_overdue(time.monotonic() - started)
                awaited = exchange.send(ready)
        except StopIteration as finished:
            result: Result = finished.value
            return result

    def _raise_if_overdue(self, waited: float) -> None:
        allowed = QUICK_ANSWER_SECONDS if self.connector.exiting else self._deadline or ANSWER_SECONDS
        if waited > allowed:
            raise Silence(f"Postgres gave no answer for {allowed:g} s.")
