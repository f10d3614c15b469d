"""Running statements, in SQLAlchemy Core or in SQL, and reading their rows as typed values."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar, cast

import psycopg
import sqlalchemy
from psycopg.pq import TransactionStatus
from psycopg.rows import dict_row
from pydantic import BaseModel
from sqlalchemy.exc import DBAPIError

from farm.server.db.connection import driver_connection, encode_json

Row = dict[str, Any]
Item = TypeVar("Item")

PREFER_INDEXES_UNTIL_COMMIT = "SELECT set_config('enable_seqscan', 'off', true), set_config('enable_sort', 'off', true)"
MANY_ROWS = 1000
"""Writing this many rows may outgrow the plans that Postgres made while the table was small."""


@dataclasses.dataclass(frozen=True)
class ByIndex:
    """SQL that must walk its indexes, whatever the statistics say.

    A queue's statistics are always stale, so after a large batch the planner would scan or sort all of it. This turns
    both off for the statement, and for the rest of its transaction if it is in one.
    """

    sql: str


Statement = sqlalchemy.Executable | ByIndex | str
"""SQL takes its parameters as `%(name)s`, and Core as `bindparam("name")` or as plain values."""


def as_json(value: Any) -> str | None:
    """Encode a JSON parameter for SQL. Core encodes its own."""
    return None if value is None else encode_json(value)


def planned_once(name: str) -> str:
    """Spell a parameter that is a list of text. If the planner saw its length, it would plan every call anew."""
    return f"(SELECT %({name})s::text[])::text[]"


class Tx:
    """An open transaction.

    `all`, `first` and `one` take the type of the rows first. A dataclass or a pydantic model is filled by column name,
    and columns that it lacks are left out. `dict` takes every column. Any other type, such as `int`, stands for the
    value of the first column.
    """

    def __init__(self, pooled: sqlalchemy.Connection) -> None:
        self._pooled = pooled
        self._connection = driver_connection(pooled)
        self._in_transaction = self._connection.pgconn.transaction_status == TransactionStatus.INTRANS
        self._cursor = self._connection.cursor(row_factory=dict_row)
        self._prefers_indexes = False
        self._rows_since_planning = 0

    @property
    def connection_info(self) -> psycopg.ConnectionInfo:
        return self._connection.info

    def run(self, statement: Statement, /, **values: Any) -> int:
        """Execute a statement, and return how many rows it changed."""
        if isinstance(statement, str | ByIndex):
            changed = self._execute_sql(statement, values).rowcount
        else:
            changed = self._execute_core(statement, values).rowcount
        self._rows_since_planning += max(changed, 0)
        if self._rows_since_planning >= MANY_ROWS:
            self._rows_since_planning = 0
            self._cursor.execute("DISCARD PLANS")  # those of foreign keys and triggers too
        return changed

    def all(self, row_type: type[Item], statement: Statement, /, **values: Any) -> list[Item]:
        return list(map(_row_reader(cast(type, row_type)), self._rows(statement, values)))

    def first(self, row_type: type[Item], statement: Statement, /, **values: Any) -> Item | None:
        rows = self.all(row_type, statement, **values)
        return rows[0] if rows else None

    def one(self, row_type: type[Item], statement: Statement, /, **values: Any) -> Item:
        (row,) = self.all(row_type, statement, **values)
        return row

    def paced(self, items: Iterable[Item]) -> Iterator[Item]:
        """Iterate, and keep the transaction alive: Postgres takes a long loop with no statement for a frozen client."""
        last_statement = time.monotonic()
        for item in items:
            if time.monotonic() - last_statement > 0.1:
                self.run("SELECT")
                last_statement = time.monotonic()
            yield item

    def hash_password(self, role: str, password: str) -> str:
        """Hash a password as Postgres stores it, so that the password itself is in no statement and no log."""
        # Left to choose the algorithm, libpq would ask the server, and wait with no deadline.
        return self._connection.pgconn.encrypt_password(password.encode(), role.encode(), b"scram-sha-256").decode()

    def lock(self, name: str, scope: int = 0) -> None:
        """Take a named lock until the transaction ends."""
        self.run("SELECT pg_advisory_xact_lock(hashtextextended(%(name)s, %(scope)s))", name=name, scope=scope)

    def try_lock(self, name: str) -> bool:
        """Take a named lock until the transaction ends, or return False at once if another has it."""
        return self.one(bool, "SELECT pg_try_advisory_xact_lock(hashtextextended(%(name)s, 0))", name=name)

    def _rows(self, statement: Statement, values: Row) -> list[Row]:
        if isinstance(statement, str | ByIndex):
            return self._execute_sql(statement, values).fetchall()
        result = self._execute_core(statement, values)
        columns: Sequence[str] = tuple(result.keys())
        return [dict(zip(columns, row, strict=True)) for row in result.all()]

    def _execute_core(self, statement: sqlalchemy.Executable, values: Row) -> sqlalchemy.CursorResult[Any]:
        if not self._in_transaction:
            self._connection.set_planner(prefer_indexes=False)
        try:
            return self._pooled.execute(statement, values, execution_options={"preserve_rowcount": True})
        except DBAPIError as error:  # callers see psycopg's errors, however a statement is written
            raise error.orig or error from None

    def _execute_sql(self, statement: str | ByIndex, values: Row) -> psycopg.Cursor[Row]:
        """SQL goes straight to the driver, which spares the queue's hot statements SQLAlchemy's work."""
        by_index = isinstance(statement, ByIndex)
        sql = statement.sql if isinstance(statement, ByIndex) else statement
        if not self._in_transaction:
            self._connection.set_planner(prefer_indexes=by_index)
        elif by_index and not self._prefers_indexes:
            self._prefers_indexes = True
            with self._connection.pipeline():  # one round trip for the two
                self._connection.execute(PREFER_INDEXES_UNTIL_COMMIT)
                return self._cursor.execute(sql, values)
        return self._cursor.execute(sql, values)


@cache
def _row_reader(row_type: type[Any]) -> Callable[[Row], Any]:
    if row_type is dict:
        return lambda row: row
    if dataclasses.is_dataclass(row_type):
        names = [field.name for field in dataclasses.fields(row_type)]
    elif issubclass(row_type, BaseModel):
        names = list(row_type.model_fields)
    else:
        return lambda row: next(iter(row.values()))
    build: Callable[..., Any] = row_type
    return lambda row: build(**{name: row[name] for name in names if name in row})
