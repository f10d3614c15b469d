"""Postgres, the only truth. The tables are defined once, in migrations/."""

import json
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import psycopg
import sqlalchemy
import structlog
from psycopg.rows import dict_row
from psycopg.types.json import set_json_loads
from pydantic_core import from_json, to_jsonable_python
from sqlalchemy.exc import DisconnectionError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from farm.spec.errors import SetupError, Unavailable

Row = dict[str, Any]
Item = TypeVar("Item")
log = structlog.get_logger()

SESSION = """
-- A process that froze inside a transaction would hold its job's row for ever, and its lease could never expire.
SET idle_in_transaction_session_timeout = '5s';
SET lock_timeout = '10s';
-- Whatever the server's defaults. Code that locks a row and then reads again needs each statement to see the latest
-- commits, and psycopg reads times in these styles only.
SET default_transaction_isolation = 'read committed';
SET timezone = 'UTC';
SET datestyle = ISO;
SET intervalstyle = postgres;
-- A queue's statistics are always stale. After a large batch the planner would scan or sort all of it.
SET enable_seqscan = off;
SET enable_sort = off;
SET jit = off
"""
NETWORK = {"connect_timeout": 3, "tcp_user_timeout": 10_000, "keepalives_idle": 5, "keepalives_interval": 2}
OUTAGES = (
    psycopg.OperationalError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.ReadOnlySqlTransaction,  # a standby, during a failover
    psycopg.errors.FeatureNotSupported,  # a prepared `SELECT *`, after a migration has widened its table
    PoolTimeout,
)


def as_json(value: Any) -> str | None:
    return None if value is None else json.dumps(value, default=to_jsonable_python)


def planned_once(name: str) -> str:
    """A list of text as a parameter. If the planner could see its length, it would plan the statement on every call."""
    return f"(SELECT %({name})s::text[])::text[]"


class Tx:
    """An open transaction. Statements take `%(name)s` parameters."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._cursor = connection.cursor(row_factory=dict_row)

    def run(self, statement: str, /, **values: Any) -> int:
        return self._cursor.execute(statement, values).rowcount

    def all(self, statement: str, /, **values: Any) -> list[Row]:
        return self._cursor.execute(statement, values).fetchall()

    def first(self, statement: str, /, **values: Any) -> Row | None:
        return self._cursor.execute(statement, values).fetchone()

    def one(self, statement: str, /, **values: Any) -> Row:
        (row,) = self.all(statement, **values)
        return row

    def paced(self, items: Iterable[Item]) -> Iterator[Item]:
        """For a long loop with no statement in it, which the server would take for a frozen process."""
        spoke = time.monotonic()
        for item in items:
            if time.monotonic() - spoke > 0.1:
                self.run("SELECT")
                spoke = time.monotonic()
            yield item

    def hash_password(self, role: str, password: str) -> str:
        """As Postgres stores it, so that the password itself is in no statement and no log."""
        return self._cursor.connection.pgconn.encrypt_password(password.encode(), role.encode()).decode()

    def lock(self, name: str, scope: int = 0) -> None:
        """Until the transaction ends."""
        self.run("SELECT pg_advisory_xact_lock(hashtextextended(%(name)s, %(scope)s))", name=name, scope=scope)

    def try_lock(self, name: str) -> bool:
        """Returns False at once if another has it."""
        row = self.one("SELECT pg_try_advisory_xact_lock(hashtextextended(%(name)s, 0)) AS got", name=name)
        return bool(row["got"])


def _refuse_if_closed(connection: psycopg.Connection[Any], *_: object) -> None:
    """A server says nothing on an idle connection but goodbye, so this finds a dead one without a round trip."""
    try:
        connection.pgconn.consume_input()  # the goodbye
        connection.pgconn.consume_input()  # the end of the stream
    except psycopg.OperationalError:
        raise DisconnectionError from None


class Database:
    def __init__(self, url: str, connections: int = 10) -> None:
        try:
            self._address = psycopg.conninfo.make_conninfo(re.sub(r"^postgresql\+\w+", "postgresql", url), **NETWORK)
        except psycopg.ProgrammingError:  # its message would repeat the password
            raise SetupError("FARM_DATABASE_URL must look like postgresql://USER:PASSWORD@HOST:5432/NAME.") from None
        self._outage: str | None = None
        self.engine = sqlalchemy.create_engine(
            "postgresql+psycopg://",
            creator=self.connect,
            isolation_level="AUTOCOMMIT",
            pool_size=connections,
            max_overflow=0,
            pool_timeout=10,
            pool_use_lifo=True,
            hide_parameters=True,
        )
        sqlalchemy.event.listen(self.engine, "checkout", _refuse_if_closed)

    def connect(self) -> psycopg.Connection[Any]:
        """A connection of the caller's own, outside the pool."""
        connection = psycopg.connect(self._address, autocommit=True, fallback_application_name="diffusion-farm")
        set_json_loads(from_json, connection)
        connection.execute(SESSION)
        return connection

    @contextmanager
    def begin(self) -> Iterator[Tx]:
        with self._borrow() as connection, connection.transaction():
            yield Tx(connection)

    @contextmanager
    def read(self) -> Iterator[Tx]:
        """Statements with no transaction around them, which saves two round trips. No lock outlasts its statement."""
        with self._borrow() as connection:
            yield Tx(connection)

    @contextmanager
    def _borrow(self) -> Iterator[psycopg.Connection[Any]]:
        try:
            with self.engine.raw_connection() as pooled:
                try:
                    yield cast(psycopg.Connection[Any], pooled.driver_connection)
                except OUTAGES:
                    pooled.invalidate()
                    raise
        except OUTAGES as error:
            if (cause := str(error).partition("\n")[0]) != self._outage:
                self._outage = cause
                log.warning("database_unavailable", cause=cause)
            raise Unavailable("The farm's database is unavailable. Try again shortly.") from error
        if self._outage:
            self._outage = None
            log.info("database_back")
