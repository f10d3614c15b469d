"""Brings a database up to this release, and tells whether one is."""

from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from psycopg.errors import DeadlockDetected, LockNotAvailable
from sqlalchemy.exc import OperationalError

from farm.server.db import Database
from farm.spec.errors import SetupError

TRIES = 3
CONTENTION = (DeadlockDetected, LockNotAvailable)
"""With a farm that is running meanwhile."""


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parents[1] / "migrations").replace("%", "%%"))
    return config


def _revision(db: Database) -> str | None:
    with db.begin() as tx:
        if not tx.one("SELECT to_regclass('alembic_version') AS found")["found"]:
            return None
        return str(tx.one("SELECT max(version_num) AS revision FROM alembic_version")["revision"])


def _known() -> list[str]:
    """This release's revisions, newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]


def migrate(db: Database) -> None:
    if _revision(db) not in [None, *_known()]:
        raise SetupError("A newer release of diffusion-farm has migrated this database. Upgrade this one.")
    for tries_left in reversed(range(TRIES)):
        try:
            _upgrade(db)
            break
        except OperationalError as error:
            if not isinstance(error.orig, CONTENTION):
                raise
            if not tries_left:
                raise SetupError("Other sessions keep the tables locked. Nothing was changed; try again.") from None


def _upgrade(db: Database) -> None:
    config = _config()
    with db.engine.connect().execution_options(isolation_level="READ COMMITTED") as connection, connection.begin():
        connection.exec_driver_sql("SELECT pg_advisory_xact_lock(hashtext('farm migrate'))")
        config.attributes["connection"] = connection
        command.upgrade(config, "head")


def require_migrated(db: Database) -> None:
    """A newer schema passes, so that old processes can restart during a rolling upgrade."""
    if _revision(db) in [None, *_known()[1:]]:
        raise SetupError("The database's tables are missing or out of date. Run `farm migrate`.")
