"""The pool of connections to Postgres, its transactions, and what an outage looks like to callers."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import psycopg
import sqlalchemy
import structlog
from psycopg import sql
from sqlalchemy.exc import DBAPIError, DisconnectionError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from farm.server.db.connection import Connection, Connector, Silence, driver_connection
from farm.server.db.tx import Tx
from farm.spec.errors import SetupError, Unavailable

POOL_WAIT_SECONDS = 10
LISTEN_CHECK_SECONDS = 5
"""How often a connection that only listens is asked for an answer."""
INVITE_PREFIX = "farm_invite"
"""How an invite's id begins. The id is also the name of its Postgres role."""
OUTAGES = (
    psycopg.OperationalError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.ReadOnlySqlTransaction,  # a standby, during a failover
    psycopg.errors.FeatureNotSupported,  # a prepared `SELECT *`, after a migration has widened its table
    PoolTimeout,
)
log = structlog.get_logger()


class InviteRevoked(SetupError):
    """Postgres is up, and no longer knows the invite that this process joined with."""


class Database:
    """Any call may raise `Unavailable`. A transaction that raises it at its end may still have been committed."""

    def __init__(self, url: str, connections: int = 10) -> None:
        self._connector = Connector(url)
        self._outage: str | None = None
        self._invite_refused = False
        self.engine = sqlalchemy.create_engine(
            "postgresql+psycopg://",
            creator=self.connect,
            isolation_level="AUTOCOMMIT",  # `begin` opens its transactions on the driver's connection
            pool_size=connections,
            max_overflow=0,
            pool_timeout=POOL_WAIT_SECONDS,
            pool_use_lifo=True,
            hide_parameters=True,
            use_native_hstore=False,
        )
        sqlalchemy.event.listen(self.engine, "checkout", _replace_if_unusable)

    def close(self) -> None:
        self.engine.dispose()

    def connect(self) -> Connection:
        """Open a connection of the caller's own, outside the pool. It raises psycopg's errors."""
        try:
            connection = self._connector.connect()
        except psycopg.OperationalError as error:
            self._invite_refused = _refuses_invite(self._connector.user, str(error))
            raise
        self._invite_refused = False
        return connection

    @contextmanager
    def begin(self, *, long: bool = False) -> Iterator[Tx]:
        """Open a transaction. The statements of a `long` one have no deadline."""
        with self._reporting_outages(), ExitStack() as stack:
            try:
                pooled = stack.enter_context(self._transaction())
            except Silence:  # nothing has been done yet, so a new connection can do all of it
                pooled = stack.enter_context(self._transaction())
            if long:
                stack.enter_context(without_deadline(pooled))
            yield Tx(pooled)

    @contextmanager
    def read(self) -> Iterator[Tx]:
        """Run statements with no transaction around them, which saves two round trips. Each commits by itself."""
        with self._reporting_outages(), self._borrow() as pooled:
            yield Tx(pooled)

    def listen(self, channel: str, on_listening: Callable[[], None], on_notice: Callable[[str], None]) -> NoReturn:
        """Pass on the payload of each NOTIFY, until the connection fails or goes silent."""
        with self._reporting_outages(), self.connect() as connection:
            connection.execute(sql.SQL("LISTEN {}").format(sql.Identifier(channel)))
            on_listening()
            while True:
                for notice in connection.notifies(timeout=LISTEN_CHECK_SECONDS):
                    on_notice(notice.payload)
                with connection.quick_deadline():
                    connection.execute("SELECT")

    def prepare_to_exit(self) -> None:
        """Shorten every deadline, those of the calls in flight too. A signal handler may call this."""
        self._connector.exiting = True

    def check_invite(self) -> None:
        """Raise if the latest attempt to connect showed that this process's invite is revoked. It does no I/O."""
        if self._invite_refused:
            raise InviteRevoked(
                f"This worker's invite, {self._connector.user}, was revoked: the farm's database no longer accepts it. "
                "Ask the farm's admin for a new invite."
            )

    @contextmanager
    def _transaction(self) -> Iterator[sqlalchemy.Connection]:
        with self._borrow() as pooled, ExitStack() as stack:
            connection = driver_connection(pooled)
            with connection.quick_deadline():
                connection.set_planner(prefer_indexes=False)
                stack.enter_context(connection.transaction())
            yield pooled
            if connection.closed:  # psycopg would skip the commit, and raise nothing
                raise psycopg.OperationalError("The connection was lost before the commit.")

    @contextmanager
    def _borrow(self) -> Iterator[sqlalchemy.Connection]:
        try:
            pooled = self.engine.connect()
        except DBAPIError as error:
            raise error.orig or error from None
        with pooled:
            connection = driver_connection(pooled)
            try:
                yield pooled
            except OUTAGES:
                pooled.invalidate()
                raise
            finally:
                if connection.closed:
                    pooled.invalidate()

    @contextmanager
    def _reporting_outages(self) -> Iterator[None]:
        """Raise an outage as `Unavailable`, and log only its beginning and its end."""
        try:
            yield
        except OUTAGES as error:
            cause = str(error).partition("\n")[0]
            if cause != self._outage:
                self._outage = cause
                log.warning("database_unavailable", cause=cause)
            raise Unavailable("The farm's database is unavailable. Try again shortly.") from error
        if self._outage:
            self._outage = None
            log.info("database_back")


@contextmanager
def without_deadline(pooled: sqlalchemy.Connection) -> Iterator[None]:
    """Let the statements of an open transaction take as long as they need. Waits for locks stay bounded."""
    connection = driver_connection(pooled)
    connection.execute("SET LOCAL statement_timeout = 0")
    with connection.deadline(math.inf):
        yield


def _replace_if_unusable(connection: Connection, *_: object) -> None:
    if not connection.is_usable():
        raise DisconnectionError


def _refuses_invite(user: str, message: str) -> bool:
    """Tell a refused invite from an outage.

    libpq gives no error code for a failed connection, and the server may speak any language. But it names the user
    only when the user is the trouble, or when no line of pg_hba.conf lets the machine in.
    """
    return user.startswith(INVITE_PREFIX) and user in message and "pg_hba.conf" not in message
